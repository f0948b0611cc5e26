"""Random inputs for one attention call, and its float64 result on sampled rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from . import reference
from .shapes import PAGE_SIZE, Heads
from .timing import Kernel, copies_for_cold_cache

MLA_VALUE_SIZE = 512
FP8_SCALE = 1 / 32


@dataclass(frozen=True)
class Attention:
    """Sequence i has `queries[i]` rows over `keys[i]` keys."""

    heads: Heads
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    layout: str = "paged"  # or "ragged" or "mla"
    causal: bool = True
    window: int | None = None
    fp8: bool = False
    soft_cap: float | None = None
    page_size: int = PAGE_SIZE
    tree: bool = False  # the rows of a sequence are a binary tree, not a chain

    @property
    def is_uniform(self) -> bool:
        return len(set(self.queries)) == len(set(self.keys)) == 1

    @property
    def is_decode(self) -> bool:
        return set(self.queries) == {1}

    @property
    def value_size(self) -> int:
        return MLA_VALUE_SIZE if self.layout == "mla" else self.heads.size

    @property
    def kv_bytes(self) -> int:
        """The bytes of the keys and values that a decode must read."""
        tokens = sum(min(keys, self.window or keys) for keys in self.keys)
        width = self.heads.kv * self.heads.size * (1 if self.layout == "mla" else 2)
        return tokens * width * (1 if self.fp8 else 2)

    @property
    def flops(self) -> int:
        """A causal square counts half, as FlashAttention counts it."""
        pairs = sum(
            rows * keys - (rows * rows / 2 if self.causal else 0)
            for rows, keys in zip(self.queries, self.keys, strict=True)
        )
        return round(2 * pairs * self.heads.qo * (self.heads.size + self.value_size))


def tree_parent(node: int) -> int:
    """In a binary tree that is numbered by levels; -1 for the root."""
    return (node - 1) // 2


def _ancestors(nodes: int) -> torch.Tensor:
    """Which nodes each node sees, itself among them."""
    sees = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        sees[node] |= sees[tree_parent(node)]
    return sees


class Inputs:
    """The tensors of one problem, which all of its contenders share."""

    def __init__(self, problem: Attention, device: torch.device) -> None:
        self.problem, self.device = problem, device
        heads = problem.heads
        self.dtype = getattr(torch, heads.dtype)
        self.scale = heads.size**-0.5
        self.q = self._random(sum(problem.queries), heads.qo, heads.size)
        self.out = self.q.new_empty(len(self.q), heads.qo, problem.value_size)
        self.q_indptr = self.indptr(problem.queries)
        if problem.layout == "ragged":
            self.copies = 1  # a prompt's keys come straight from their projection
            self.k, self.v = (self._random(sum(problem.keys), heads.kv, heads.size) for _ in "kv")
            self.kv_indptr = self.indptr(problem.keys)
        else:
            self.copies = copies_for_cold_cache(problem.kv_bytes, device)
            self._fill_pages()
        self._rows, self._expected = self._reference()

    def ints(self, values: Iterable[int]) -> torch.Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def indptr(self, lengths: Iterable[int]) -> torch.Tensor:
        return self.ints(itertools.accumulate(lengths, initial=0))

    def error(self, out: torch.Tensor) -> float:
        return reference.worst_error(out, self._rows, self._expected)

    def kernel(self, run: Callable[[int], object]) -> Kernel:
        """The contender whose `run` writes `self.out`."""
        return Kernel(
            run, self.copies, lambda: self.out.fill_(math.nan), lambda: self.error(self.out)
        )

    def returning(self, run: Callable[[int], torch.Tensor]) -> Kernel:
        """The contender whose `run` returns its result, with the rows in the order of `self.q`."""
        latest = self.out

        def keep(i: int) -> None:
            nonlocal latest
            latest = run(i)

        def error() -> float:
            return self.error(latest.reshape(self.out.shape))

        return Kernel(keep, self.copies, lambda: latest.fill_(math.nan), error)

    def copies_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return [tensor, *(tensor.clone() for _ in range(self.copies - 1))]

    def block_table(self) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(self._page_ids), batch_first=True)

    def keys_and_values(self, sequence: int) -> tuple[torch.Tensor, torch.Tensor]:
        """One sequence's keys and values, each [keys, Hkv, size]."""
        problem = self.problem
        length = problem.keys[sequence]
        if problem.layout == "ragged":
            start = sum(problem.keys[:sequence])
            return self.k[start : start + length], self.v[start : start + length]
        ids = self._page_ids[sequence].long()
        if problem.layout == "mla":
            rows = self.pages[0][ids].flatten(0, 1)[:length, None]
            return rows, rows[..., :MLA_VALUE_SIZE]
        if problem.fp8:
            pages = self.pages[0].view(torch.uint8)[ids].view(torch.float8_e4m3fn)
            pages = pages.float() * FP8_SCALE
        else:
            pages = self.pages[0][ids]
        both = pages.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length]
        return both[0], both[1]

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _fill_pages(self) -> None:
        problem, heads = self.problem, self.problem.heads
        page_size = problem.page_size
        page_counts = [math.ceil(keys / page_size) for keys in problem.keys]
        count = sum(page_counts)
        self.page_indptr = self.indptr(page_counts)
        self.page_indices = torch.randperm(count, dtype=torch.int32).to(self.device)
        self._page_ids = self.page_indices.split(page_counts)
        self.last_page_len = self.ints((keys - 1) % page_size + 1 for keys in problem.keys)
        if problem.layout == "mla":
            pool = self._random(count, page_size, heads.size)
        else:
            pool = self._random(count, 2, heads.kv, page_size, heads.size)
        if problem.fp8:
            pool = pool.div_(FP8_SCALE).to(torch.float8_e4m3fn)
        self.pages = self.copies_of(pool)

    def _reference(self) -> tuple[list[int], torch.Tensor]:
        problem = self.problem
        longest = problem.keys.index(max(problem.keys))
        rows, expected = [], []
        for sequence in sorted({longest, *reference.sample(len(problem.keys), 4)}):
            queries, keys = problem.queries[sequence], problem.keys[sequence]
            chosen = reference.sample(queries, 16)
            own_key = self.ints(keys - queries + row for row in chosen)[:, None]
            age = own_key - torch.arange(keys, device=self.device)
            visible = (age >= (0 if problem.causal else -keys)) & (age < (problem.window or keys))
            if problem.tree:
                visible[:, keys - queries :] = _ancestors(queries)[chosen].to(self.device)
            chosen = [sum(problem.queries[:sequence]) + row for row in chosen]
            k, v = self.keys_and_values(sequence)
            q = self.q[chosen]
            expected.append(reference.attention(q, k, v, visible, self.scale, problem.soft_cap))
            rows += chosen
        return rows, torch.cat(expected)
