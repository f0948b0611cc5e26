"""Gives our cache to code that builds one of TVM's."""

import contextlib
import inspect
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from tvm.relax.frontend.nn.llm import kv_cache

from ._cache import PagedKVCache

_logger = logging.getLogger(__package__)


def _is_gemma_3(kinds: str | Sequence[str], theta: float) -> bool:
    """MLC leaves that family's second theta to a constant in TVM, which is wrong for others."""
    pattern = ["mha_sliding" if (layer + 1) % 6 else "mha" for layer in range(len(kinds))]
    return theta == 1e6 and list(kinds) == pattern


def _construct_ours(self: kv_cache.PagedKVCache, *args: Any, **keywords: Any) -> None:
    given = inspect.signature(PagedKVCache.__init__).bind(self, *args, **keywords).arguments
    if _is_gemma_3(given["attn_kind"], given["rope_theta"]):
        keywords = {"sliding_rope_theta": 1e4} | keywords
    self._expr = PagedKVCache(*args, **keywords)._expr
    _logger.info("ropewalk supplies the kernels of this %s", type(self).__name__)
    if type(self) in _STOCK_CLASSES:  # a subclass keeps its own methods
        self.__class__ = PagedKVCache


_STOCK_CLASSES = kv_cache.TIRPagedKVCache, kv_cache.FlashInferPagedKVCache
_REPLACEMENTS = {(cls, "__init__"): _construct_ours for cls in _STOCK_CLASSES} | {
    # A model's functions usually get the cache as TVM's base class.
    (kv_cache.PagedKVCache, name): getattr(PagedKVCache, name)
    for name in (
        "attention_with_fused_qkv",
        "self_attention",
        "cross_attention",
        "attention_with_shared_kv",
    )
}
_ORIGINALS = {place: getattr(*place) for place in _REPLACEMENTS}
_lock = threading.Lock()
_open_uses = 0


@contextlib.contextmanager
def use() -> Iterator[None]:
    """Makes code that builds ``TIRPagedKVCache`` or ``FlashInferPagedKVCache`` get ours.

    It changes the classes themselves, so it holds on every thread, for names imported earlier and
    for subclasses. Each replacement is logged at level INFO to the logger ``ropewalk.relax``.
    """
    _count_use(1)
    try:
        yield
    finally:
        _count_use(-1)


def _count_use(change: int) -> None:
    global _open_uses
    with _lock:
        _open_uses += change
        for (cls, name), method in (_REPLACEMENTS if _open_uses else _ORIGINALS).items():
            setattr(cls, name, method)
