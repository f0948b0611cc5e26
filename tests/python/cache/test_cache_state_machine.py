"""Hypothesis drives KVCache beside the dense model, in a pool so small that it is often full.

For a long run, set ROPEWALK_TEST_OPERATIONS=100000 and give pytest -s.
"""

import collections
import itertools
import os

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import ropewalk
from cache_model import CheckedCache, chain, random_tree

PAGE, CHUNK, BATCH = 4, 24, 4
SIZES = {
    "page_size": PAGE,
    "prefill_chunk_size": CHUNK,
    "max_batch_size": BATCH,
    "max_total_seq_len": 64,
    "num_qo_heads": 2,
    "num_kv_heads": 1,
    "head_dim": 8,
}
LAYERS = {"attn_kind": ["mha_sliding", "mha"], "layer_sliding_window_size": 9}
KINDS = {
    "plain": {"rope_mode": "normal"},
    "windows": {"rope_mode": "normal", "support_sliding_window": True, "max_total_seq_len": 24},
    "layers": {"rope_mode": "normal", "sliding_rope_theta": 30.0, **LAYERS},
    "inline layers": {"rope_mode": "inline", "sliding_rope_theta": 30.0, **LAYERS},
    "mla": {"attn_kind": "mla", "head_dim": 24, "v_head_dim": 16},
}
OPERATIONS = int(os.environ.get("ROPEWALK_TEST_OPERATIONS", "3000"))


class Abandoned(Exception):
    pass


