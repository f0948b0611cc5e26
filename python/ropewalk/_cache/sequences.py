"""The half of `KVCache` that changes sequences. The cache itself checks and keeps all state."""

import functools
import operator
import struct
import weakref
from array import array
from collections.abc import Callable, Iterable, Mapping
from contextlib import ContextDecorator
from typing import Any

import numpy as np
import tvm_ffi

from .. import _library

_MAX_ID = 2**63 - 1


@tvm_ffi.register_error
class CacheError(ValueError, RuntimeError):
    """A refusal. Callers of TVM's builtins expect a RuntimeError."""


@tvm_ffi.register_error
class CacheFullError(CacheError):
    """The pool has too few free pages. Nothing was changed."""


@functools.cache
def builtin(name: str) -> tvm_ffi.Function:
    return tvm_ffi.get_global_func(f"vm.builtin.{name}")


def integer(method: str, name: str, value: Any, low: int = 0, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"ropewalk.KVCache.{method}: {name} is {value!r}, expected an integer")
    if not low <= (number := operator.index(value)) <= high:
        raise ValueError(
            f"ropewalk.KVCache.{method}: {name} is {number}, expected a value from {low} to {high}"
        )
    return number


def _id(method: str, value: Any) -> int:
    return integer(method, "the sequence id", value, 0, _MAX_ID)


def _listed(name: str, values: Any, length: int | None = None) -> list[Any]:
    if not isinstance(values, Iterable):
        raise TypeError(f"ropewalk.KVCache.step: {name} is {values!r}, expected a list")
    items = list(values)
    if length is not None and len(items) != length:
        raise ValueError(
            f"ropewalk.KVCache.step: {name} has {len(items)} elements, expected {length}"
        )
    return items


def _packed(name: str, items: list[Any]) -> bytes:
    """As int64. tvm-ffi would convert a list in more time than the cache takes for the step."""
    try:
        return struct.pack(f"{len(items)}q", *items)  # Faster than array.
    except (TypeError, struct.error):
        return array("q", [integer("step", name, x, -1, _MAX_ID) for x in items]).tobytes()


def _packed_positions(positions: Any, tokens: int) -> bytes:
    on_host = positions.cpu() if hasattr(positions, "cpu") else positions
    rows = np.asarray(on_host.numpy() if hasattr(on_host, "numpy") else on_host)
    if rows.dtype.kind not in "iu" or rows.ndim != 2 or rows.shape[1] != tokens:
        raise ValueError(
            f"ropewalk.KVCache.step: positions is {rows.dtype} of shape {list(rows.shape)}, "
            f"expected integers of shape [axes, {tokens}]"
        )
    return rows.astype(np.int64).tobytes()


class Sequences:
    def __init__(self, cache: tvm_ffi.Object) -> None:
        try:
            self._opened = dict(_library.function("_open_cache")(cache).items())
        except TypeError as error:
            raise TypeError(str(error).replace("_open_cache", "KVCache")) from None
        if "end" not in self._opened:
            self._opened |= _on_tvms_manager(cache, self._opened)
        self._raw = cache
        self._in_step: Callable[[], object] = _never
        self._tokens = 0

    @property
    def raw(self) -> tvm_ffi.Object:
        """The cache object, to pass to a compiled model inside `step`."""
        return self._raw

    @property
    def free_pages(self) -> int:
        return builtin("attention_kv_cache_get_num_available_pages")(self._raw)

    def __contains__(self, seq_id: Any) -> bool:
        valid = hasattr(seq_id, "__index__") and 0 <= seq_id <= _MAX_ID
        return valid and self._opened["length"](int(seq_id), False) >= 0

    def length(self, seq_id: int) -> int:
        """The tokens that a sequence holds. Those that its window evicted do not count."""
        length = self._opened["length"](_id("length", seq_id), bool(self._in_step()))
        if length < 0:
            raise ValueError(f"ropewalk.KVCache.length: there is no sequence {seq_id}")
        return length

    def add(self, seq_id: int) -> None:
        """Adds an empty sequence."""
        builtin("kv_state_add_sequence")(self._idle("add"), _id("add", seq_id))

    def fork(self, parent: int, child: int, position: int | None = None) -> None:
        """Starts `child` with the first `position` tokens of `parent`, by default all of them.

        The child has no window until `window` gives it one.
        """
        end = -1 if position is None else integer("fork", "position", position)
        ids = _id("fork", parent), _id("fork", child)
        builtin("kv_state_fork_sequence")(self._idle("fork"), *ids, end)

    def pop(self, seq_id: int, count: int) -> None:
        """Drops the last `count` tokens."""
        count = integer("pop", "count", count)
        builtin("kv_state_popn")(self._idle("pop"), _id("pop", seq_id), count)

    def remove(self, seq_id: int) -> None:
        builtin("kv_state_remove_sequence")(self._idle("remove"), _id("remove", seq_id))

    def clear(self) -> None:
        """Removes every sequence."""
        builtin("kv_state_clear")(self._idle("clear"))

    def window(self, seq_id: int, size: int, sinks: int = 0) -> None:
        """After each later step, keeps `size` tokens: the first `sinks`, and then the latest."""
        self._idle("window")
        numbers = integer("window", "size", size, 1), integer("window", "sinks", sinks)
        self._opened["window"](_id("window", seq_id), *numbers)

    def step(
        self,
        seq_ids: Iterable[int],
        lengths: Iterable[int],
        parents: Iterable[Iterable[int]] | None = None,
        *,
        positions: Any = None,
    ) -> "_Step":
        """Adds `lengths[i]` tokens to `seq_ids[i]`. In the block, every layer must store its K/V.

        Tokens lie in the order of `seq_ids`. With `parents`, each sequence's tokens are a tree:
        `parents[i][n]` is the parent of node `n`, or -1. `commit` must follow, or another step that
        grows the tree. If the block raises, the step is undone and its trees are dropped.

        `positions`, ``[3, tokens]``, is for a cache with an ``mrope_section``. In steps without it,
        a sequence goes on after the highest position that it has had.
        """
        return _Step(self, seq_ids, lengths, parents, positions)

    def commit(self, leaves: Mapping[int, int]) -> None:
        """Keeps, for each of these sequences, its tree's path to a node; -1 keeps nothing."""
        self._idle("commit")
        if not isinstance(leaves, Mapping):
            raise TypeError(
                f"ropewalk.KVCache.commit: leaves is {leaves!r}, "
                "expected a dict from sequence to node"
            )
        nodes = [integer("commit", "a leaf", leaf, -1) for leaf in leaves.values()]
        self._opened["commit"]([_id("commit", seq_id) for seq_id in leaves], nodes)

    def _idle(self, method: str) -> tvm_ffi.Object:
        if self._in_step():
            raise ValueError(
                f"ropewalk.KVCache.{method}: a step is open. Leave its with block first"
            )
        return self._raw


