"""Brings arguments from the form that models and engines keep them in to that of the kernels."""

import math
from typing import Any

import numpy as np

from .dispatch import is_compiling
from .tensors import Tensor, TorchTensor, torch

Scale = float | Tensor | None
_PLAIN = float, type(None)


def as_float32(x: Tensor) -> Tensor:
    """Widens a 16-bit tensor on its device, so that a CUDA graph follows later changes to it."""
    if isinstance(x, TorchTensor):
        return x.detach().float() if x.dtype in (torch.float16, torch.bfloat16) else x
    if isinstance(x, np.ndarray) and x.dtype.name in ("float16", "bfloat16"):
        return x.astype(np.float32)
    return x


def split_scale(scale: Scale) -> tuple[Any, Tensor | None]:
    """``(number, None)``, or ``(None, tensor)`` for values that the kernel reads where they are."""
    if type(scale) in _PLAIN or not hasattr(scale, "__dlpack__"):
        return scale, None
    if not isinstance(scale, TorchTensor | np.ndarray) or math.prod(scale.shape) != 1:
        return None, as_float32(scale)
    if not is_compiling() and getattr(scale, "is_cpu", True):
        return scale.item(), None
    return None, torch.as_tensor(scale).detach().float().reshape(1)


def write_scales(target: Tensor, k_scale: Scale, v_scale: Scale) -> tuple[Any, Any, Any, Any]:
    """The two numbers and the two tensors of :func:`split_scale`, for a write to ``target``.

    Beside a cache that is not FP8, engines keep a 1 on the GPU. Only reading it tells that it is 1.
    """
    if type(k_scale) in _PLAIN and type(v_scale) in _PLAIN:
        return k_scale, v_scale, None, None

    def split(scale: Scale) -> tuple[Any, Any]:
        number, tensor = split_scale(scale)
        if getattr(target, "itemsize", 1) == 1 or not isinstance(tensor, TorchTensor):
            return number, tensor
        if is_compiling() or tensor.numel() != 1 or torch.cuda.is_current_stream_capturing():
            return number, tensor
        return tensor.item(), None

    (k_number, k_tensor), (v_number, v_tensor) = split(k_scale), split(v_scale)
    return k_number, v_number, k_tensor, v_tensor


def flat_batch(
    function: str, positions: Tensor, query: Tensor, key: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Joins vLLM's axes ``[batch, length]`` into one of tokens; ``query`` and ``key`` as views."""
    if not isinstance(positions, TorchTensor | np.ndarray):
        return positions, query, key
    batch, length = positions.shape

    def flat(name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, TorchTensor | np.ndarray):
            return tensor
        shape = list(tensor.shape)
        if len(shape) not in (3, 4) or shape[:2] != [batch, length]:
            raise ValueError(
                f"ropewalk.{function}: {name} has shape {shape}, expected [{batch}, {length}, ...] "
                "of rank 3 or 4, since positions has rank 2"
            )
        strides = tensor.strides if isinstance(tensor, np.ndarray) else tensor.stride()
        if min(batch, length) > 1 and math.prod(shape) and strides[0] != length * strides[1]:
            raise ValueError(
                f"ropewalk.{function}: {name} has shape {shape} and strides {list(strides)}, "
                "expected one stride from token to token throughout the batch"
            )
        return tensor.reshape(batch * length, *shape[2:])

    return positions.reshape(batch * length), flat("query", query), flat("key", key)
