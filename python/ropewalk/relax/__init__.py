"""ropewalk for Relax models. Needs TVM's compiler."""

from ._cache import PagedKVCache, use

__all__ = ["PagedKVCache", "use"]
