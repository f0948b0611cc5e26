"""The rows of the benchmark, and the contenders in each."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

import ropewalk

from . import cache_costs, contenders, ours, rope, scratch, sweep
from .attention import Attention, Inputs
from .cache_steps import FilledCache, History
from .peers import flashinfer
from .shapes import GPT2, LLAMA, MLA_PAGE_SIZE, OTHERS, PHI2, PHI3, Heads
from .timing import Builders, Kernel, Step

K = 1024
MOST_DRAFTS = 64
LAYERS = 32  # as in Llama-3-8B, whose heads the cache has


@dataclass(frozen=True)
class Row:
    """Contenders are `FAMILY` or `FAMILY/VARIANT`; a family counts with its fastest variant."""

    group: str
    name: str
    builders: Builders = field(default_factory=dict)
    dtype: str = LLAMA.dtype
    work: dict[str, int] = field(default_factory=dict)
    # In place of contenders: a single number, and the most that meets its target.
    figure: Callable[[], float] | None = None
    most: float = 0


def _uneven(count: int, low: int, high: int) -> tuple[int, ...]:
    generator = random.Random(count)
    return tuple(generator.randint(low, high) for _ in range(count))


def _named(heads: Heads, name: str) -> str:
    return name if heads == LLAMA else f"{name}, {heads.label}"


def _work(problem: Attention) -> dict[str, int]:
    reads = max(problem.queries) <= MOST_DRAFTS and problem.layout != "ragged"
    return {"bytes": problem.kv_bytes} if reads else {"flops": problem.flops}


def _count(tokens: int) -> str:
    return f"{tokens:,}" if tokens % K else f"{tokens // K}k"


def _paged(
    batch: int, new: int, keys: int, heads: Heads = LLAMA, **options: Any
) -> tuple[str, Attention]:
    """A causal row is "ending" at its new tokens. In one "over" keys, those are the past alone."""
    problem = Attention(heads, (new,) * batch, (keys,) * batch, **options)
    if new == 1:
        return f"{batch:,} x {_count(keys)}", problem
    name = f"{_count(new)} {'ending' if problem.causal else 'over'} {_count(keys)}"
    return name if batch == 1 else f"{batch} x {name}", problem


def _prompts(
    batch: int, length: int, heads: Heads = LLAMA, causal: bool = True
) -> tuple[str, Attention]:
    lengths = (length,) * batch
    return f"{batch} x {_count(length)}", Attention(heads, lengths, lengths, "ragged", causal)


class Catalog:
    """Makes the rows. `tiny` shrinks each one until a CPU runs it at once."""

    def __init__(self, device: torch.device, tiny: bool = False, layers: int = LAYERS) -> None:
        self.device, self.tiny = device, tiny
        self.on_hopper = contenders.runs_hopper_kernels(device)
        self.layers = 2 if tiny else layers

    def rows(self) -> Iterator[Row]:
        """No row holds a tensor before its first contender is built."""
        # Scratch only grows, so it is read before any other row has run.
        batch, tokens = (3, 150) if self.tiny else (256, 300_000)
        measure = partial(scratch.mib_after_steps, batch, tokens, self.device)
        yield Row("scratch", "MiB at batch 256, 300k tokens", figure=measure, most=128)
        batches = scratch.GRAPH_BATCHES
        largest = self._decode([K] * (4 if self.tiny else max(batches)))
        measure = partial(scratch.mib_with_graphs, largest, self.device)
        yield Row("scratch", f"MiB with {len(batches)} decode graphs", figure=measure, most=256)
        yield from self._decode_rows()
        yield from self._verify_rows()
        yield from self._prefill_rows()
        yield from self._paged_prefill_rows()
        yield from self._small_page_rows()
        yield from self._mla_rows()
        yield from self._feature_rows()
        yield from self._rope_rows()
        yield from self._window_rows()
        yield from self._cache_rows()
        yield from self._cache_cost_rows()
        yield self._mixed_row()
        yield self._fork_row()
        yield from self._portable_rows()  # last, since on Hopper they take a new process

    def sweep(self, seed: int, count: int) -> Iterator[Row]:
        for name, problem in sweep.problems(seed, count):
            yield self._attention_row("sweep", name, problem)

    def _size(self, tokens: int) -> int:
        return min(tokens, tokens // 512 + 17) if self.tiny else tokens

    def _sizes(self, lengths: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self._size, lengths[:4] if self.tiny else lengths))

    def _decode(self, keys: Sequence[int], heads: Heads = LLAMA) -> Attention:
        sizes = self._sizes(keys)
        return Attention(heads, (1,) * len(sizes), sizes)

    def _shrunk(self, problem: Attention) -> Attention:
        return replace(
            problem, queries=self._sizes(problem.queries), keys=self._sizes(problem.keys)
        )

    def _ours_alone(self, problem: Attention) -> Callable[[], Kernel]:
        return lambda: ours.attention(Inputs(problem, self.device))

    def _attention_row(self, group: str, name: str, problem: Attention) -> Row:
        problem, on_hopper = self._shrunk(problem), self.on_hopper and group != "portable"
        calls: contenders.Calls = {"ropewalk": ours.attention}
        calls |= contenders.flash_attention(problem, on_hopper)
        calls |= contenders.others(problem, group, on_hopper)
        inputs = functools.cache(partial(Inputs, problem, self.device))

        def build(call: Callable[[Inputs], Kernel]) -> Kernel:
            return call(inputs())

        builders = {contender: partial(build, call) for contender, call in calls.items()}
        return Row(group, name, builders, problem.heads.dtype, _work(problem))

    def _attention_rows(self, group: str, cases: Iterable[tuple[str, Attention]]) -> Iterator[Row]:
        for name, problem in cases:
            yield self._attention_row(group, _named(problem.heads, name), problem)

    def _decode_rows(self) -> Iterator[Row]:
        sizes = [(1, K), (1, 32 * K), (8, 4 * K), (64, K), (64, 4 * K), (3, 2501), (256, 333)]
        cases = [_paged(batch, 1, keys) for batch, keys in [*sizes, (1024, 64)]]
        for name, keys in {
            "1 x 32k + 63 x 512": (32 * K, *[512] * 63),
            "37 x 100 to 5,000": _uneven(37, 100, 5000),
        }.items():
            cases.append((name, Attention(LLAMA, (1,) * len(keys), keys)))
        cases += [_paged(batch, 1, K, GPT2) for batch in (1, 64)]
        for heads in OTHERS:
            cases += [_paged(8, 1, 4 * K, heads), _paged(64, 1, K, heads)]
        cases.append(_paged(1, 1, 128 * K, Heads(8, 1, 128)))
        for heads in (Heads(4, 1, 256), Heads(16, 2, 128), Heads(64, 4, 128)):
            cases.append(_paged(1, 1, 32 * K, heads))
        cases += [_paged(16, 1, 2 * K, heads) for heads in (PHI2, PHI3)]
        return self._attention_rows("decode", cases)

    def _verify_rows(self) -> Iterator[Row]:
        both = [_paged(1, new, 4 * K) for new in (4, 16, 64)]
        both += [_paged(1, 8, 32 * K), _paged(8, 16, 4 * K)]
        chains = [_paged(1, new, 4 * K) for new in (2, 8, 32)]
        chains += [_paged(1, 16, K), _paged(1, 16, 32 * K), _paged(1, 64, 8 * K)]
        chains += [_paged(32, 16, 4 * K), _paged(4, 4, 4 * K, Heads(64, 4, 128))]
        chains = sorted(
            both + chains, key=lambda case: (len(case[1].keys), case[1].keys, case[1].queries)
        )
        yield from self._attention_rows("verify", chains)
        # No peer has a tree mask, so the peers and the baseline verify a chain as long.
        for name, chain in both:
            row = self._attention_row("tree", name, chain)
            tree = self._ours_alone(replace(self._shrunk(chain), tree=True))
            builders = {**row.builders, "ropewalk": tree, "baseline": row.builders["ropewalk"]}
            yield replace(row, builders=builders)

    def _prefill_rows(self) -> Iterator[Row]:
        cases = [_prompts(1, length) for length in (128, 256, 512, 1000, 2 * K, 8 * K)]
        cases += [_prompts(16, 512), _prompts(3, 1001)]
        uneven = _uneven(9, 50, 3000)
        cases.append(("9 x 50 to 3,000", Attention(LLAMA, uneven, uneven, "ragged")))
        cases.append(_prompts(16, 512, GPT2))
        cases += [_prompts(1, 2 * K, heads) for heads in (*OTHERS, PHI2, PHI3)]
        yield from self._attention_rows("prefill", cases)
        bert, vit = _prompts(64, 128, GPT2, False), _prompts(64, 197, Heads(16, 16, 64), False)
        yield from self._attention_rows("encoder", [bert, vit])

    def _paged_prefill_rows(self) -> Iterator[Row]:
        cases = [_paged(1, 2 * K, 8 * K), _paged(4, 300, 5001)]
        cases.append(_paged(1, 2 * K, 32 * K, causal=False))
        cases += [_paged(1, 512, 8 * K, heads, causal=False) for heads in (LLAMA, *OTHERS)]
        return self._attention_rows("paged-prefill", cases)

    def _small_page_rows(self) -> Iterator[Row]:
        for shape in ((32, 1, 4 * K), (1, 2 * K, 8 * K)):
            for size in (1, 2, 4):
                name, problem = _paged(*shape, page_size=size)
                yield self._attention_row("small-pages", f"{name}, pages of {size}", problem)

    def _mla_rows(self) -> Iterator[Row]:
        shapes = [(batch, 1, 4 * K) for batch in (1, 2, 4, 8, 64)]
        for shape in [*shapes, (1, 1, 32 * K), (64, 2, 4 * K)]:
            for heads in (16, 128):
                latent = Heads(heads, 1, 576)
                name, problem = _paged(*shape, latent, layout="mla", page_size=MLA_PAGE_SIZE)
                yield self._attention_row("mla", f"{name}, {heads} heads", problem)

    def _feature_rows(self) -> Iterator[Row]:
        """Each is set against the same call without the feature."""
        fp8: dict[str, Any] = {"fp8": True}
        for group, (name, plain), feature in (
            ("fp8", _paged(64, 1, 4 * K), fp8),
            ("fp8-verify", _paged(1, 16, 4 * K), fp8),
            ("fp8-verify", _paged(8, 16, 4 * K), fp8),
            ("fp8-verify", _paged(1, 64, 32 * K), fp8),
            ("fp8-prefill", _paged(1, 512, 8 * K), fp8),
            ("fp8-prefill", _paged(1, 2 * K, 8 * K), fp8),
            ("soft-cap", _paged(1, 2 * K, 8 * K), {"soft_cap": 50.0}),
            ("soft-cap", _prompts(1, 2 * K), {"soft_cap": 50.0}),
        ):
            plain = self._shrunk(plain)
            problem = replace(plain, **feature)
            builders = {"ropewalk": self._ours_alone(problem), "baseline": self._ours_alone(plain)}
            yield Row(group, name, builders, work=_work(problem))

    def _portable_rows(self) -> Iterator[Row]:
        for kind, cases in {
            "decode": [_paged(1, 1, K), _paged(1, 1, 32 * K), _paged(64, 1, K)],
            "verify": [_paged(1, 4, 4 * K), _paged(1, 16, 32 * K), _paged(1, 64, 8 * K)],
            "prefill": [_prompts(1, length) for length in (512, 2 * K, 8 * K)]
            + [_prompts(1, 4 * K, heads) for heads in (Heads(32, 8, 64), Heads(8, 4, 256))],
        }.items():
            named = ((f"{kind} {name}", problem) for name, problem in cases)
            yield from self._attention_rows("portable", named)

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
            sliding = replace(self._decode([32 * K] * batch), window=window)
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
                "tvm": self._cache_step(replace(history, layers=8), new, on_stock=True),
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
                "tvm": self._cache_step(replace(history, layers=2), new, on_stock=True),
            }
            yield Row("cache-prefill", name, builders, work={"layers": history.layers})

    def _replayed_step(self, history: History, new: dict[int, int]) -> Step:
        return FilledCache(history, self.device).step(new, graph=torch.cuda.CUDAGraph())

    def _rope_and_attention(self, past: int, count: int) -> Kernel:
        rotate = rope.with_cache_write(rope.RopeInputs(LLAMA, count, self.device), fused=True)
        attend = self._ours_alone(Attention(LLAMA, (count,), (past + count,)))()
        return replace(attend, run=lambda i: (rotate.run(0), attend.run(i)))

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
        length, chunk = self._size(32 * K), self._size(2 * K)
        yield row(name, 0.3, cache_costs.share_with_freed_pages, length, chunk)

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
            "tvm": self._cache_step(replace(history, layers=2), chunk | decodes, True),
        }
        return Row("mixed", "512 new + 63 decodes over 1k", mixed, work={"layers": self.layers})

    def _fork_row(self) -> Row:
        unshared = History(self._sizes([8 * K] * 64), self._layers_that_fit(64 * 8 * K))
        new = dict.fromkeys(range(len(unshared.lengths)), 1)
        forks = {
            "ropewalk": self._cache_step(replace(unshared, forked=True), new),
            "baseline": self._cache_step(unshared, new),
        }
        return Row("fork", "64 forks of 8k", forks, work={"layers": unshared.layers})


def _in_turn(first: Step, second: Step) -> Step:
    return Step(lambda: first.run() + second.run(), lambda: max(first.error(), second.error()))
