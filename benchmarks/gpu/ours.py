"""ropewalk's attention functions as contenders."""

from __future__ import annotations

import ropewalk

from .attention import FP8_SCALE, Inputs
from .timing import Kernel


def attention(x: Inputs) -> Kernel:
    problem = x.problem
    if problem.layout == "ragged":
        arguments = (x.q, x.k, x.v, x.q_indptr, x.kv_indptr)
        return x.kernel(
            lambda _: ropewalk.ragged_attention(*arguments, causal=problem.causal, out=x.out)
        )
    table = (x.page_indptr, x.page_indices, x.last_page_len)
    options = {"causal": problem.causal, "sm_scale": x.scale, "out": x.out}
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
