"""A compiled decoder on a device, and decoding with it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

import ropewalk
from ropewalk import _library
from ropewalk._models.artifact import Manifest
from ropewalk._models.devices import open_device
from ropewalk._models.errors import UserError
from ropewalk._models.parameters import Array
from ropewalk._models.sampling import GREEDY, Sampling
from ropewalk._models.transfers import Download, Upload

PAGE_SIZE = 16
CHUNK_SIZES = {"cpu": 512, "cuda": 2048}
_ROWS = 128  # Up to this many rows, ropewalk.linear gives a row the same bits.
_SHORT_STEP = 8  # Up to this many tokens, a CUDA folder's forward_short may be faster.

Pieces = dict[int, Sequence[int]]  # The tokens that a step adds to each sequence.


@dataclass
class _Choice:
    """The tokens of a step that may still be running."""

    sequences: list[int]
    logits: tvm.runtime.Tensor
    tokens: Download


class Model:
    def __init__(
        self, manifest: Manifest, library: Path, parameters: Iterable[tuple[str, Any]]
    ) -> None:
        """Each parameter is a NumPy array, or a tensor of TVM's that is on the device already."""
        self.manifest = manifest
        self.device = device = open_device(manifest.device)
        try:
            self.machine = VirtualMachine(tvm.runtime.load_module(str(library)), device)
        except RuntimeError as error:
            raise UserError(f"cannot load {library}: {error}") from error
        self._forward = self.machine["forward"]
        self._forward_short = self.machine[
            "forward_short" if manifest.device == "cuda" else "forward"
        ]
        self.weights = tvm_ffi.Array(
            [
                tvm.runtime.tensor(values, device) if isinstance(values, np.ndarray) else values
                for _, values in parameters
            ]
        )
        self._tokens, self._rows, self._positions = (Upload(device) for _ in range(3))
        self.runs_ahead = manifest.device == "cuda"

    def create_raw_cache(self, lengths: Sequence[int], chunk_size: int = 512) -> Any:
        """TVM's cache object, with room for sequences of these lengths."""
        capacity = sum(-(-length // PAGE_SIZE) * PAGE_SIZE for length in lengths)
        sizes = (len(lengths), capacity, max(chunk_size, len(lengths)), PAGE_SIZE, 0)
        return self.machine["create_kv_cache"](*(tvm_ffi.Shape((size,)) for size in sizes))

    def forward(self, tokens: Any, rows: Iterable[int], raw_cache: Any) -> tvm.runtime.Tensor:
        """The logits of `rows`, on the device, for the step that the cache has begun."""
        if not isinstance(tokens, tvm_ffi.Tensor):
            tokens = self._tokens(tokens)
        forward = self._forward_short if tokens.shape[0] <= _SHORT_STEP else self._forward
        return forward(tokens, self._rows(rows), raw_cache, self.weights)

    def step(self, cache: ropewalk.KVCache, pieces: Pieces) -> tvm.runtime.Tensor:
        """Extend each sequence by its piece, and give the logits after each."""
        lengths = list(map(len, pieces.values()))
        rows = itertools.accumulate([lengths[0] - 1, *lengths[1:]])
        tokens: list[int] = []
        for piece in pieces.values():
            tokens.extend(piece)
        with cache.step(list(pieces), lengths):
            return self.forward(tokens, rows, cache.raw)

    def decode(self, cache: ropewalk.KVCache, sequences: list[int], tokens: Any) -> Any:
        """`step` for one token each, given as a list or on the device."""
        with cache.step(sequences, [1] * len(sequences)):
            return self.forward(tokens, range(len(sequences)), cache.raw)

    def choose(
        self, logits: Any, positions: list[int], sampling: Sampling, tokens: Download
    ) -> Download:
        """A token for each row. Its position selects its noise, so the batch has no say."""
        out = tokens.destination(len(positions))
        if sampling.temperature:
            settings = sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed
            _library.function("sample")(logits, *settings, self._positions(positions), out)
        else:
            _library.function("argmax")(logits, out)
        tokens.start()
        return tokens

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling = GREEDY,
        chunk_size: int | None = None,
    ) -> Iterator[dict[int, int]]:
        """For each step, give the new token of every prompt that has not ended."""
        check_prompts(prompts, self.manifest)
        if max_new_tokens == 0 or not prompts:
            return
        chunk_size = chunk_size or CHUNK_SIZES[self.manifest.device]
        ends = [
            min(len(prompt) + max_new_tokens - 1, self.manifest.context_length)
            for prompt in prompts
        ]
        cache = ropewalk.KVCache(self.create_raw_cache(ends, chunk_size))
        for index in range(len(prompts)):
            cache.add(index)
        tokens, download = dict.fromkeys(range(len(prompts)), 0), Download(self.device, _ROWS)
        for pieces in prefill_steps(prompts, chunk_size):
            logits, positions = self.step(cache, pieces), [len(prompts[i]) for i in pieces]
            chosen = self.choose(logits, positions, sampling, download).wait()
            for row, index in enumerate(pieces):
                self._check_finite(logits, row, chosen[row])
                tokens[index] = chosen[row]
        yield dict(tokens)
        yield from self.continuation(cache, tokens, list(map(len, prompts)), ends, sampling)

    def continuation(
        self,
        cache: ropewalk.KVCache,
        tokens: dict[int, int],
        lengths: list[int],
        ends: list[int],
        sampling: Sampling = GREEDY,
    ) -> Iterator[dict[int, int]]:
        """Decode from `tokens`, until each sequence has its length in `ends` or ends its text.

        While the batch stays the same, a step is queued before the tokens of the last have come
        back, so that a GPU never waits for the host.
        """
        downloads = itertools.cycle([Download(self.device, _ROWS) for _ in range(2)])
        stops = set(self.manifest.eos_token_ids)

        def launch(sequences: list[int], inputs: Any) -> _Choice:
            logits = self.decode(cache, sequences, inputs)
            for index in sequences:
                lengths[index] += 1
            positions = [lengths[index] for index in sequences]
            download = self.choose(logits, positions, sampling, next(downloads))
            return _Choice(sequences, logits, download)

        ahead = None
        while True:
            live = [
                i for i, t in tokens.items() if t not in stops and (ahead or lengths[i] < ends[i])
            ]
            if not live:
                return
            inputs, tokens = tokens, {}
            for start in range(0, len(live), _ROWS):
                batch = live[start : start + _ROWS]
                choice, ahead = ahead or launch(batch, [inputs[index] for index in batch]), None
                is_steady = self.runs_ahead and choice.sequences == live
                if is_steady and all(lengths[index] < ends[index] for index in live):
                    ahead = launch(live, choice.tokens.tensor)
                chosen = choice.tokens.wait()
                tokens.update(zip(choice.sequences, chosen, strict=True))
                # An overflow anywhere fills its row with NaN, which gives token 0.
                for row in range(len(chosen)) if 0 in chosen else ():
                    if chosen[row] == 0 and choice.sequences[row] in batch:
                        self._check_finite(choice.logits, row, 0)
            tokens = {index: tokens[index] for index in live}
            yield dict(tokens)

    def _check_finite(self, logits: tvm.runtime.Tensor, row: int, token: int) -> None:
        offset = 4 * (row * logits.shape[1] + token)
        value: Array = logits._create_view((1,), relative_byte_offset=offset).numpy()
        if not np.isfinite(value[0]):
            overflow = self.manifest.dtype == "float16"
            hint = "try --dtype bfloat16 or float32" if overflow else "the weights may be damaged"
            raise UserError(f"the model's logits are not finite; {hint}")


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
        if min(prompt) < 0:
            raise UserError(f"{name} has the negative token {min(prompt)}")
        if max(prompt) >= manifest.vocab_size:
            raise UserError(
                f"{name} has token {max(prompt)}, but the model's vocab_size is "
                f"{manifest.vocab_size}; does its tokenizer belong to another model?"
            )


def prefill_steps(prompts: Sequence[Sequence[int]], chunk_size: int) -> Iterator[Pieces]:
    """Cut the prompts into steps of at most `chunk_size` tokens.

    A prompt's cuts, and the kind of step that each piece is in, do not depend on the other prompts,
    so neither do its results. The cache takes a step of single tokens for a decode step.
    """
    limit = min(chunk_size, _ROWS)
    for start in range(0, max(map(len, prompts)), chunk_size):
        pieces = list(enumerate(prompt[start : start + chunk_size] for prompt in prompts))
        yield from _packed((index, piece) for index, piece in pieces if len(piece) == 1)
        yield from _packed(((index, piece) for index, piece in pieces if len(piece) > 1), limit)


def _packed(pieces: Iterable[tuple[int, Sequence[int]]], limit: int = _ROWS) -> Iterator[Pieces]:
    """Steps of up to `limit` tokens. A longer piece has a step to itself."""
    step: Pieces = {}
    size = 0
    for index, piece in pieces:
        if step and size + len(piece) > limit:
            yield step
            step, size = {}, 0
        step[index] = piece
        size += len(piece)
    if step:
        yield step
