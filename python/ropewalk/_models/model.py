"""A compiled decoder on a device, and greedy decoding with it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

import ropewalk
from ropewalk._models.artifact import Manifest
from ropewalk._models.devices import open_device
from ropewalk._models.errors import UserError
from ropewalk._models.parameters import Array

PAGE_SIZE = 16
CHUNK_SIZE = 512
_SHORT_STEP = 8  # Up to this many tokens, a GPU is faster without its tensor cores.


class Model:
    def __init__(
        self, manifest: Manifest, library: Path, parameters: Iterable[tuple[str, Array]]
    ) -> None:
        self.manifest = manifest
        self.device = open_device(manifest.device)
        try:
            self._machine = VirtualMachine(tvm.runtime.load_module(str(library)), self.device)
        except RuntimeError as error:
            raise UserError(f"cannot load {library}: {error}") from error
        self._forward = self._machine["forward"]
        self._forward_short = self._machine[
            "forward_short" if manifest.device == "cuda" else "forward"
        ]
        self._weights = tvm_ffi.Array([self._tensor(values) for _, values in parameters])

    def create_raw_cache(self, lengths: Sequence[int], chunk_size: int = CHUNK_SIZE) -> Any:
        """TVM's cache object, with room for sequences of these lengths."""
        capacity = sum(-(-length // PAGE_SIZE) * PAGE_SIZE for length in lengths)
        sizes = (len(lengths), capacity, max(chunk_size, len(lengths)), PAGE_SIZE, 0)
        return self._machine["create_kv_cache"](*(tvm_ffi.Shape((size,)) for size in sizes))

    def forward(self, tokens: Sequence[int], rows: Sequence[int], raw_cache: Any) -> Array:
        """The logits of `rows`, for the step that the cache has begun."""
        forward = self._forward_short if len(tokens) <= _SHORT_STEP else self._forward
        inputs = (self._tensor(np.asarray(indices, np.int32)) for indices in (tokens, rows))
        logits: Array = forward(*inputs, raw_cache, self._weights).numpy()
        return logits

    def step(self, cache: ropewalk.KVCache, pieces: dict[int, Sequence[int]]) -> Array:
        """Extend each sequence by its piece, and give the logits after each."""
        lengths = [len(piece) for piece in pieces.values()]
        tokens = [token for piece in pieces.values() for token in piece]
        with cache.step(list(pieces), lengths):
            return self.forward(tokens, (np.cumsum(lengths) - 1).tolist(), cache.raw)

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, chunk_size: int = CHUNK_SIZE
    ) -> Iterator[dict[int, int]]:
        """For each step, give the new token of every prompt that has not ended."""
        check_prompts(prompts, self.manifest)
        if max_new_tokens == 0:
            return
        ends = [
            min(len(prompt) + max_new_tokens - 1, self.manifest.context_length)
            for prompt in prompts
        ]
        cache = ropewalk.KVCache(self.create_raw_cache(ends, chunk_size))
        for index in range(len(prompts)):
            cache.add(index)
        tokens = dict.fromkeys(range(len(prompts)), 0)
        for pieces in prefill_steps(prompts, chunk_size):
            tokens.update(self._greedy(cache, pieces))
        while True:
            yield tokens
            pieces = {
                index: [token]
                for index, token in tokens.items()
                if token not in self.manifest.eos_token_ids and cache.length(index) < ends[index]
            }
            if not pieces:
                return
            tokens = self._greedy(cache, pieces)

    def _greedy(self, cache: ropewalk.KVCache, pieces: dict[int, Sequence[int]]) -> dict[int, int]:
        logits = self.step(cache, pieces)
        best = logits.argmax(axis=1)  # NumPy's argmax stops at a NaN.
        if not np.isfinite(logits[np.arange(len(best)), best]).all():
            overflow = self.manifest.dtype == "float16"
            hint = "try --dtype bfloat16 or float32" if overflow else "the weights may be damaged"
            raise UserError(f"the model's logits are not finite; {hint}")
        return dict(zip(pieces, best.tolist(), strict=True))

    def _tensor(self, values: Array) -> tvm.runtime.Tensor:
        return tvm.runtime.tensor(values, self.device)


def check_prompts(prompts: Sequence[Sequence[int]], manifest: Manifest) -> None:
    for number, prompt in enumerate(prompts, 1):
        name = "the prompt" if len(prompts) == 1 else f"prompt {number}"
        if not prompt:
            raise UserError(f"{name} is empty")
        if len(prompt) > manifest.context_length:
            raise UserError(
                f"{name} has {len(prompt)} tokens, beyond the model's context of "
                f"{manifest.context_length}"
            )
        if max(prompt) >= manifest.vocab_size:
            raise UserError(
                f"{name} has token {max(prompt)}, but the model's vocab_size is "
                f"{manifest.vocab_size}: the tokenizer belongs to another model"
            )


def prefill_steps(
    prompts: Sequence[Sequence[int]], chunk_size: int
) -> Iterator[dict[int, Sequence[int]]]:
    """Cut the prompts into steps of at most `chunk_size` tokens.

    A prompt's cuts, and the kind of step that each piece is in, do not depend on the other prompts,
    so neither do its results. The cache takes a step of single tokens for a decode step.
    """
    for start in range(0, max(map(len, prompts)), chunk_size):
        pieces = {index: prompt[start : start + chunk_size] for index, prompt in enumerate(prompts)}
        if singles := {index: piece for index, piece in pieces.items() if len(piece) == 1}:
            yield singles
        step: dict[int, Sequence[int]] = {}
        size = 0
        for index, piece in pieces.items():
            if len(piece) < 2:
                continue
            if size + len(piece) > chunk_size:
                yield step
                step, size = {}, 0
            step[index] = piece
            size += len(piece)
        if step:
            yield step
