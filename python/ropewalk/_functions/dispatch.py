"""Chooses between the eager call and PyTorch's dispatcher, which costs tens of microseconds."""

from typing import Any

from . import direct, torch_ops
from .tensors import Tensor, TorchTensor, torch

torch_ops.register()


def _never() -> bool:
    return False


is_compiling = torch.compiler.is_compiling if torch else _never
# The public wrapper, torch.jit.is_tracing, takes three times as long, in every eager call.
_is_jit_tracing = torch._C._is_tracing if torch else _never
# PyTorch has no public test for these two. Without them every call would need the dispatcher.
_dispatch_modes = torch._C._len_torch_dispatch_stack if torch else _never
_in_functorch = torch._C._are_functorch_transforms_active if torch else _never


def operators_for(tensor: Tensor) -> Any:
    """PyTorch's operators where it has to see the call, and otherwise ``direct``."""
    if isinstance(tensor, TorchTensor) and (
        is_compiling()
        or type(tensor) is not TorchTensor
        or tensor.requires_grad
        or tensor.is_meta
        or _dispatch_modes()
        or _is_jit_tracing()
        or _in_functorch()
    ):
        return torch_ops.dispatched
    return direct