class CacheMachine(RuleBasedStateMachine):
    def __init__(self, device, settings, outcomes):
        super().__init__()
        self.checked = CheckedCache(device, **SIZES | settings)
        self.cache, self.sequences = self.checked.cache, self.checked.sequences
        self.has_windows = "support_sliding_window" in settings
        self.has_trees = settings.get("rope_mode") == "normal" and not self.has_windows
        self.outcomes = outcomes
        self.new_ids = itertools.count()
        self.waiting, self.rounds = [], 0

    @initialize(random=st.randoms(use_true_random=True))
    def begin(self, random):
        # Hypothesis picks the moves. Its own numbers are small and repeat, so reach few states.
        self.random = random
        self.checked.start(next(self.new_ids), random.randint(1, CHUNK))

    def attempt(self, name, *arguments, may_refuse=False, most_pages=0):
        """A valid operation must work, unless the pool is short or it can meet a trap."""
        free_pages = self.cache.free_pages
        try:
            getattr(self.checked, name)(*arguments)
        except ValueError as error:
            is_full = isinstance(error, ropewalk.CacheFullError)
            assert free_pages < most_pages if is_full else may_refuse, error
            assert self.cache.free_pages == free_pages
            self.outcomes["full" if is_full else "refused"] += 1
            return False
        self.outcomes[name] += 1
        return True

    def idle(self):
        return [seq_id for seq_id in self.sequences if seq_id not in self.waiting]

    def any_window(self):
        return any(sequence.window for sequence in self.sequences.values())

    def batch(self):
        return self.random.sample(self.idle(), self.random.randint(1, min(BATCH, len(self.idle()))))

    def attempt_step(self, batch, may_refuse=False):
        lengths = [len(new) if isinstance(new, list) else new for new in batch.values()]
        most_pages = sum(-(-length // PAGE) for length in lengths)
        if self.attempt("step", batch, may_refuse=may_refuse, most_pages=most_pages):
            return True
        if len(self.idle()) > 1 and self.random.random() < 0.7:  # make room, as a server would
            self.attempt("remove", max(self.idle(), key=lambda i: len(self.sequences[i])))
        return False

    @precondition(lambda self: len(self.sequences) < 7)
    @rule()
    def add(self):
        self.attempt("add", next(self.new_ids))

    @precondition(lambda self: self.idle() and not self.waiting)
    @rule()
    def prefill(self):
        ids = self.batch()
        self.attempt_step({i: self.random.randint(1, CHUNK // len(ids)) for i in ids})

    @precondition(lambda self: self.idle() and not self.waiting)
    @rule()
    def decode(self):
        self.attempt_step(dict.fromkeys(self.batch(), 1))

    @precondition(lambda self: self.idle() and len(self.sequences) < 7)
    @rule()
    def fork(self):
        parent = self.random.choice(self.idle())
        position = self.random.choice([None, self.random.randint(0, len(self.sequences[parent]))])
        arguments = parent, next(self.new_ids), position
        self.attempt("fork", *arguments, may_refuse=self.any_window(), most_pages=1)

    @precondition(lambda self: self.idle())
    @rule()
    def pop(self):
        seq_id = self.random.choice(self.idle())
        count = self.random.randint(0, len(self.sequences[seq_id]))
        count = min(count, self.random.choice([PAGE, count]))
        self.attempt("pop", seq_id, count, may_refuse=self.any_window(), most_pages=1)

    @precondition(lambda self: len(self.idle()) > 2)
    @rule()
    def remove(self):
        self.attempt("remove", self.random.choice(self.idle()))
        if not self.waiting:
            self.checked.poison_free_pages()

    @precondition(lambda self: self.has_windows and self.idle())
    @rule()
    def window(self):
        size = self.random.randint(1, 18)
        sinks = self.random.randrange(size)
        self.attempt("window", self.random.choice(self.idle()), size, sinks, may_refuse=True)

    @precondition(lambda self: self.has_trees and self.sequences)
    @rule()
    def grow_trees(self):
        ids, batch = self.waiting or self.batch(), {}
        for seq_id in ids:
            size, first = self.random.randint(1, CHUNK // BATCH), len(self.sequences[seq_id].tree)
            branches = self.random.random() < 0.6
            batch[seq_id] = (
                random_tree(self.checked.rng, size, first) if branches else chain(size, first)
            )
        if self.attempt_step(batch, may_refuse=self.rounds > 0):
            self.waiting, self.rounds = ids, self.rounds + 1

    @precondition(lambda self: self.waiting)
    @rule()
    def commit(self):
        ids = self.random.sample(self.waiting, len(self.waiting))
        leaves = {i: self.random.randrange(-1, len(self.sequences[i].tree)) for i in ids}
        if not self.attempt("commit", leaves, may_refuse=self.rounds > 1):
            self.attempt("commit", dict.fromkeys(ids, -1))
        self.waiting, self.rounds = [], 0

    @precondition(lambda self: self.idle() and not self.waiting)
    @rule()
    def give_up_a_step(self):
        ids = self.batch()
        lengths = [self.random.randint(1, CHUNK // BATCH) for _ in ids]
        parents = None
        if self.has_trees and self.random.random() < 0.5:
            parents = [random_tree(self.checked.rng, length) for length in lengths]
        with (
            pytest.raises((Abandoned, ropewalk.CacheFullError)) as caught,
            self.cache.step(ids, lengths, parents),
        ):
            raise Abandoned
        self.outcomes["abandoned"] += 1
        for seq_id, length in zip(ids, lengths, strict=True):
            sequence = self.sequences[seq_id]
            evicted = sequence.window and len(sequence) + length > sequence.window[0]
            if evicted and caught.type is Abandoned:
                with pytest.raises(ValueError, match="lost tokens"):
                    self.checked.step({seq_id: 1})
                self.checked.remove(seq_id)

    @precondition(lambda self: self.sequences)
    @rule()
    def misuse(self):
        checked, known = self.checked, self.random.choice(list(self.sequences))
        length, unknown = len(self.sequences[known]), next(self.new_ids)
        mistakes = [
            lambda: checked.add(known),
            lambda: checked.add(-1 - known),
            lambda: checked.remove(unknown),
            lambda: checked.fork(unknown, unknown + 1),
            lambda: checked.fork(known, known),
            lambda: checked.fork(known, unknown, length + 1),
            lambda: checked.pop(known, length + 1),
            lambda: checked.pop(known, -1),
            lambda: checked.window(known, 4, 4),
            lambda: checked.step({}),
            lambda: checked.step({known: 0}),
            lambda: checked.step({known: CHUNK + 1}),
            lambda: checked.step({known: 1, unknown: 1}),
            lambda: checked.step({known: [300]}),
            lambda: self.cache.step([known, known], [1, 1]).__enter__(),
            lambda: checked.commit({unknown: 0}),
            lambda: checked.commit(dict.fromkeys(self.waiting, 300)),
        ]
        if self.waiting:
            mistakes += [
                lambda: checked.step({known: 1}),
                lambda: checked.remove(self.waiting[0]),
                lambda: checked.pop(self.waiting[0], 1),
                lambda: checked.fork(self.waiting[0], unknown),
            ]
        free_pages = self.cache.free_pages
        with pytest.raises(ValueError, match="KVCache"):
            self.random.choice(mistakes)()
        assert self.cache.free_pages == free_pages
        self.outcomes["invalid"] += 1

    @invariant()
    def lengths_and_pages_agree(self):
        most_pages = 0
        for seq_id, sequence in self.sequences.items():
            assert self.cache.length(seq_id) == len(sequence)
            most_pages += -(-len(sequence) // PAGE) + (2 if sequence.window else 0)
        assert self.checked.total_pages - self.cache.free_pages <= most_pages

    def teardown(self):
        if self.waiting:
            self.checked.commit(dict.fromkeys(self.waiting, -1))
        for seq_id in list(self.sequences):
            if self.cache.free_pages:
                self.checked.step({seq_id: 1})
            self.checked.remove(seq_id)
        self.checked.check_no_leak()


@pytest.mark.parametrize("kind", KINDS)
def test_no_history_corrupts_the_cache(device, kind):
    outcomes = collections.Counter()
    settings = hypothesis.settings(
        max_examples=10,
        stateful_step_count=min(OPERATIONS // 40, 250),
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],
    )
    for seed in itertools.count():
        factory = hypothesis.seed(seed)(lambda: CacheMachine(device, KINDS[kind], outcomes))
        run_state_machine_as_test(factory, settings=settings)
        reached = all(outcomes[name] for name in ("step", "fork", "pop", "full", "invalid"))
        if outcomes.total() * len(KINDS) >= OPERATIONS and (reached or seed > 20):
            break
    print(kind, outcomes.total(), dict(outcomes))
    assert reached
