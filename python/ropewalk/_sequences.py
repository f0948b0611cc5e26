"""The bookkeeping half of `KVCache`: every operation on sequences, checked before TVM sees it."""

import contextlib
import json
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tvm_ffi

from . import _library
from ._builtins import builtin
from ._ledger import Ledger, Record
from ._token_trees import TokenTrees, is_chain

# TVM copies a step's index arrays into a buffer of 2**25 entries and does not check the fit.
_MAX_LISTED_PAGES = 15_000_000


@dataclass
class Step:
    seq_ids: list[int]
    tokens: int
    is_decode: bool  # every sequence adds one token
    appends_first: bool  # the paged kernels read the step's own tokens


@contextlib.contextmanager
def refusals(method: str) -> Iterator[None]:
    """Puts the method's name before the message of a refusal."""
    try:
        yield
    except (ValueError, TypeError) as error:
        error.args = (f"KVCache.{method}: {error}",)
        raise


def integer(name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, expected an integer")
    number = operator.index(value)
    if not low <= number <= high:
        raise ValueError(f"{name} is {number}, expected a value from {low} to {high}")
    return number


def _listed(name: str, values: Any, length: int | None = None) -> list[Any]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} is {values!r}, expected a list")
    items = list(values)
    if length is not None and len(items) != length:
        raise ValueError(f"{name} has {len(items)} elements, expected {length}")
    return items


