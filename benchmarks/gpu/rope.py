"""Inputs and contenders of the RoPE rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import tvm_ffi

import ropewalk

from . import reference
from .shapes import PAGE_SIZE, Heads
from .timing import Kernel, copies_for_cold_cache

MAX_POSITION = 32768
EPS = 1e-6
MAX_COPIES = 32  # a few tokens come straight from the projection, and are in L2 in a model too


def bytes_moved(heads: Heads, tokens: int) -> int:
    return 2 * tokens * (heads.qo + heads.kv) * heads.size * 2


class RopeInputs:
    def __init__(self, heads: Heads, tokens: int, device: torch.device) -> None:
        self.heads, self.tokens, self.device = heads, tokens, device
        cold = copies_for_cold_cache(bytes_moved(heads, tokens) // 2, device)
        self.copies = min(MAX_COPIES, cold)
        self.raw_q, self.raw_k, self.v = (
            torch.randn(tokens, count, heads.size, dtype=getattr(torch, heads.dtype), device=device)
            for count in (heads.qo, heads.kv, heads.kv)
        )
        self.q = [self.raw_q.clone() for _ in range(self.copies)]
        self.k = [self.raw_k.clone() for _ in range(self.copies)]
        self.positions = torch.randint(MAX_POSITION, (tokens,), device=device)
        angles = reference.angles(torch.arange(MAX_POSITION, device=device), heads.size)
        self.table = torch.cat([angles.cos(), angles.sin()], -1).float()
        self.rows = reference.sample(tokens, 64)

    def table_arguments(self, i: int) -> tuple[Any, Any, Any, int, Any]:
        q, k = self.q[i].flatten(1), self.k[i].flatten(1)
        return self.positions, q, k, self.heads.size, self.table

    def rotation_error(self, rotated: torch.Tensor, raw: torch.Tensor) -> float:
        expected = reference.rope(raw[self.rows], self.positions[self.rows])
        return reference.worst_error(rotated, self.rows, expected)

    def error(self) -> float:
        pairs = ((self.q[0], self.raw_q), (self.k[0], self.raw_k))
        return max(self.rotation_error(*pair) for pair in pairs)

    def reset(self) -> None:
        self.q[0].copy_(self.raw_q)
        self.k[0].copy_(self.raw_k)

    def kernel(self, run: Callable[[int], object]) -> Kernel:
        return Kernel(run, self.copies, self.reset, self.error, in_place=True)


def from_table(x: RopeInputs, library: Any) -> Kernel:
    """`library` is ropewalk or flashinfer: the call is the same."""
    return x.kernel(lambda i: library.apply_rope_with_cos_sin_cache_inplace(*x.table_arguments(i)))


def from_positions(x: RopeInputs, library: Any) -> Kernel:
    return x.kernel(lambda i: library.apply_rope_pos_ids_inplace(x.q[i], x.k[i], x.positions))


def with_cache_write(x: RopeInputs, fused: bool) -> Kernel:
    """Each token is the newest of its own sequence, and goes to a slot of a page of its own."""
    tokens = x.tokens
    pages = torch.randperm(tokens, dtype=torch.int32).to(x.device)
    last_page_len = torch.randint(1, PAGE_SIZE + 1, (tokens,), dtype=torch.int32, device=x.device)
    slots = (pages * PAGE_SIZE + last_page_len - 1).long()
    indptr = torch.arange(tokens + 1, dtype=torch.int32, device=x.device)
    buffers = x.v.new_zeros(2, tokens * PAGE_SIZE, x.heads.kv, x.heads.size)
    as_pages = tuple(half.unflatten(0, (tokens, PAGE_SIZE)).transpose(1, 2) for half in buffers)
    k_buffer, v_buffer = buffers.flatten(2)
    write = ropewalk.FusedSetKVBufferArg(x.v.flatten(1), k_buffer, v_buffer, None, None, slots)

    def run(i: int) -> None:
        ropewalk.apply_rope_with_cos_sin_cache_inplace(
            *x.table_arguments(i), fused_set_kv_buffer_arg=write if fused else None
        )
        if not fused:
            ropewalk.append_paged_kv(x.k[i], x.v, indptr, as_pages, indptr, pages, last_page_len)

    def error() -> float:
        k, v = buffers[:, slots]
        value_error = reference.worst_error(v, x.rows, x.v[x.rows].double())
        return max(x.error(), x.rotation_error(k, x.raw_k), value_error)

    return Kernel(run, x.copies, x.reset, error, in_place=True)


def with_norm(x: RopeInputs, fused: bool) -> Kernel:
    """Qwen3's layer: RMS norm of q and k, RoPE and the cache write, in one launch or in three."""
    weights = 1 + torch.rand(2, x.heads.size, device=x.device).to(x.v.dtype)
    slots = torch.randperm(x.tokens).to(x.device) * PAGE_SIZE
    buffers = x.v.new_zeros(2, x.tokens * PAGE_SIZE, x.heads.kv, x.heads.size)
    write = ropewalk.FusedSetKVBufferArg(x.v, buffers[0], buffers[1], None, None, slots)
    q_weight, k_weight = weights
    qk_norm = ropewalk.QKNorm(q_weight, k_weight, EPS) if fused else None
    norm = tvm_ffi.get_global_func("ropewalk.norm")
    # Separate norms write to tensors of their own, as a model's do.
    q, k = (x.q, x.k) if fused else ([t.clone() for t in side] for side in (x.q, x.k))

    def run(i: int) -> None:
        if not fused:
            norm(x.q[i], "rms", q_weight, None, EPS, None, q[i])
            norm(x.k[i], "rms", k_weight, None, EPS, None, k[i])
        ropewalk.apply_rope_with_cos_sin_cache_inplace(
            x.positions, q[i], k[i], x.heads.size, x.table, True, write, qk_norm=qk_norm
        )

    def error() -> float:
        raw_q, raw_k = (
            torch.nn.functional.rms_norm(raw.double(), [x.heads.size], weight.double(), EPS)
            for raw, weight in ((x.raw_q, q_weight), (x.raw_k, k_weight))
        )
        stored_k, stored_v = buffers[:, slots]
        value_error = reference.worst_error(stored_v, x.rows, x.v[x.rows].double())
        return max(x.rotation_error(q[0], raw_q), x.rotation_error(stored_k, raw_k), value_error)

    return Kernel(run, x.copies, x.reset, error, in_place=True)
