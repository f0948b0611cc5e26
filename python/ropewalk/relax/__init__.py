"""ropewalk for Relax models. Needs TVM's compiler."""

from .._switch import use
from ._cache import PagedKVCache
from ._machine_code import export_library
from ._pipeline import pipeline
from ._rewrite import rewrite

__all__ = ["PagedKVCache", "export_library", "pipeline", "rewrite", "use"]
