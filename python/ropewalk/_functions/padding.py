"""PyTorch tensors as other libraries take them, in the form that the attention kernels need."""

from .tensors import Tensor, torch

_MULTIPLE = 8


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy if its heads are not contiguous or do not start at multiples of 8."""
    *outer, inner = x.stride()
    if inner != 1 or any(stride % _MULTIPLE for stride in outer):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def padded_heads(x: Tensor) -> Tensor:
    """As `aligned`, with each head filled up with zeros to a size that the kernels take."""
    spare = -x.shape[-1] % _MULTIPLE
    return aligned(torch.nn.functional.pad(x, (0, spare)) if spare else x)
