"""TVM's functions on its cache object."""

import functools

import tvm_ffi


@functools.cache
def builtin(name: str) -> tvm_ffi.Function:
    return tvm_ffi.get_global_func(f"vm.builtin.{name}")
