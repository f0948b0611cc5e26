"""The token trees of a speculative step, from the step until its commit."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import tvm_ffi

from ._builtins import builtin

MAX_NODES = 256  # TVM's limit for one sequence


def is_chain(parents: Sequence[int]) -> bool:
    return all(parent == node - 1 for node, parent in enumerate(parents))


@dataclass
class TokenTrees:
    parents: dict[int, list[int]]  # for each sequence, in the order of the step
    rounds: int = 0

    def extended(self, new_parents: Sequence[Sequence[int]]) -> "TokenTrees":
        parents = {}
        for (seq_id, old), new in zip(self.parents.items(), new_parents, strict=True):
            parents[seq_id] = nodes = [*old, *new]
            if len(nodes) > MAX_NODES:
                raise ValueError(
                    f"the tree of sequence {seq_id} has {len(nodes)} nodes, "
                    f"expected at most {MAX_NODES}"
                )
            for node, parent in enumerate(new, len(old)):
                if not -1 <= parent < node:
                    raise ValueError(
                        f"node {node} of sequence {seq_id} has the parent {parent}, "
                        "expected an earlier node or -1"
                    )
        return TokenTrees(parents, self.rounds + 1)

    def branches(self) -> bool:
        return not all(map(is_chain, self.parents.values()))

    def rejected(self, seq_id: int, leaf: int) -> int:
        """How many nodes are off the path to `leaf`."""
        parents = self.parents[seq_id]
        if not -1 <= leaf < len(parents):
            raise ValueError(
                f"the leaf of sequence {seq_id} is {leaf}, "
                f"expected a node from 0 to {len(parents) - 1}, or -1 for none"
            )
        if leaf >= 0 and self.rounds > 1:
            raise ValueError(
                f"the tree of sequence {seq_id} grew in {self.rounds} steps, and TVM's commit "
                "knows only the last. Drop it with leaf -1 and run the accepted tokens as a step"
            )
        count = len(parents)
        while leaf >= 0:
            leaf, count = parents[leaf], count - 1
        return count

    def commit(self, cache: tvm_ffi.Object, leaves: dict[int, int]) -> None:
        """Keeps the path to each leaf, which `rejected` has checked."""
        # TVM moves nodes only if the last sequence that it is given has a real tree. So it gets the
        # step's sequences up to the last one with an accepted branch. The rest only need a pop.
        seq_ids = list(self.parents)
        split = len(seq_ids)
        if self.rounds > 1:
            split = 0
        elif any(leaves[i] >= 0 and not is_chain(self.parents[i]) for i in seq_ids):
            while is_chain(self.parents[seq_ids[split - 1]]):
                split -= 1
        head, tail = seq_ids[:split], seq_ids[split:]
        if head:
            _commit(cache, head, [leaves[seq_id] for seq_id in head])
        if tail:
            _close_without_popping(cache, tail)
        for seq_id in tail:
            builtin("kv_state_popn")(cache, seq_id, self.rejected(seq_id, leaves[seq_id]))


def _commit(cache: tvm_ffi.Object, seq_ids: list[int], leaves: list[int]) -> None:
    commit = builtin("attention_kv_cache_commit_accepted_token_tree_nodes")
    commit(cache, tvm_ffi.Shape(tuple(seq_ids)), tvm_ffi.Shape(tuple(leaves)))


def _close_without_popping(cache: tvm_ffi.Object, seq_ids: list[int]) -> None:
    # A commit pops from the sequences of the latest step, by that step's lengths. TVM notes both
    # before it looks the sequences up, so a step of no tokens that stops at the unknown id -1
    # aims the commit and needs no page.
    batch = tvm_ffi.Shape((*seq_ids, -1))
    with contextlib.suppress(RuntimeError):
        builtin("kv_state_begin_forward")(cache, batch, tvm_ffi.Shape((0,) * len(batch)))
    _commit(cache, seq_ids, [-1] * len(seq_ids))