class Sequences:
    def __init__(self, cache: tvm_ffi.Object) -> None:
        import tvm

        self._raw = cache
        try:
            description = _library.function("_describe_cache")(cache)
        except TypeError:
            raise TypeError(
                f"KVCache: cache is a {type(cache).__name__} that ropewalk did not create, "
                "expected one from ropewalk.create_paged_kv_cache or ropewalk.relax.PagedKVCache"
            ) from None
        self._settings: dict[str, Any] = json.loads(description)
        if not builtin("attention_kv_cache_empty")(cache):
            raise ValueError(
                "KVCache: the cache holds sequences whose history is unknown, expected an empty "
                "one. Wrap it before its first use, or call vm.builtin.kv_state_clear"
            )
        self._device = tvm.device(self._settings["device"], self._settings["device_index"])
        self._kinds = set(self._settings["attn_kind"])
        self._step: Step | None = None
        self._trees: TokenTrees | None = None
        self._forget_sequences()

    @property
    def raw(self) -> tvm_ffi.Object:
        """TVM's object, to pass to a compiled model inside `step`."""
        return self._raw

    @property
    def free_pages(self) -> int:
        return builtin("attention_kv_cache_get_num_available_pages")(self._raw)

    def __contains__(self, seq_id: object) -> bool:
        return seq_id in self._ledger.records

    def length(self, seq_id: int) -> int:
        """The tokens that a sequence holds. Those that its window evicted do not count."""
        with refusals("length"):
            return self._ledger.records[self._known(seq_id)].length

    def add(self, seq_id: int) -> None:
        """Adds an empty sequence."""
        with refusals("add"):
            self._require_no_step()
            seq_id = self._unused(seq_id)
        self._ledger.add(seq_id)
        builtin("kv_state_add_sequence")(self._raw, seq_id)

    def fork(self, parent: int, child: int, position: int | None = None) -> None:
        """Starts `child` with the first `position` tokens of `parent`, by default all of them.

        The child has no window until `window` gives it one.
        """
        with refusals("fork"):
            parent, record = self._changeable(parent)
            child = self._unused(child)
            position = record.length if position is None else position
            position = integer("position", position, 0, record.length)
            self._ledger.fork(parent, child, position)
        builtin("kv_state_fork_sequence")(self._raw, parent, child, position)

    def pop(self, seq_id: int, count: int) -> None:
        """Drops the last `count` tokens."""
        with refusals("pop"):
            seq_id, record = self._changeable(seq_id)
            count = integer("count", count, 0, record.length)
            self._ledger.pop(seq_id, count)
        builtin("kv_state_popn")(self._raw, seq_id, count)

    def remove(self, seq_id: int) -> None:
        with refusals("remove"):
            seq_id, _ = self._changeable(seq_id, even_spoiled=True)
        self._spoiled.discard(seq_id)
        self._ledger.remove(seq_id)
        builtin("kv_state_remove_sequence")(self._raw, seq_id)

    def clear(self) -> None:
        """Removes every sequence."""
        with refusals("clear"):
            self._require_no_step()
        builtin("kv_state_clear")(self._raw)
        self._forget_sequences()

    def window(self, seq_id: int, size: int, sinks: int = 0) -> None:
        """After each later step, keeps `size` tokens: the first `sinks`, and then the latest."""
        with refusals("window"):
            if "mha_sliding" in self._kinds:
                raise ValueError(
                    'TVM evicts nothing in a cache with "mha_sliding" layers. Use either those '
                    "layers or windows on sequences"
                )
            if not self._settings["support_sliding_window"]:
                raise ValueError("the cache must be created with support_sliding_window=True")
            seq_id, _ = self._changeable(seq_id)
            size = integer("size", size, 1)
            sinks = integer("sinks", sinks, 0, size - 1)
            self._ledger.set_window(seq_id, size, sinks)
        builtin("attention_kv_cache_enable_sliding_window_for_seq")(self._raw, seq_id, size, sinks)

    @contextlib.contextmanager
    def step(
        self,
        seq_ids: Iterable[int],
        lengths: Iterable[int],
        parents: Iterable[Iterable[int]] | None = None,
    ) -> Iterator[None]:
        """Adds `lengths[i]` tokens to `seq_ids[i]`. In the block, every layer must store its K/V.

        Tokens lie in the order of `seq_ids`. With `parents`, each sequence's tokens are a tree:
        `parents[i][n]` is the parent of node `n`, or -1. `commit` must follow, or another step that
        grows the same trees. If the block raises, the step is undone and any trees are dropped.
        """
        with refusals("step"):
            ids, counts = self._check_batch(seq_ids, lengths)
            trees, new_parents = self._check_trees(ids, counts, parents)
            step = self._describe_step(ids, counts)
            self._require_untouched()
            if self._settings["device"] == "cuda":
                self._require_own_stream(tvm_ffi.get_raw_stream(self._device))
            self._ledger.append(ids, counts)
        _library.function("_forget_stored_layers")(self._raw)
        # TVM overwrites the last step's index arrays without waiting for their readers.
        self._device.sync(self._settings["stream"])
        batch = tvm_ffi.Shape(tuple(ids)), tvm_ffi.Shape(tuple(counts))
        builtin("kv_state_begin_forward")(self._raw, *batch, new_parents)
        self._step, self._trees = step, trees
        try:
            yield
            if missing := self._unstored_layers():
                raise ValueError(
                    f"KVCache.step: layers {missing} stored no K/V, so the step was undone. "
                    "Run every layer in every step"
                )
        except BaseException:
            self._undo(ids, counts)
            raise
        finally:
            self._step = None
            builtin("kv_state_end_forward")(self._raw)

    def commit(self, leaves: Mapping[int, int]) -> None:
        """Keeps, for each sequence of a tree step, the path to the given node; -1 keeps nothing."""
        with refusals("commit"):
            self._require_no_step()
            if not isinstance(leaves, Mapping):
                raise TypeError(f"leaves is {leaves!r}, expected a dict from sequence to node")
            if self._trees is None:
                raise ValueError("no tree is waiting. Pass parents to step first")
            if set(leaves) != set(self._trees.parents):
                raise ValueError(
                    f"leaves has the sequences {list(leaves)}, "
                    f"expected those of the step, {list(self._trees.parents)}"
                )
            self._close_trees(
                self._trees, {i: integer("leaf", leaves[i], -1) for i in self._trees.parents}
            )

    def _close_trees(self, trees: TokenTrees, leaves: dict[int, int]) -> None:
        rejected = {seq_id: trees.rejected(seq_id, leaf) for seq_id, leaf in leaves.items()}
        trees.commit(self._raw, leaves)
        for seq_id, count in rejected.items():
            self._ledger.pop(seq_id, count)
        self._trees = None

    def _undo(self, seq_ids: list[int], counts: list[int]) -> None:
        if self._trees is not None:
            self._close_trees(self._trees, dict.fromkeys(seq_ids, -1))
            return
        for seq_id, count in zip(seq_ids, counts, strict=True):
            if self._ledger.records[seq_id].has_slid:
                self._spoiled.add(seq_id)
            else:
                self._ledger.pop(seq_id, count)
                builtin("kv_state_popn")(self._raw, seq_id, count)

    def _check_batch(self, seq_ids: Any, lengths: Any) -> tuple[list[int], list[int]]:
        self._require_no_step()
        ids = [self._usable(seq_id) for seq_id in _listed("seq_ids", seq_ids)]
        counts = [integer("a length", count, 1) for count in _listed("lengths", lengths, len(ids))]
        if len(set(ids)) < len(ids):
            raise ValueError(f"seq_ids is {ids}, expected each sequence once")
        if not 1 <= len(ids) <= self._settings["max_batch_size"]:
            raise ValueError(
                f"the step has {len(ids)} sequences, "
                f"expected 1 to max_batch_size, {self._settings['max_batch_size']}"
            )
        if sum(counts) > self._settings["prefill_chunk_size"]:
            raise ValueError(
                f"the step has {sum(counts)} tokens, expected at most prefill_chunk_size, "
                f"{self._settings['prefill_chunk_size']}. Split it into several steps"
            )
        pages = sum(self._ledger.records[i].length for i in ids) // self._ledger.page_size
        if pages > _MAX_LISTED_PAGES:
            raise ValueError(
                f"the step reads {pages} pages, and TVM has room to list {_MAX_LISTED_PAGES}. "
                "Split the batch, or use larger pages"
            )
        return ids, counts

    def _check_trees(
        self, seq_ids: list[int], counts: list[int], parents: Any
    ) -> tuple[TokenTrees | None, tvm_ffi.Shape | None]:
        earlier = self._trees
        if earlier is not None and (parents is None or list(earlier.parents) != seq_ids):
            raise ValueError(
                f"the trees of sequences {list(earlier.parents)} are waiting. Commit them, or "
                "grow them in a step with parents and the same sequences in the same order"
            )
        if parents is None:
            return None, None
        if "mla" in self._kinds or self._settings["support_sliding_window"]:
            raise ValueError("TVM has no token trees with MLA or with support_sliding_window")
        if self._settings["rope_mode"] == "inline":
            raise ValueError('TVM has no token trees with inline RoPE. Use rope_mode="normal"')
        new = [
            [integer("a parent", node, -1) for node in _listed("a list of parents", nodes, count)]
            for nodes, count in zip(_listed("parents", parents, len(counts)), counts, strict=True)
        ]
        trees = (earlier or TokenTrees({seq_id: [] for seq_id in seq_ids})).extended(new)
        if earlier is not None:
            self._check_later_round(trees, counts)
        return trees, tvm_ffi.Shape(tuple(node for nodes in new for node in nodes))

    def _check_later_round(self, trees: TokenTrees, counts: list[int]) -> None:
        records = {seq_id: self._ledger.records[seq_id] for seq_id in trees.parents}
        some_forked = any(record.last.parent for record in records.values())
        window = self._settings["layer_sliding_window_size"]
        for (seq_id, record), count in zip(records.items(), counts, strict=True):
            if some_forked and not record.last.parent and not is_chain(trees.parents[seq_id]):
                raise ValueError(
                    f"TVM would drop the tree mask of sequence {seq_id}, which was never forked "
                    "while others in the step were. Grow their trees in separate batches"
                )
            if "mha_sliding" in self._kinds and record.length + count > window:
                raise ValueError(
                    f'sequence {seq_id} outgrows the window of the "mha_sliding" layers, and TVM '
                    "would hide keys from a tree's later steps. Pass the whole tree in one step"
                )

    def _describe_step(self, seq_ids: list[int], counts: list[int]) -> Step:
        is_decode = max(counts) == 1
        appends_first = is_decode and not self._settings["support_sliding_window"]
        # Fewer than 32 sequences cannot share anything 32-fold.
        if appends_first and len(seq_ids) >= 32 and self._ledger.decode_runs_as_prefill(seq_ids):
            if "mla" in self._kinds:
                raise ValueError(
                    "32 or more of these sequences share the pages between two forks, and TVM "
                    "would hide each one's new token from MLA. Decode them in batches of 31"
                )
            appends_first = False
        return Step(seq_ids, sum(counts), is_decode, appends_first or self._trees is not None)

    def _unstored_layers(self) -> list[int]:
        return list(_library.function("_unstored_layers")(self._raw))

    def _forget_sequences(self) -> None:
        self._ledger = Ledger(self._settings["page_size"], self.free_pages)
        self._trees = None
        self._spoiled: set[int] = set()

    def _require_no_step(self) -> None:
        if self._step is not None:
            raise ValueError("a step is open. Leave its with block first")

    def _require_own_stream(self, stream: int | None) -> None:
        if (stream or 0) != self._settings["stream"]:
            raise ValueError(
                "the current CUDA stream is not the one that the cache was created on, and TVM "
                "would run on the latter. Select the stream before creating the cache"
            )

    def _require_untouched(self) -> None:
        tokens = sum(record.length for record in self._ledger.records.values())
        actual = builtin("attention_kv_cache_get_total_sequence_length")(self._raw)
        if (actual - tokens) % 2**32 or self.free_pages != self._ledger.free_pages:
            raise ValueError(
                "the cache's sequences were changed without this handle. Call clear, and then "
                "make every change through the handle"
            )

    def _unused(self, seq_id: Any) -> int:
        # TVM takes the negative ids for itself during a pop.
        number = integer("the sequence id", seq_id, 0, 2**63 - 1)
        if number in self._ledger.records:
            raise ValueError(f"sequence {number} already exists")
        return number

    def _known(self, seq_id: Any) -> int:
        number = integer("the sequence id", seq_id, 0, 2**63 - 1)
        if number not in self._ledger.records:
            raise ValueError(f"there is no sequence {number}")
        return number

    def _usable(self, seq_id: Any) -> int:
        number = self._known(seq_id)
        if number in self._spoiled:
            raise ValueError(
                f"sequence {number} lost tokens to its window in a step that failed. "
                "Remove it and prefill it again"
            )
        return number

    def _changeable(self, seq_id: Any, even_spoiled: bool = False) -> tuple[int, Record]:
        self._require_no_step()
        number = self._known(seq_id) if even_spoiled else self._usable(seq_id)
        if self._trees is not None and number in self._trees.parents:
            raise ValueError(f"the tree of sequence {number} is waiting. Commit it first")
        return number, self._ledger.records[number]
