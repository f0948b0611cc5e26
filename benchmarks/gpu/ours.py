"""ropewalk's attention functions as contenders."""

from __future__ import annotations

from typing import Any

import torch

import ropewalk

from .attention import FP8_SCALE, Inputs, tree_parent
from .timing import Kernel

CHUNK = 8192


def attention(x: Inputs) -> Kernel:
    problem = x.problem
    if problem.tree:
        return _tree(x)
    options: dict[str, Any] = {"causal": problem.causal, "sm_scale": x.scale, "out": x.out}
    options["soft_cap"] = problem.soft_cap
    if problem.layout == "ragged":
        arguments = (x.q, x.k, x.v, x.q_indptr, x.kv_indptr)
        return x.kernel(lambda _: ropewalk.ragged_attention(*arguments, **options))
    table = (x.page_indptr, x.page_indices, x.last_page_len)
    if problem.layout == "mla":
        return x.kernel(
            lambda i: ropewalk.mla_attention(x.q, x.q_indptr, x.pages[i], *table, **options)
        )
    options["window"] = problem.window
    if problem.fp8:
        options |= {"k_scale": FP8_SCALE, "v_scale": FP8_SCALE}
    return x.kernel(
        lambda i: ropewalk.paged_attention(x.q, x.q_indptr, x.pages[i], *table, **options)
    )


def _tree(x: Inputs) -> Kernel:
    """Only the cache takes trees. Its layers are the copies, and one step stays open for good."""
    problem, heads = x.problem, x.problem.heads
    ids = list(range(len(problem.keys)))
    cache = ropewalk.KVCache.create(
        num_layers=x.copies,
        num_qo_heads=heads.qo,
        num_kv_heads=heads.kv,
        head_dim=heads.size,
        dtype=heads.dtype,
        device=x.device.type,
        max_batch_size=len(ids),
        max_total_seq_len=sum(problem.keys) + 2 * len(ids) * problem.page_size,
        prefill_chunk_size=CHUNK,
        rope_mode="none",
    )

    def store(kv: torch.Tensor) -> None:
        qkv = torch.cat([kv.new_zeros(len(kv), heads.qo, heads.size), kv], 1)
        for layer in range(x.copies):
            cache.attention(layer, qkv)

    drafts = []
    for sequence, nodes in enumerate(problem.queries):
        kv = torch.cat(x.keys_and_values(sequence), 1)
        drafts.append(kv[-nodes:])
        cache.add(sequence)
        for chunk in kv[:-nodes].split(CHUNK):
            with cache.step([sequence], [len(chunk)]):
                store(chunk)
    parents = [[tree_parent(node) for node in range(nodes)] for nodes in problem.queries]
    step = cache.step(ids, list(problem.queries), parents=parents)
    step.__enter__()
    store(torch.cat(drafts))
    k, v = (half.contiguous() for half in torch.cat(drafts).chunk(2, 1))

    def attend(layer: int, _kept_open: object = step) -> torch.Tensor:
        """A layer's attention without its cache write."""
        return cache.attention_with_shared_kv(layer, x.q, k, v)

    return x.returning(attend)
