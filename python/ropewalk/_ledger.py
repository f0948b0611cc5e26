"""Predicts what TVM's cache will do to its sequences, so that a bad operation is refused first.

TVM keeps a sequence as a chain of blocks of pages, cut where sequences were forked, and tells
nobody how. The ledger follows the lengths of those blocks. It knows no page ids and holds no data.
Each method raises before it changes anything.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass


class CacheFullError(ValueError):
    """The pool has too few free pages. Nothing was changed."""


@dataclass(eq=False)
class Block:
    parent: "Block | None" = None
    length: int = 0
    users: int = 1  # sequences that end here, and blocks that follow
    gap: int = 0  # evicted slots in pages that the block still holds


@dataclass
class Window:
    size: int
    sinks: int
    has_slid: bool = False


@dataclass
class Record:
    last: Block
    length: int = 0
    window: Window | None = None

    def chain(self) -> list[Block]:
        blocks = [self.last]
        while (parent := blocks[-1].parent) is not None:
            blocks.append(parent)
        return blocks[::-1]

    @property
    def has_slid(self) -> bool:
        return self.window is not None and self.window.has_slid

    @property
    def prefix_length(self) -> int:
        return self.length - self.last.length


class Ledger:
    def __init__(self, page_size: int, free_pages: int) -> None:
        self.page_size = page_size
        self.free_pages = free_pages
        self.records: dict[int, Record] = {}

    def add(self, seq_id: int) -> None:
        self.records[seq_id] = Record(Block())

    def remove(self, seq_id: int) -> None:
        block: Block | None = self.records.pop(seq_id).last
        while block is not None and block.users == 1:
            self.free_pages += self._pages(block)
            block = block.parent
        if block is not None:
            block.users -= 1

    def fork(self, parent_id: int, child_id: int, position: int) -> None:
        parent = self.records[parent_id]
        if parent.window and position > parent.window.sinks:
            raise ValueError(
                f"sequence {parent_id} has a window, so only its {parent.window.sinks} sink tokens "
                f"can be forked, not {position}. Fork before setting the window"
            )
        ends_page = position == parent.length and position % self.page_size == 0
        needs_new_block = ends_page and parent.last.length > 0
        if needs_new_block:
            self._refuse_cut_under_window(parent.last, position)
        else:
            self._check_cut(parent, position, self.free_pages)
        if needs_new_block:
            parent.last = Block(parent.last)
        self.records[child_id] = self._branch(parent, position)

    def pop(self, seq_id: int, count: int) -> None:
        record = self.records[seq_id]
        if record.window and count > 0:
            self._check_pop_under_window(seq_id, record, count)
        position = record.length - count
        start, freed = record.length, 0
        block: Block | None = record.last
        while block is not None and block.users == 1:
            start -= block.length
            freed += self._pages(block)
            if start <= position:
                block.length = position - start
                self.free_pages += freed - self._pages(block)
                record.last, record.length = block, position
                return
            block = block.parent
        # The rest is shared, so TVM replaces the sequence by a fork of it.
        self._check_cut(record, position, self.free_pages + freed)
        shorter = self._branch(record, position)
        self.remove(seq_id)
        self.records[seq_id] = shorter

    def set_window(self, seq_id: int, size: int, sinks: int) -> None:
        record = self.records[seq_id]
        if record.window:
            raise ValueError(f"sequence {seq_id} already has a window, which cannot be changed")
        if len(record.chain()) > 2:
            raise ValueError(
                f"sequence {seq_id} was cut by forks at more than one position, and TVM would "
                "misplace its window. Fork all windowed sequences at the same position"
            )
        if record.prefix_length > sinks:
            raise ValueError(
                f"the first {record.prefix_length} tokens of sequence {seq_id} lie before a fork "
                f"and TVM never evicts them, but sinks is {sinks}. "
                f"Ask for at least {record.prefix_length} sinks, or do not fork it"
            )
        record.window = Window(size, sinks)

    def append(self, seq_ids: Sequence[int], counts: Sequence[int]) -> None:
        records = [self.records[seq_id] for seq_id in seq_ids]
        growths = list(map(self._growth, records, counts))
        # A window may free pages, but only for the sequences that come after it.
        taken = list(itertools.accumulate(pages for _, _, pages in growths))
        self._require_pages(max(taken), self.free_pages, "the step")
        self.free_pages -= taken[-1]
        for record, count, (tokens, gap, _) in zip(records, counts, growths, strict=True):
            if record.window and tokens < count:
                record.window.has_slid = True
            record.length += tokens
            record.last.length += tokens
            record.last.gap = gap

    def decode_runs_as_prefill(self, seq_ids: Sequence[int]) -> bool:
        """Whether, in a decode step of these sequences, the pages hold only the past.

        TVM decides so when neighbours share 32-fold the pages of their second block.
        """
        listed = distinct = 0
        previous = None
        for seq_id in seq_ids:
            chain = self.records[seq_id].chain()
            block = chain[1] if len(chain) > 1 else None
            pages = self._pages(block) if block else 0
            listed += pages
            distinct += 0 if block is previous else pages
            previous = block
        return listed >= 32 * distinct > 0

    def _pages(self, block: Block) -> int:
        return -(-(block.length + block.gap) // self.page_size)

    def _growth(self, record: Record, count: int) -> tuple[int, int, int]:
        """What `count` more tokens and an eviction do: tokens gained, new gap, pages gained."""
        last, window, size = record.last, record.window, self.page_size
        gap = last.gap
        if window and (evicted := record.length + count - window.size) > 0:
            sinks = window.sinks - record.prefix_length
            sink_pages = -(-sinks // size)
            gap += evicted
            gap -= max((sinks + gap) // size - sink_pages, 0) * size
            count -= evicted
        return count, gap, -(-(last.length + count + gap) // size) - self._pages(last)

    def _locate(self, record: Record, position: int) -> tuple[Block, int]:
        """The block that holds `position`, and how many of its tokens fill pages before it."""
        *earlier, block = record.chain()
        for candidate in earlier:
            if position < candidate.length:
                block = candidate
                break
            position -= candidate.length
        return block, position - position % self.page_size

    def _check_cut(self, record: Record, position: int, free_pages: int) -> None:
        block, shared = self._locate(record, position)
        if shared:
            self._refuse_cut_under_window(block, position)
        if position % self.page_size:
            self._require_pages(1, free_pages, "a cut inside a shared page")

    def _branch(self, record: Record, position: int) -> Record:
        block, shared = self._locate(record, position)
        if shared:
            block.parent = Block(block.parent, shared)
            block.length -= shared
        if block.parent is not None:
            block.parent.users += 1
        own = Block(block.parent, position % self.page_size)
        self.free_pages -= self._pages(own)
        return Record(own, position)

    def _refuse_cut_under_window(self, block: Block, position: int) -> None:
        for seq_id, record in self.records.items():
            if record.window and block in record.chain():
                raise ValueError(
                    f"a cut at position {position} would regroup the pages of sequence {seq_id}, "
                    "which has a window, and TVM would lose track of its sinks. Cut before "
                    f"setting the window, or before position {self.page_size}"
                )

    def _check_pop_under_window(self, seq_id: int, record: Record, count: int) -> None:
        if record.has_slid:
            raise ValueError(
                f"the window of sequence {seq_id} has slid, and TVM would free a page that is in "
                "use. Remove the sequence and prefill it again"
            )
        if count > record.last.length:
            raise ValueError(
                f"sequence {seq_id} has a window, which TVM would lose in a pop past its fork. "
                f"Pop at most {record.last.length} tokens, or pop before setting the window"
            )

    def _require_pages(self, needed: int, free_pages: int, what: str) -> None:
        if needed > free_pages:
            raise CacheFullError(
                f"{what} needs {needed} more page(s) of {self.page_size} tokens, but {free_pages} "
                "are free. Remove a sequence, or create the cache with a larger max_total_seq_len"
            )
