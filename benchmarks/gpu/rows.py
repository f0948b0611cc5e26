"""The rows of the benchmark, and the contenders in each."""

from __future__ import annotations

import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

import ropewalk

from . import cache_costs, ours, rope
from .attention import Attention, Inputs
from .cache_steps import FilledCache, History, scratch_mib
from .peers import cudnn, flashinfer, floor, stock
from .shapes import GPT2, LLAMA, OTHERS, Heads
from .timing import Builders, Kernel, Step

K = 1024
LAYERS = 32  # as in Llama-3-8B, whose heads the cache has


@dataclass(frozen=True)
class Row:
    """Contenders are `FAMILY` or `FAMILY/VARIANT`; a family counts with its fastest variant."""

    group: str
    name: str
    builders: Builders = field(default_factory=dict)
    dtype: str = "float16"
    work: dict[str, int] = field(default_factory=dict)
    # In place of contenders: a single number, and the most that meets its target.
    figure: Callable[[], float] | None = None
    most: float = 0


def _uneven(count: int, low: int, high: int) -> list[int]:
    generator = random.Random(count)
    return [generator.randint(low, high) for _ in range(count)]


def _named(heads: Heads, name: str) -> str:
    return name if heads == LLAMA else f"{name}, {heads.label}"


class Catalog:
    """Makes the rows. `tiny` shrinks each one until a CPU runs it at once."""

    def __init__(self, device: torch.device, tiny: bool = False, layers: int = LAYERS) -> None:
        self.device, self.tiny = device, tiny
        self.layers = 2 if tiny else layers

    def rows(self) -> Iterator[Row]:
        """No row holds a tensor before its first contender is built."""
        # Scratch only grows, so it is read before any other row has run.
        batch, tokens = (3, 150) if self.tiny else (256, 300_000)
        measure = partial(scratch_mib, batch, tokens, self.device)
        yield Row("scratch", "MiB at batch 256, 300k tokens", figure=measure, most=128)
        yield from self._decode_rows()
        yield from self._prefill_rows()
        yield from self._paged_prefill_rows()
        yield from self._mla_rows()
        yield from self._fp8_rows()
        yield from self._rope_rows()
        yield from self._window_rows()
        yield from self._cache_rows()
        yield from self._cache_cost_rows()
        yield self._mixed_row()
        yield self._fork_row()
        yield self._tree_row()

    def _size(self, tokens: int) -> int:
        return min(tokens, tokens // 512 + 17) if self.tiny else tokens

    def _sizes(self, lengths: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self._size, lengths[:3] if self.tiny else lengths))

    def _decode(self, keys: Sequence[int], heads: Heads = LLAMA) -> Attention:
        sizes = self._sizes(keys)
        return Attention(heads, (1,) * len(sizes), sizes)

    def _ours_alone(self, problem: Attention) -> Callable[[], Kernel]:
        return lambda: ours.attention(Inputs(problem, self.device))

    def _attention_row(self, group: str, name: str, problem: Attention) -> Row:
        calls: dict[str, Callable[[Inputs], Kernel]] = {"ropewalk": ours.attention}
        if problem.is_decode:
            for blocks in floor.BLOCKS_PER_MULTIPROCESSOR:
                calls[f"floor/{blocks}"] = partial(floor.read, blocks_per_multiprocessor=blocks)
        if problem.layout == "mla":
            calls["flashinfer/fa3"] = partial(flashinfer.mla, backend="fa3")
        elif problem.is_decode:
            calls["flashinfer/fa2"] = partial(flashinfer.decode, backend="fa2")
            calls["flashinfer/xqa"] = flashinfer.decode_xqa
            calls["flashinfer/persistent"] = flashinfer.decode_persistent
            calls["tvm"] = stock.attention
        else:
            calls["flashinfer/fa3"] = partial(flashinfer.prefill, backend="fa3")
            if cudnn.serves(problem):
                calls["cudnn"] = cudnn.attention
            calls["tvm"] = stock.attention
        inputs = functools.cache(partial(Inputs, problem, self.device))
        builders = {name: lambda call=call: call(inputs()) for name, call in calls.items()}
        work = {"bytes": problem.kv_bytes} if problem.is_decode else {"flops": problem.flops}
        return Row(group, name, builders, problem.heads.dtype, work)

    def _decode_rows(self) -> Iterator[Row]:
        batches = {
            "1 x 1k": [K],
            "1 x 32k": [32 * K],
            "8 x 4k": [4 * K] * 8,
            "64 x 1k": [K] * 64,
            "64 x 4k": [4 * K] * 64,
            "1 x 32k + 63 x 512": [32 * K] + [512] * 63,
            "3 x 2,501": [2501] * 3,
            "256 x 333": [333] * 256,
            "37 x 100 to 5,000": _uneven(37, 100, 5000),
        }
        cases = [(LLAMA, name) for name in batches] + [(GPT2, "1 x 1k"), (GPT2, "64 x 1k")]
        cases += [(heads, name) for heads in OTHERS for name in ("8 x 4k", "64 x 1k")]
        for heads, name in cases:
            problem = self._decode(batches[name], heads)
            yield self._attention_row("decode", _named(heads, name), problem)

    def _prefill_rows(self) -> Iterator[Row]:
        batches = {
            "1 x 512": [512],
            "16 x 512": [512] * 16,
            "1 x 2k": [2 * K],
            "1 x 8k": [8 * K],
            "3 x 1,001": [1001] * 3,
            "9 x 50 to 3,000": _uneven(9, 50, 3000),
        }
        cases = [(LLAMA, name) for name in batches] + [(GPT2, "16 x 512")]
        for heads, name in cases + [(heads, "1 x 2k") for heads in OTHERS]:
            lengths = self._sizes(batches[name])
            problem = Attention(heads, lengths, lengths, "ragged")
            yield self._attention_row("prefill", _named(heads, name), problem)

    def _paged_prefill_rows(self) -> Iterator[Row]:
        # "over": the pages hold the past alone, as on TVM's manager. "ending": causal.
        cases = [
            (LLAMA, "512 over 8k", [512], [8 * K], False),
            (LLAMA, "2k over 32k", [2 * K], [32 * K], False),
            (LLAMA, "2k ending 8k", [2 * K], [8 * K], True),
            (LLAMA, "4 x 300 ending 5,001", [300] * 4, [5001] * 4, True),
            (LLAMA, "16 ending 32k", [16], [32 * K], True),
            (LLAMA, "64 ending 8k", [64], [8 * K], True),
            (LLAMA, "32 x 16 ending 4k", [16] * 32, [4 * K] * 32, True),
            *((heads, "512 over 8k", [512], [8 * K], False) for heads in OTHERS),
        ]
        for heads, name, queries, keys, causal in cases:
            problem = Attention(heads, self._sizes(queries), self._sizes(keys), causal=causal)
            yield self._attention_row("paged-prefill", _named(heads, name), problem)

    def _mla_rows(self) -> Iterator[Row]:
        for name, keys in {"64 x 4k": [4 * K] * 64, "1 x 32k": [32 * K]}.items():
            for heads in (16, 128):
                problem = self._decode(keys, Heads(heads, 1, 576))
                problem = dataclasses.replace(problem, layout="mla")
                yield self._attention_row("mla", f"{name}, {heads} heads", problem)

    def _fp8_rows(self) -> Iterator[Row]:
        plain = self._decode([4 * K] * 64)
        fp8 = dataclasses.replace(plain, fp8=True)
        builders = {"ropewalk": self._ours_alone(fp8), "baseline": self._ours_alone(plain)}
        yield Row("fp8", "64 x 4k", builders, work={"bytes": fp8.kv_bytes})

    def _rope_row(self, heads: Heads, form: str, tokens: int) -> Row:
        call = rope.from_table if form == "table" else rope.from_positions
        inputs = functools.cache(partial(rope.RopeInputs, heads, self._size(tokens), self.device))
        builders = {
            "ropewalk": lambda: call(inputs(), ropewalk),
            "flashinfer": lambda: call(inputs(), flashinfer.package()),
        }
        work = {"bytes": rope.bytes_moved(heads, self._size(tokens))}
        return Row("rope", _named(heads, f"{tokens:,} from {form}"), builders, heads.dtype, work)

    def _rope_rows(self) -> Iterator[Row]:
        for form in ("table", "positions"):
            yield from (self._rope_row(LLAMA, form, tokens) for tokens in (1, 64, K, 8 * K))
        yield self._rope_row(OTHERS[0], "table", K)
        inputs = functools.cache(partial(rope.RopeInputs, LLAMA, self._size(64), self.device))
        builders = {
            "ropewalk": lambda: rope.with_cache_write(inputs(), fused=True),
            "baseline": lambda: rope.with_cache_write(inputs(), fused=False),
        }
        yield Row("fused-rope", "64 tokens", builders)
        builders = {
            "ropewalk": lambda: rope.with_norm(inputs(), fused=True),
            "baseline": lambda: rope.with_norm(inputs(), fused=False),
        }
        yield Row("fused-norm", "64 tokens", builders)

    def _cache_step(
        self, history: History, new: dict[int, int], on_stock: bool = False
    ) -> Callable[[], Step]:
        return lambda: FilledCache(history, self.device, on_stock).step(new)

    def _window_rows(self) -> Iterator[Row]:
        window, length = self._size(4 * K), self._size(32 * K)
        for batch in (1, 8):
            sliding = dataclasses.replace(self._decode([32 * K] * batch), window=window)
            plain = self._decode([4 * K] * batch)
            builders = {"ropewalk": self._ours_alone(sliding), "baseline": self._ours_alone(plain)}
            yield Row("window", f"decode, batch {batch}", builders, work={"bytes": plain.kv_bytes})
        plain_step = self._cache_step(History((window - 1,), self.layers), {0: 1})
        for name, history in {
            "layer": History((length,), self.layers, layer_window=window),
            "sequence": History((length,), self.layers, sequence_window=window),
        }.items():
            steps = {"ropewalk": self._cache_step(history, {0: 1}), "baseline": plain_step}
            yield Row("window", f"decode through the cache, window of the {name}", steps)

    def _cache_rows(self) -> Iterator[Row]:
        for name, lengths in {
            "1 x 1k": [K],
            "1 x 32k": [32 * K],
            "64 x 4k": [4 * K] * 64,
            "1 x 32k + 63 x 512": [32 * K] + [512] * 63,
        }.items():
            history = History(self._sizes(lengths), self._layers_that_fit(sum(lengths)))
            new = dict.fromkeys(range(len(history.lengths)), 1)
            after_append = tuple(length + 1 for length in history.lengths)
            builders: Builders = {
                "ropewalk": self._cache_step(history, new),
                "baseline": self._ours_alone(Attention(LLAMA, (1,) * len(new), after_append)),
                "tvm": self._cache_step(dataclasses.replace(history, layers=8), new, on_stock=True),
            }
            yield Row("cache", name, builders, work={"layers": history.layers})
            if self.device.type == "cuda":
                replayed = {"ropewalk": partial(self._replayed_step, history, new)}
                builders = replayed | {"baseline": builders["baseline"]}
                yield Row("cache", f"{name}, in a graph", builders, work={"layers": history.layers})
        for name, past, count in (("1 x 2k", 0, 2 * K), ("512 over 8k", 8 * K, 512)):
            history, new = History(self._sizes([past]), self.layers), {0: self._size(count)}
            builders = {
                "ropewalk": self._cache_step(history, new),
                "baseline": partial(self._rope_and_attention, history.lengths[0], new[0]),
                "tvm": self._cache_step(dataclasses.replace(history, layers=2), new, on_stock=True),
            }
            yield Row("cache-prefill", name, builders, work={"layers": history.layers})

    def _replayed_step(self, history: History, new: dict[int, int]) -> Step:
        return FilledCache(history, self.device).step(new, graph=torch.cuda.CUDAGraph())

    def _rope_and_attention(self, past: int, count: int) -> Kernel:
        rotate = rope.with_cache_write(rope.RopeInputs(LLAMA, count, self.device), fused=True)
        attend = self._ours_alone(Attention(LLAMA, (count,), (past + count,)))()
        return dataclasses.replace(attend, run=lambda i: (rotate.run(0), attend.run(i)))

    def _cache_cost_rows(self) -> Iterator[Row]:
        def row(name: str, most: float, measure: Callable[..., float], *sizes: object) -> Row:
            return Row("cache-costs", name, figure=partial(measure, self.device, *sizes), most=most)

        for name, windows in {
            "a full layer": {},
            "a sliding layer": {"layer_window": 256},
            "a layer with inline RoPE": {"sequence_window": 256},
        }.items():
            if self.device.type == "cuda":
                name = f"Launches for {name}, in any unforked step"
                yield row(name, 2, cache_costs.most_launches, windows)
        for batch, idle in ((1, 0), (128, 0), (128, 20_000)):
            name = f"Host us to begin and end a decode, {batch} x 4k, {idle:,} idle sequences"
            sizes = len(self._sizes([K] * batch)), self._size(4 * K), self._size(idle)
            yield row(name, 100, cache_costs.host_micros, *sizes)
        sizes = self._size(10_000), self._size(100_000), self._size(K)
        yield row("A fork among 100,000 / among 10,000", 1.5, cache_costs.fork_growth, *sizes)
        for most, batch, tokens, chunk in ((16, 8, 8 * K, 512), (192, 256, 300_000, 8 * K)):
            name = f"MiB beside the pages, batch {batch}, {tokens:,} tokens, chunks of {chunk:,}"
            sizes = batch, self._size(tokens), self._size(chunk)
            yield row(name, most, cache_costs.mib_beside_pages, sizes)
        name = "Memory with freed pages / without, Gemma 3 4B, one sequence of 32k, chunks of 2k"
        sizes = self._size(32 * K), self._size(2 * K)
        yield row(name, 0.3, cache_costs.share_with_freed_pages, *sizes)

    def _layers_that_fit(self, tokens: int) -> int:
        """As many layers as asked for, or as fill half of the GPU."""
        if self.device.type != "cuda":
            return self.layers
        memory = torch.cuda.get_device_properties(self.device).total_memory
        return max(1, min(self.layers, memory // 2 // (tokens * LLAMA.kv * LLAMA.size * 4)))

    def _mixed_row(self) -> Row:
        history = History(self._sizes([K] * 64), self.layers)
        busy = functools.cache(partial(FilledCache, history, self.device))
        chunk, decodes = {0: self._size(512)}, dict.fromkeys(range(1, len(history.lengths)), 1)
        mixed = {
            "ropewalk": lambda: busy().step(chunk | decodes),
            "baseline": lambda: _in_turn(busy().step(chunk), busy().step(decodes)),
            "tvm": self._cache_step(dataclasses.replace(history, layers=2), chunk | decodes, True),
        }
        return Row("mixed", "512 new + 63 decodes over 1k", mixed, work={"layers": self.layers})

    def _fork_row(self) -> Row:
        unshared = History(self._sizes([8 * K] * 64), self._layers_that_fit(64 * 8 * K))
        new = dict.fromkeys(range(len(unshared.lengths)), 1)
        forks = {
            "ropewalk": self._cache_step(dataclasses.replace(unshared, forked=True), new),
            "baseline": self._cache_step(unshared, new),
        }
        return Row("fork", "64 forks of 8k", forks, work={"layers": unshared.layers})

    def _tree_row(self) -> Row:
        history, nodes = History(self._sizes([4 * K]), self.layers), self._size(64)
        single = functools.cache(partial(FilledCache, history, self.device))
        binary_tree = [(node - 1) // 2 for node in range(nodes)]
        tree = {
            "ropewalk": lambda: single().step({0: nodes}, binary_tree),
            "baseline": lambda: single().step({0: nodes}),
        }
        return Row("tree", "64 nodes over 4k", tree, work={"layers": self.layers})


def _in_turn(first: Step, second: Step) -> Step:
    return Step(lambda: first.run() + second.run(), lambda: max(first.error(), second.error()))
