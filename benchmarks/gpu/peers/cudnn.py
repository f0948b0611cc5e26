"""cuDNN, through PyTorch. It takes sequences of one length, and no pages."""

from __future__ import annotations

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..attention import Attention, Inputs
from ..timing import AbsentError, Kernel


def serves(problem: Attention) -> bool:
    uniform = len(set(problem.queries)) == len(set(problem.keys)) == 1
    # PyTorch aligns a causal mask at the start of the keys, so only a square one is ours.
    return uniform and (problem.queries == problem.keys or not problem.causal)


def attention(x: Inputs) -> Kernel:
    if not torch.backends.cudnn.is_available():
        raise AbsentError("this PyTorch has no cuDNN")
    problem, batch = x.problem, len(x.problem.keys)
    sequences = [x.keys_and_values(sequence) for sequence in range(batch)]
    k, v = (torch.stack(half).contiguous().transpose(1, 2) for half in zip(*sequences, strict=True))
    q = x.q.unflatten(0, (batch, -1)).transpose(1, 2)
    latest = [q]

    def run(_: int) -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            latest[0] = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=problem.causal, enable_gqa=True
            )

    return Kernel(run, error=lambda: x.error(latest[0].transpose(1, 2).flatten(0, 1)))
