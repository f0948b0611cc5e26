"""What shows only when a GPU is full: shared-out work, races, and launches that overlap."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import reference
import ropewalk
from arrays import to_numpy

pytestmark = pytest.mark.cuda
PAGE = 16


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def indptr(counts):
    return ints([0, *np.cumsum(counts).tolist()])


class Paged:
    """Sequences of (rows, keys) on shuffled pages, made on the GPU."""

    def __init__(self, lengths, heads, dim=128):
        torch.manual_seed(0)
        self.lengths = lengths
        self.latent = dim > 256
        counts = [-(-keys // PAGE) for _, keys in lengths]
        page = (PAGE, dim) if self.latent else (2, heads[1], PAGE, dim)
        options = {"dtype": torch.float16, "device": "cuda"}
        self.pages = torch.randn(sum(counts), *page, **options)
        self.q = torch.randn(sum(rows for rows, _ in lengths), heads[0], dim, **options)
        self.q_indptr = indptr([rows for rows, _ in lengths])
        self.page_indptr = indptr(counts)
        self.page_ids = torch.randperm(sum(counts), dtype=torch.int32, device="cuda")
        self.last = ints([(keys - 1) % PAGE + 1 for _, keys in lengths])

    def attend(self, q, q_indptr, *table):
        function = ropewalk.mla_attention if self.latent else ropewalk.paged_attention
        return function(q, q_indptr, self.pages, *table)

    def run(self):
        return self.attend(self.q, self.q_indptr, self.page_indptr, self.page_ids, self.last)

    def rows(self, i):
        return slice(*self.q_indptr[i : i + 2].tolist())

    def ids(self, i):
        return self.page_ids[slice(*self.page_indptr[i : i + 2].tolist())]

    def run_alone(self, i):
        q, ids = self.q[self.rows(i)], self.ids(i)
        return self.attend(q, indptr([len(q)]), indptr([len(ids)]), ids, self.last[i : i + 1])

    def keys_and_values(self, i):
        pages = self.pages[self.ids(i).long()]
        if self.latent:
            k = pages.flatten(0, 1)[:, None]
            k, v = k, k[..., :512]
        else:
            k, v = pages.permute(1, 0, 3, 2, 4).flatten(1, 2)
        return [to_numpy(t[: self.lengths[i][1]].contiguous()) for t in (k, v)]


def uneven(count, most_rows, most_keys):
    rng = np.random.default_rng(count)
    rows = rng.integers(0, most_rows + 1, count)
    return [(int(n), int(n + rng.integers(1, most_keys))) for n in rows]


BATCHES = {
    "decode": ([(1, 4096)] * 16, (64, 8)),
    "group of 7": ([(1, 4001)] * 16, (28, 4)),
    "long among short": ([(1, 513)] * 20 + [(1, 40001), (2, 9000), (1, 17000)] * 2, (8, 2)),
    "many sequences": (uneven(300, 9, 700), (8, 2), 64),
    "mixed": ([*uneven(40, 3, 3000), (700, 2000), (1, 20000), (333, 333)], (8, 2)),
    "prefill in clusters": ([(1100, 1500), (513, 513), (900, 4000)], (32, 8)),
    "wide heads": ([*uneven(20, 4, 9000), (600, 1000)], (4, 2), 256),
    "mla": (uneven(50, 3, 5000), (16, 1), 576),
    "mla in clusters": ([(1, 1000 + 37 * i) for i in range(80)], (128, 1), 576),
    # Alone, each of these sequences has its KV splits spread over the GPU.
    "splits in series": ([(9 + 2 * i, 6144 + 97 * i) for i in range(24)], (32, 8)),
    "short splits": ([(9 + i % 24, 1536 + 61 * i) for i in range(40)], (32, 8)),
    "splits in clusters": ([(64, 6500 + i) for i in range(12)], (32, 8)),
    "splits among short": ([(20, 30000), *[(40, 300)] * 40, (50, 9000), (100, 17000)], (8, 2)),
    "splits both ways": ([(20, 30000), (96, 6500), (1100, 1100), (70, 9000), (300, 300)], (8, 2)),
    "wide splits both ways": ([(20, 60000), (96, 6200), (3000, 3000), (70, 9000)], (8, 2), 256),
    "wide splits": ([(30, 6200 + 300 * i) for i in range(20)], (16, 8), 256),
    "mla splits in series": ([(1, 6200 + 40 * i) for i in range(70)], (128, 1), 576),
    "long mla": ([(1, 30000), *uneven(30, 3, 12000), (2, 9000)], (16, 1), 576),
    "mla splits among short": ([(1, 20000), *[(1, 300)] * 35, (2, 9000)], (128, 1), 576),
}


@pytest.mark.parametrize("name", BATCHES)
def test_every_sequence_is_right_and_has_its_own_bits(name):
    batch = Paged(*BATCHES[name])
    out = batch.run()
    for i, (rows, _) in enumerate(batch.lengths):
        if rows:
            assert torch.equal(out[batch.rows(i)], batch.run_alone(i)), f"sequence {i}"
    for i in (0, len(batch.lengths) // 2, len(batch.lengths) - 1):
        q, got = (to_numpy(t[batch.rows(i)][-3:]) for t in (batch.q, out))
        if len(q):
            expected = reference.attention(q, *batch.keys_and_values(i))
            reference.assert_attention_close(got, expected, "float16")


@pytest.mark.parametrize("name", BATCHES)
def test_thousands_of_calls_give_one_result(name):
    """A tile that is overwritten too early shows in about one call of a hundred."""
    batch = Paged(*BATCHES[name])
    first = batch.run()
    differing = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(200):
        differing += (torch.stack([batch.run() for _ in range(10)]) != first).sum()
    assert differing.item() == 0


def test_threads_on_one_stream_with_calls_of_two_launches():
    """FP8 pages take a leader and a follower, and no other call may come between them."""
    batches = [Paged([(1, 9000), (rows, 600), (1, 300)], (8, 2)) for rows in (10, 15, 300, 500)]
    for batch in batches:
        batch.pages = batch.pages.to(torch.float8_e4m3fn)
    expected = [batch.run() for batch in batches]
    with ThreadPoolExecutor(len(batches)) as pool:
        repeats = pool.map(lambda batch: [batch.run() for _ in range(300)], batches)
        for outputs, wanted in zip(repeats, expected, strict=True):
            assert (torch.stack(outputs) == wanted).all()


@pytest.mark.parametrize(("count", "rows"), [(7, 1), (100, 1), (7, 200)])
@pytest.mark.parametrize("changed", ["last", "page_ids", "page_indptr"])
def test_indices_that_the_previous_kernel_writes(count, rows, changed):
    """Attention starts early and guesses from the indices. Here the guess is always wrong."""
    batch = Paged([(rows, 256)] * count, (8, 2))
    new = getattr(batch, changed)
    old = {"last": new - 5, "page_ids": new.flip(0), "page_indptr": new // 2}[changed]
    expected = batch.run()

    # Our own cache write lets the next kernel start at once, and writes its last token late.
    tokens, width = 1 << 12, 2048
    source = torch.zeros(tokens, 1, width, dtype=torch.int32, device="cuda")
    source[-1, 0, : len(new)] = new
    target = torch.zeros(1, 2, 1, tokens, width, dtype=torch.int32, device="cuda")
    live = target[0, 1, 0, -1, : len(new)]
    setattr(batch, changed, live)
    words = source.view(torch.float32)
    table = (ints([0, 1]), ints([0]), ints([tokens]))
    new_tokens = ints([0, tokens])
    for _ in range(20):
        live.copy_(old)
        torch.cuda._sleep(1_000_000)
        ropewalk.append_paged_kv(words, words, new_tokens, target.view(torch.float32), *table)
        assert torch.equal(batch.run(), expected)
