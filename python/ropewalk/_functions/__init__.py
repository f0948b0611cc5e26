"""The RoPE and attention functions that take tensors directly, without the cache.

``rope`` and ``attention`` are the public API. ``dispatch`` sends each call either to ``direct``,
which runs the global function, or to the PyTorch operator of the same name in ``torch_ops``.
"""
