"""Attention and RoPE kernels for Apache TVM, on CUDA and CPU.

Importing this package registers its kernels as the TVM global functions ``ropewalk.*``.
"""

from . import _library

_library.load()

__all__: list[str] = []
