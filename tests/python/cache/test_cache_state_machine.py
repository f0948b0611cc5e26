"""Random operations on TVM's bare builtins, beside the dense model, in a pool that is often full.

Each episode has its own mix of settings. Invalid operations and real signals are among the moves.
For a long run, set ROPEWALK_TEST_OPERATIONS; `make sanitize` runs 100,000 under ASan.
"""

import collections
import contextlib
import itertools
import os
import random
import signal
from functools import partial

import numpy as np
import pytest

import ropewalk
from arrays import FP8, to_numpy
from cache_model import CheckedCache, builtin, chain, lengths_and_parents, random_tree

CHUNK, BATCH, MOST_SEQUENCES = 24, 4, 7
OUTCOMES = "step fork pop commit window full freed failed interrupted invalid"


def random_settings(rng):
    def maybe(chance, **settings):
        return settings if rng.random() < chance else {}

    s = {
        "prefill_chunk_size": CHUNK,
        "max_batch_size": BATCH,
        "page_size": rng.choice([1, 3, 4, 8]),
    }
    s |= {"max_total_seq_len": rng.choice([24, 64, 128]), "num_layers": rng.randint(1, 3)}
    s |= maybe(0.4, dtype=rng.choice(["float16", "bfloat16"]))
    s |= maybe(0.5 * ("dtype" in s), kv_dtype=FP8)
    s |= maybe(0.15, attn_kind="mla", num_kv_heads=1, head_dim=24, v_head_dim=16)
    plain = "attn_kind" in s or "kv_dtype" in s
    s |= maybe(0.4 * ("attn_kind" not in s), support_sliding_window=True)
    s |= maybe(0.5 * ("support_sliding_window" not in s), free_sliding_pages=True)
    modes = ["none"] if plain else rng.choice([["none"], ["none", "normal"], ["normal", "inline"]])
    s["layers"] = [
        {"rope_mode": rng.choice(modes), "rope_theta": rng.choice([30.0, 1e4])}
        | maybe(0.4, window=rng.randint(1, 14))
        | maybe(0.25, chunk=rng.randint(1, 14))
        | maybe(0.3, num_qo_heads=rng.choice([1, 3]), num_kv_heads=1)
        | maybe(0.3 * ("attn_kind" not in s), head_dim=8, rotary_dim=4)
        | maybe(0.2, soft_cap=1.5, attn_score_scaling_factor=3.0)
        | maybe(0.5 * ("kv_dtype" in s), k_scale=0.25)
        for _ in range(s["num_layers"])
    ]
    return s | maybe(0.3 * ("attn_kind" not in s), sinks=True)


