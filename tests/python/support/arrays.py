"""Moves NumPy data, bfloat16 and FP8 included, to either device and back.

Element types are named by strings: "float32", "float16", "bfloat16", "float8_e4m3fn".
"""

import ml_dtypes
import numpy as np

FLOAT_TYPES = ("float32", "float16", "bfloat16")
FP8 = "float8_e4m3fn"
FP8_MAX = 448.0
E5M2 = "float8_e5m2"
LARGEST_FP8 = {FP8: FP8_MAX, E5M2: 57344.0}


def numpy_type(dtype):
    return np.dtype(getattr(ml_dtypes, dtype) if dtype in ("bfloat16", FP8, E5M2) else dtype)


def rounded(values, dtype):
    """`values` as an array of `dtype`. FP8 saturates."""
    values = np.asarray(values)
    if dtype in LARGEST_FP8:
        values = np.clip(values.astype(np.float32), -LARGEST_FP8[dtype], LARGEST_FP8[dtype])
    return values.astype(numpy_type(dtype))


def normal(rng, shape, dtype):
    return rounded(rng.standard_normal(shape, dtype=np.float32), dtype)


def indptr(lengths, dtype="int32"):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(dtype)


def to_torch(values, device, dtype=None):
    """A dense copy on `device`, rounded to `dtype` if given."""
    import torch

    array = np.array(values if dtype is None else rounded(values, dtype), order="C")
    same_width = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return same_width.to(device).view(getattr(torch, array.dtype.name))


def to_tvm(values, device, dtype=None):
    """A dense copy on `device` as a TVM tensor, rounded to `dtype` if given."""
    import tvm

    import ropewalk

    if device != "cpu":
        ropewalk._library.load_tvm_cuda_runtime()
    array = np.array(values if dtype is None else rounded(values, dtype), order="C")
    return tvm.runtime.empty(array.shape, array.dtype.name, tvm.device(device)).copyfrom(array)


def to_numpy(tensor):
    """A host copy of a NumPy, PyTorch or TVM tensor, in its own element type."""
    if isinstance(tensor, np.ndarray):
        return tensor.copy()
    if not type(tensor).__module__.startswith("torch"):
        return tensor.numpy().view(numpy_type(str(tensor.dtype)))
    import torch

    same_width = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return same_width.cpu().numpy().copy().view(numpy_type(str(tensor.dtype).split(".")[1]))


def to_float64(tensor):
    return to_numpy(tensor).astype(np.float64)


def assert_same_bits(actual, expected, what="the result"):
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    differs = actual.view(f"u{actual.itemsize}") != expected.view(f"u{actual.itemsize}")
    if differs.any():
        first = tuple(np.argwhere(differs)[0].tolist())
        raise AssertionError(
            f"{what} differs in {differs.sum()} of {differs.size} elements, "
            f"first at {first}: {actual[first]} against {expected[first]}"
        )