def _never() -> None:
    return None


class _Exit:
    """`_Step.__exit__`, as an object that only the `with` statement holds.

    An interrupt can skip any Python code, `__exit__` included. So a step counts as open for as
    long as that object lives, and the cache closes a skipped one at its next operation.
    """

    def __get__(self, step: "_Step | None", owner: type["_Step"]) -> Any:
        if step is None:
            return owner.leave
        leave = functools.partial(step.leave)
        step.lives = weakref.ref(leave)
        return leave


class _Step(ContextDecorator):
    def __init__(self, cache: Sequences, *batch: Any) -> None:
        self.cache, self.batch = cache, batch
        self.lives: Callable[[], object] = weakref.ref(self)

    def __enter__(self) -> None:
        cache, (seq_ids, lengths, parents, positions) = self.cache, self.batch
        ids, counts = _listed("seq_ids", seq_ids), _listed("lengths", lengths)
        batch = _packed("a sequence id", ids), _packed("a length", counts)
        if parents is not None:
            trees = zip(_listed("parents", parents, len(counts)), counts, strict=True)
            nodes = [node for tree in trees for node in _listed("a list of parents", *tree)]
            parents = _packed("a parent", nodes)
        tokens = sum(array("q", batch[1]))
        if positions is not None:
            positions = _packed_positions(positions, tokens)
        cache._idle("step")
        cache._opened["begin"](*batch, parents, positions)
        cache._tokens, cache._in_step = tokens, self.lives

    def leave(self, failure: type[BaseException] | None, *_: object) -> None:
        self.cache._in_step = _never
        self.cache._opened["end" if failure is None else "undo"]()

    __exit__: Any = _Exit()


def _on_tvms_manager(cache: tvm_ffi.Object, opened: dict[str, Any]) -> dict[str, Any]:
    """What our cache offers the handle, as far as TVM's builtins can stand in for it."""
    device, stream = tvm_ffi.device(opened["device"]), opened["stream"]
    latest: list[int] = []
    commit = functools.partial(
        builtin("attention_kv_cache_commit_accepted_token_tree_nodes"), cache
    )

    def begin(*packed: bytes | None) -> None:
        if packed[-1] is not None:
            raise CacheError(
                'ropewalk.KVCache.step: positions is given, which manager="tvm" cannot serve'
            )
        batch = [list(array("q", numbers)) for numbers in packed if numbers is not None]
        # TVM overwrites the last step's index arrays without waiting for their readers.
        tvm_ffi.get_global_func("runtime.Device_StreamSync")(device, stream)
        builtin("kv_state_begin_forward")(cache, *batch)
        latest[:] = batch[0]

    def length(seq_id: int, _: bool) -> int:
        get_length = builtin("attention_kv_cache_get_sequence_length")
        try:
            return get_length(cache, seq_id)
        except RuntimeError:
            return -1

    return {
        "begin": begin,
        "end": functools.partial(builtin("kv_state_end_forward"), cache),
        "undo": lambda: commit(latest, [-1] * len(latest)),
        "length": length,
        "commit": commit,
        "window": functools.partial(
            builtin("attention_kv_cache_enable_sliding_window_for_seq"), cache
        ),
    }