def interrupt_after(seconds, work):
    """Runs `work` until a real signal raises KeyboardInterrupt, and returns that if it came."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        signal.signal(signal.SIGALRM, previous)


class Machine:
    def __init__(self, device, seed, outcomes):
        self.random, self.outcomes, self.new_ids = random.Random(seed), outcomes, itertools.count()
        self.settings = s = random_settings(self.random)
        self.checked = CheckedCache(device, "builtins", seed, **s)
        self.cache, self.sequences, self.page = (
            self.checked.cache,
            self.checked.sequences,
            s["page_size"],
        )
        modes = {layer["rope_mode"] for layer in s["layers"]}
        self.has_windows = "support_sliding_window" in s
        self.has_trees = modes == {"none"} or not ("inline" in modes or self.has_windows)
        self.longest = {}  # how far each sequence, or what it was forked from, has come

    def move(self):
        moves = [self.prefill, self.decode, self.grow_trees, self.commit, self.fork, self.pop]
        moves += [self.add, self.remove, self.window, self.fail, self.interrupt, self.misuse]
        (self.random.choice(moves) if self.idle() else self.add)()
        pages = 0
        for seq_id, sequence in self.sequences.items():
            assert self.cache.length(seq_id) == len(sequence)
            self.longest[seq_id] = max(self.longest.get(seq_id, 0), len(sequence))
            pages += -(-len(sequence) // self.page) + 2 * self.has_windows
        if "free_sliding_pages" not in self.settings:
            assert self.checked.total_pages - self.cache.free_pages <= pages

    def attempt(self, name, *arguments, most_pages=0, into=None):
        """A valid operation must work, unless pages are short or it reaches freed history."""
        free_pages = self.cache.free_pages
        try:
            getattr(self.checked, name)(*arguments)
        except ValueError as error:
            if isinstance(error, ropewalk.CacheFullError):
                assert free_pages < most_pages or "sliding layers" in str(error), error
            else:
                assert (
                    "has freed" in str(error) and 0 < into < self.longest[arguments[0]] - self.page
                )
            assert self.cache.free_pages == free_pages
            self.outcomes["full" if isinstance(error, ropewalk.CacheFullError) else "freed"] += 1
            return False
        self.outcomes[name] += 1
        return True

    def idle(self):
        return [seq_id for seq_id, sequence in self.sequences.items() if not sequence.tree]

    def some(self, ids):
        return self.random.sample(ids, self.random.randint(1, min(BATCH, len(ids))))

    def chunks(self):
        ids = self.some(self.idle())
        return {i: self.random.randint(1, CHUNK // len(ids)) for i in ids}

    def trees(self):
        batch = {}
        for seq_id in self.some(list(self.sequences)):
            size, first = self.random.randint(1, CHUNK // BATCH), len(self.sequences[seq_id].tree)
            branches = self.random.random() < 0.6
            batch[seq_id] = (
                random_tree(self.checked.rng, size, first) if branches else chain(size, first)
            )
        return batch

    def any_batch(self):
        return self.trees() if self.has_trees and self.random.random() < 0.3 else self.chunks()

    def step(self, batch):
        most_pages = sum(length // self.page + 2 for length in lengths_and_parents(batch)[0])
        if not self.attempt("step", batch, most_pages=most_pages) and self.random.random() < 0.6:
            self.attempt("remove", max(self.sequences, key=lambda i: len(self.sequences[i])))

    def prefill(self):
        self.step(self.chunks())

    def decode(self):
        self.step(dict.fromkeys(self.some(self.idle()), 1))

    def grow_trees(self):
        self.step(self.trees() if self.has_trees else self.chunks())

    def commit(self):
        if waiting := [seq_id for seq_id, sequence in self.sequences.items() if sequence.tree]:
            sizes = {i: len(self.sequences[i].tree) for i in self.some(waiting)}
            self.attempt("commit", {i: self.random.randrange(-1, n) for i, n in sizes.items()})

    def add(self):
        if len(self.sequences) < MOST_SEQUENCES:
            self.attempt("add", next(self.new_ids))
        elif not self.idle():
            self.commit()

    def fork(self):
        if len(self.sequences) < MOST_SEQUENCES:
            parent, child = self.random.choice(self.idle()), next(self.new_ids)
            length = len(self.sequences[parent])
            position = self.random.choice([length, self.random.randint(0, length)])
            self.attempt("fork", parent, child, position, into=position)
            self.longest[child] = self.longest[parent]

    def pop(self):
        seq_id = self.random.choice(self.idle())
        length = len(self.sequences[seq_id])
        count = self.random.randint(0, self.random.choice([length, min(length, self.page)]))
        self.attempt("pop", seq_id, count, into=length - count)

    def remove(self):
        if len(self.sequences) > 2:
            self.attempt("remove", self.random.choice(list(self.sequences)))
            self.checked.poison_free_pages()

    def window(self):
        seq_id, size = self.random.choice(self.idle()), self.random.randint(1, 18)
        if self.has_windows and not self.sequences[seq_id].window:
            pages = len(self.sequences[seq_id]) // self.page + 1
            self.attempt("window", seq_id, size, self.random.randrange(size), most_pages=pages)

    def prepare(self, batch):
        """The calls of a whole step: its beginning, and then each layer."""
        lengths, parents = lengths_and_parents(batch)
        drawn, checked = self.checked.draw(sum(lengths)), self.checked
        nodes = parents and [node for tree in parents for node in tree]
        layers = range(self.settings["num_layers"])
        calls = [checked.prepare(layer, *checked.inputs(layer, drawn), 1.0) for layer in layers]
        begin = partial(builtin("begin_forward"), self.cache.raw, list(batch), lengths, nodes)
        return drawn, [begin, *calls]

    def fail(self):
        """A layer raises or is skipped. The engine then ends the step, or just goes on."""
        free_pages, (_, calls) = self.cache.free_pages, self.prepare(self.any_batch())
        done = self.random.randrange(1, len(calls))
        with contextlib.suppress(ropewalk.CacheFullError):
            for call in calls[:done]:
                call()
            if self.random.random() < 0.5:
                with pytest.raises((ValueError, TypeError)):
                    builtin("attention_with_fused_qkv")(self.cache.raw, done - 1, 1.0, None, None)
                if self.random.random() < 0.5:
                    builtin("end_forward")(self.cache.raw)
            else:
                with pytest.raises(ValueError, match=rf"layers \[{done - 1}.*undone"):
                    builtin("end_forward")(self.cache.raw)
            self.outcomes["failed"] += 1
        # Copy-on-write may have taken pages, for the tokens that the sequences had before.
        assert self.cache.free_pages <= free_pages
        self.settle()

    def interrupt(self):
        batch = self.any_batch()
        (drawn, calls), end = self.prepare(batch), builtin("end_forward")
        cleans_up = self.random.random() < 0.5

        def run():
            try:
                for call in calls:
                    call()
                end(self.cache.raw)
            finally:
                if cleans_up:
                    end(self.cache.raw)

        with contextlib.suppress(ValueError):  # the pool is full, or `end` has undone the step
            interrupt_after(self.random.uniform(1e-6, 1e-4), run)
        first = next(iter(batch))
        if "attn_kind" in self.settings:
            whole = self.cache.length(first) > len(self.sequences[first])
        else:  # a full window hides the step from the length
            whole = not np.isnan(to_numpy(calls[-1].keywords["out"]).astype("float32")).any()
        if whole:
            self.checked.extend(batch, drawn)
            for seq_id in batch:
                self.sequences[seq_id].slide()
        self.outcomes["whole" if whole else "interrupted"] += 1
        self.settle()

    def settle(self):
        """Closes a step that was left open, as any operation would."""
        for seq_id, sequence in self.sequences.items():
            assert self.cache.length(seq_id) == len(sequence)
        with pytest.raises(ValueError, match="0 sequences"):
            self.checked.step({})

    def misuse(self):
        checked, known = self.checked, self.random.choice(self.idle())
        length, unknown = len(self.sequences[known]), next(self.new_ids)
        mistakes = [
            lambda: checked.add(known),
            lambda: checked.remove(unknown),
            lambda: checked.fork(unknown, unknown + 1),
            lambda: checked.fork(known, known),
            lambda: checked.fork(known, unknown, length + 1),
            lambda: checked.fork(known, unknown, -2),
            lambda: checked.pop(known, length + 1),
            lambda: checked.pop(known, -1),
            lambda: checked.window(known, 4, 4),
            lambda: checked.step({known: 0}),
            lambda: checked.step({known: CHUNK + 1}),
            lambda: checked.step({known: 1, unknown: 1}),
            lambda: checked.step({known: [300]}),
            lambda: self.cache.step([known, known], [1, 1]).__enter__(),
            lambda: self.cache.step([known], [2], [[-1]]).__enter__(),
            lambda: checked.commit({unknown: 0}),
            lambda: checked.commit({known: 0}),
            lambda: builtin("get_query_positions")(self.cache.raw),
        ]
        for waiting in set(self.sequences) - set(self.idle()):
            mistakes += [
                lambda i=waiting: checked.step({known: 1, i: 1}),
                lambda i=waiting: checked.pop(i, 1),
                lambda i=waiting: checked.fork(i, unknown),
                lambda i=waiting: checked.commit({i: 300}),
                lambda i=waiting: checked.commit({i: 0, unknown: 0}),
            ]
        free_pages = self.cache.free_pages
        with pytest.raises(ValueError, match="KVCache"):
            self.random.choice(mistakes)()
        assert self.cache.free_pages == free_pages
        self.outcomes["invalid"] += 1

    def finish(self):
        for seq_id in self.idle():
            self.attempt("step", {seq_id: 1}, most_pages=2)
            self.checked.remove(seq_id)
        self.checked.check_no_leak()


def test_no_history_corrupts_the_cache(device):
    # Each operation waits for the GPU many times, which is slow when other tests share it.
    operations = int(os.environ.get("ROPEWALK_TEST_OPERATIONS", 3000 if device == "cpu" else 600))
    outcomes = collections.Counter()
    for seed in itertools.count():
        machine = Machine(device, seed, outcomes)
        try:
            for _ in range(100):
                machine.move()
            machine.finish()
        except Exception as error:
            raise AssertionError(f"seed {seed}, with {machine.settings}") from error
        unreached = set(OUTCOMES.split()) - set(outcomes)
        if outcomes.total() >= operations and (not unreached or seed > 30):
            break
    print(outcomes.total(), dict(outcomes))
    assert not unreached


def test_signals_leave_the_handle_usable(device):
    """Each step is whole or undone, even while the traceback keeps the step's objects alive."""
    checked, rng, kept = CheckedCache(device, rope_mode="normal"), random.Random(0), []
    checked.start(0, 5)
    cache, outcomes = checked.cache, collections.Counter()

    def run(calls):
        with cache.step([0], [1]):
            for call in calls:
                call()

    for _ in range(200):
        drawn = checked.draw(1)
        calls = [checked.prepare(layer, *checked.inputs(layer, drawn), 1.0) for layer in range(2)]
        kept.append(interrupt_after(rng.uniform(1e-6, 2e-4), partial(run, calls)))
        outcomes[grew := cache.length(0) - len(checked.sequences[0])] += 1
        if grew:
            checked.extend({0: 1}, drawn)
        checked.step({0: 1})
        checked.pop(0, max(len(checked.sequences[0]) - 40, 0))
    assert any(kept) and outcomes[0] and set(outcomes) <= {0, 1}
