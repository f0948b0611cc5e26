"""cuDNN and FlashAttention-2, as PyTorch has them. They take one length, and no pages."""

from __future__ import annotations

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..attention import Inputs
from ..timing import AbsentError, Kernel


def _padded(x: Inputs) -> tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor]]:
    """q, and the copies of k and of v, each [batch, heads, tokens, size]."""
    batch = len(x.problem.keys)
    halves = zip(*map(x.keys_and_values, range(batch)), strict=True)
    k, v = (
        [copy.transpose(1, 2) for copy in x.copies_of(torch.stack(half).contiguous())]
        for half in halves
    )
    return x.q.unflatten(0, (batch, -1)).transpose(1, 2), k, v


def cudnn(x: Inputs) -> Kernel:
    """For prompts alone: this causal mask is aligned at the first key."""
    if not torch.backends.cudnn.is_available():
        raise AbsentError("this PyTorch has no cuDNN")
    q, k, v = _padded(x)

    def run(i: int) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k[i], v[i], is_causal=x.problem.causal, enable_gqa=True
            ).transpose(1, 2)

    return x.returning(run)


def fa2(x: Inputs) -> Kernel:
    # Unlike SDPA, the operator behind it aligns a causal mask at the last key, as we do.
    attend = torch.ops.aten._scaled_dot_product_flash_attention
    q, k, v = _padded(x)
    causal = x.problem.causal and not x.problem.is_decode
    return x.returning(lambda i: attend(q, k[i], v[i], is_causal=causal)[0].transpose(1, 2))
