"""A compiled decoder on a device, and decoding with it."""

import ctypes
import itertools
from collections.abc import Iterable, Iterator, Sequence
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

PAGE_SIZE = 16
CHUNK_SIZES = {"cpu": 512, "cuda": 2048}
INVARIANT_ROWS = 128  # Up to this many rows, ropewalk.linear gives a row the same bits.
_SHORT_STEP = 8  # Up to this many tokens, a CUDA folder's forward_short may be faster.

Pieces = dict[int, Sequence[int]]  # The tokens that a step adds to each sequence.


class _Integers:
    """An int32 vector on the device. It keeps its memory, which a GPU is slow to allocate."""

    def __init__(self, device: tvm.runtime.Device) -> None:
        self._storage = tvm.runtime.empty((INVARIANT_ROWS,), "int32", device)
        self._copy = tvm_ffi.get_global_func("runtime.TVMTensorCopyFromTo")
        self._copy_and_wait = tvm_ffi.get_global_func("runtime.TVMTensorCopyToBytes")
        self._view = tvm_ffi.get_global_func("vm.builtin.reshape")
        self._host = np.empty(0, np.int32)
        self._uploaded: list[int] | None = None

    def sized(self, length: int) -> tvm.runtime.Tensor:
        if length != len(self._host):
            if length > self._storage.shape[0]:
                self._storage = tvm.runtime.empty((2 * length,), "int32", self._storage.device)
            self._host = np.empty(length, np.int32)
            self._address = ctypes.c_void_p(self._host.ctypes.data)
            self._staged = tvm_ffi.from_dlpack(self._host)
            self._tensor = self._view(self._storage, tvm_ffi.Shape((length,)))
        return self._tensor

    def upload(self, values: list[int]) -> tvm.runtime.Tensor:
        if values != self._uploaded:
            tensor = self.sized(len(values))
            self._host[:] = self._uploaded = values
            self._copy(self._staged, tensor)
        return self._tensor

    def download(self) -> list[int]:
        self._copy_and_wait(self._tensor, self._address, self._host.nbytes)
        values: list[int] = self._host.tolist()
        return values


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
        self._tokens, self._rows, self._positions, self._chosen = (
            _Integers(device) for _ in range(4)
        )

    def create_raw_cache(self, lengths: Sequence[int], chunk_size: int = 512) -> Any:
        """TVM's cache object, with room for sequences of these lengths."""
        capacity = sum(-(-length // PAGE_SIZE) * PAGE_SIZE for length in lengths)
        sizes = (len(lengths), capacity, max(chunk_size, len(lengths)), PAGE_SIZE, 0)
        return self.machine["create_kv_cache"](*(tvm_ffi.Shape((size,)) for size in sizes))

    def forward(
        self, tokens: Iterable[int], rows: Iterable[int], raw_cache: Any
    ) -> tvm.runtime.Tensor:
        """The logits of `rows`, on the device, for the step that the cache has begun."""
        tokens = list(tokens)
        forward = self._forward_short if len(tokens) <= _SHORT_STEP else self._forward
        inputs = self._tokens.upload(tokens), self._rows.upload(list(rows))
        return forward(*inputs, raw_cache, self.weights)

    def step(self, cache: ropewalk.KVCache, pieces: Pieces) -> tvm.runtime.Tensor:
        """Extend each sequence by its piece, and give the logits after each."""
        lengths = list(map(len, pieces.values()))
        rows = itertools.accumulate([lengths[0] - 1, *lengths[1:]])
        with cache.step(list(pieces), lengths):
            return self.forward(itertools.chain.from_iterable(pieces.values()), rows, cache.raw)

    def choose(
        self, logits: tvm.runtime.Tensor, positions: list[int], sampling: Sampling = GREEDY
    ) -> list[int]:
        """A token for each row. Its position selects its noise, so the batch has no say."""
        out = self._chosen.sized(len(positions))
        if sampling.temperature:
            settings = sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed
            _library.function("sample")(logits, *settings, self._positions.upload(positions), out)
        else:
            _library.function("argmax")(logits, out)
        return self._chosen.download()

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
        lengths = [0] * len(prompts)
        steps, is_prefill = prefill_steps(prompts, chunk_size), True
        while True:
            tokens: dict[int, int] = {}
            for pieces in steps:
                logits = self.step(cache, pieces)
                for index, piece in pieces.items():
                    lengths[index] += len(piece)
                chosen = self.choose(logits, [lengths[index] for index in pieces], sampling)
                # An overflow anywhere fills its row with NaN, which gives token 0.
                for row, token in enumerate(chosen):
                    if is_prefill or token == 0:
                        self._check_finite(logits, row, token)
                tokens.update(zip(pieces, chosen, strict=True))
            if not tokens:
                return
            yield dict(sorted(tokens.items()))
            is_prefill = False
            steps = _packed(
                (index, [token])
                for index, token in tokens.items()
                if token not in self.manifest.eos_token_ids and lengths[index] < ends[index]
            )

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
                f"{manifest.vocab_size}: the tokenizer belongs to another model"
            )


def prefill_steps(prompts: Sequence[Sequence[int]], chunk_size: int) -> Iterator[Pieces]:
    """Cut the prompts into steps of at most `chunk_size` tokens.

    A prompt's cuts, and the kind of step that each piece is in, do not depend on the other prompts,
    so neither do its results. The cache takes a step of single tokens for a decode step.
    """
    limit = min(chunk_size, INVARIANT_ROWS)
    for start in range(0, max(map(len, prompts)), chunk_size):
        pieces = list(enumerate(prompt[start : start + chunk_size] for prompt in prompts))
        yield from _packed((index, piece) for index, piece in pieces if len(piece) == 1)
        yield from _packed(((index, piece) for index, piece in pieces if len(piece) > 1), limit)


def _packed(
    pieces: Iterable[tuple[int, Sequence[int]]], limit: int = INVARIANT_ROWS
) -> Iterator[Pieces]:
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
