"""Lays seeded sequences out as the arguments of an attention call, with NaN all around them."""

import dataclasses
from typing import NamedTuple

import numpy as np

import reference
import ropewalk
from arrays import FP8, indptr, normal, rounded, to_numpy, to_torch

# How keys reach the kernel. "pair" is a (k, v) pair of views of [slots, Hkv, D] buffers.
LAYOUTS = ("ragged", "paged", "pair", "mla")
FP8_SCALES = {"k_scale": 0.03, "v_scale": 0.02}
MARKER = 7.0


@dataclasses.dataclass(frozen=True)
class Case:
    lengths: tuple  # (query rows, keys) of each sequence
    layout: str = "paged"
    dtype: str = "float16"
    heads: tuple = (4, 2)
    dim: int = 64
    v_dim: int | None = None
    page_size: int = 16
    fp8: bool = False
    fp8_type: str = FP8
    head_scales: bool = False  # tensors with a scale for each KV head
    block_table: bool = False
    causal: bool = True
    sm_scale: float | None = None
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    window_right: int | None = None
    chunk: int | None = None
    spans: tuple = ()  # (begin, end) in sequence 0; sequence i has them i keys later
    alibi: int = 0  # the rank of the slopes
    bias: str | None = None  # its dtype, or "q" for that of q
    bias_shape: str = "BHRK"  # a 1 in place of a letter broadcasts
    scores: str = "random"  # or "flat", "rising", "falling" along the keys
    strided: bool = False  # gaps between the heads and the tokens of q and out
    index: str = "int32"

    def __post_init__(self):
        if self.layout == "mla":
            object.__setattr__(self, "heads", (self.heads[0], 1))

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def value_dim(self):
        return self.v_dim or self.dim

    @property
    def kv_dtype(self):
        return self.fp8_type if self.fp8 else self.dtype

    @property
    def sink_logits(self):
        return np.linspace(-2, 6, self.heads[0], dtype=np.float32) if self.sinks else None

    @property
    def scales(self):
        """[2, Hkv]: of the keys and of the values."""
        scales = np.array([[x] for x in FP8_SCALES.values()]) if self.fp8 else np.ones((2, 1))
        if self.head_scales:
            steps = np.arange(self.heads[1])
            scales = (scales * [1.1 + 0.7 * steps, 3.3 / (1 + steps)]).astype(np.float32)
        return scales[[0, 0]] if self.layout == "mla" else scales

    def spans_of(self, sequence):
        return np.array(self.spans, np.int64).reshape(-1, 2) + sequence

    def slopes_of(self, sequence):
        slopes = np.geomspace(0.5, 0.002, self.heads[0], dtype=np.float32)
        return slopes / np.float32(1 + sequence if self.alibi == 2 else 1)

    def make_bias(self):
        sizes = [len(self.lengths), self.heads[0], *np.max(self.lengths, 0)]
        shape = [
            1 if x == "1" else n for x, n in zip(self.bias_shape[::-1], sizes[::-1], strict=False)
        ]
        values = normal(np.random.default_rng(1), shape[::-1], "float32")
        if self.bias == "bool":
            return values > -0.5
        return rounded(
            np.where(values < -1.5, -np.inf, 2 * values), self.bias.replace("q", self.dtype)
        )


class Sequence(NamedTuple):
    q: np.ndarray
    k: np.ndarray  # as stored: FP8 keys and values are divided by FP8_SCALES
    v: np.ndarray


def make_sequence(case, rng, rows, keys):
    q_heads, kv_heads = case.heads
    q = 1.5 * normal(rng, (rows, q_heads, case.dim), "float32")
    k = normal(rng, (keys, kv_heads, case.dim), "float32")
    v = normal(rng, (keys, kv_heads, case.value_dim), "float32")
    if case.scores == "flat":
        q[:] = 0
    elif case.scores != "random":
        # Adds a slope of 30 to the scores, so that the running maximum keeps moving, or never does.
        q[..., -1] = 3 * case.dim**0.5
        k[..., -1] = np.linspace(-5, 5, keys)[:, None] * (1 if case.scores == "rising" else -1)
    if case.fp8:
        k, v = k / FP8_SCALES["k_scale"], v / FP8_SCALES["v_scale"]
    return sequence_of(case, q, k, v)


def sequence_of(case, q, k, v):
    k, v = rounded(k, case.kv_dtype), rounded(v, case.kv_dtype)
    return Sequence(rounded(q, case.dtype), k, k[..., : case.v_dim] if case.layout == "mla" else v)


def make_sequences(case, seed=0):
    rng = np.random.default_rng(seed)
    return [make_sequence(case, rng, rows, keys) for rows, keys in case.lengths]


def expected_for(case, sequences):
    k_scale, v_scale = case.scales[..., None]
    if case.bias:
        shape = len(case.lengths), case.heads[0], *np.max(case.lengths, 0)
        biases = np.broadcast_to(reference.additive(case.make_bias()), shape)

    def attend(index, q, k, v):
        sizes = len(q), len(k)
        masks = case.causal, case.window, case.window_right, case.chunk, case.spans_of(index)
        bias = biases[index, :, : len(q), : len(k)] if case.bias else None
        if case.alibi:
            bias = reference.alibi(case.slopes_of(index), *sizes) + (bias if case.bias else 0)
        return reference.attention(
            q,
            k.astype(np.float64) * k_scale,
            v.astype(np.float64) * v_scale,
            sm_scale=case.sm_scale,
            soft_cap=case.soft_cap,
            sinks=case.sink_logits,
            mask=reference.visible_keys(*sizes, *masks),
            bias=bias,
        )

    return reference.concatenate(attend(i, *sequence) for i, sequence in enumerate(sequences))


def page_table(lengths, page_size, seed):
    """(page_indptr, page_indices, last_page_len, pages in the pool), with the end pages unused."""
    lengths = np.asarray(lengths, np.int64)
    counts = -(-lengths // page_size)
    page_indices = 1 + np.random.default_rng(seed).permutation(counts.sum() + 1)[:-1]
    last_page_len = np.where(counts > 0, lengths - (counts - 1) * page_size, 0)
    return indptr(counts), page_indices, last_page_len, counts.sum() + 3


def block_table(page_indptr, page_indices):
    """With a column to cut off in front, and padded with ids that no pool has."""
    counts = np.diff(page_indptr)
    table = np.resize([-1, 2**31 - 1, -(2**31)], (len(counts), counts.max(initial=0) + 1))
    table[:, 1:][np.arange(table.shape[1] - 1) < counts[:, None]] = page_indices
    return table


def slots_of(lengths, page_size, page_indptr, page_indices):
    """page * page_size + index for every key, sequence after sequence."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    keys = np.arange(len(owners)) - indptr(lengths)[owners]
    return page_indices[page_indptr[owners] + keys // page_size] * page_size + keys % page_size


def nan_like(shape, array):
    return np.full(shape, np.nan, np.float32).astype(array.dtype)


class Batch:
    """PyTorch tensors for `sequences` on `device`. `placement` seeds the choice of pages."""

    def __init__(self, case, device, sequences=None, placement=0):
        self.case, self.device = case, device
        self.sequences = make_sequences(case) if sequences is None else sequences
        q, k, v = (np.concatenate(parts) for parts in zip(*self.sequences, strict=True))
        lengths = [len(sequence.k) for sequence in self.sequences]
        self.row_starts = indptr([len(sequence.q) for sequence in self.sequences])
        self.arguments = {"q": self._among_nan(q), "q_indptr": self._indices(self.row_starts)}
        if case.layout == "ragged":
            self.arguments["kv_indptr"] = self._indices(indptr(lengths))
            self.arguments |= {"k": self._among_nan(k), "v": self._among_nan(v)}
        else:
            self.arguments |= self._paged(k, v, lengths, placement)
        self.arguments |= self._options()

    def run(self, **changes):
        name = {"ragged": "ragged_attention", "mla": "mla_attention"}.get(self.case.layout)
        function = getattr(ropewalk, name or "paged_attention")
        return function(**{"return_lse": True, **self.arguments, **changes})

    def run_guarded(self, **changes):
        """Runs into the middle of a marked buffer and checks that the marks around it stay."""
        shape = (self.row_starts[-1], self.case.heads[0], self.case.value_dim)
        outer, inner = self._frame(shape)
        buffer = to_torch(np.full(outer, MARKER), self.device, self.case.dtype)
        out, lse = self.run(out=buffer[inner], **changes)
        after = to_numpy(buffer).astype(np.float32)
        after[inner] = MARKER
        stray = np.argwhere(after != MARKER)
        assert not len(stray), f"wrote outside out, at {stray[:4].tolist()} of a buffer {outer}"
        return out, lse

    def check(self, out, lse=None):
        expected = expected_for(self.case, self.sequences)
        try:
            reference.assert_attention_close(
                out, expected, self.case.dtype, lse=lse, q_indptr=self.row_starts
            )
        except AssertionError as error:
            sizes = [(len(sequence.q), len(sequence.k)) for sequence in self.sequences]
            raise AssertionError(f"{error}\n  (rows, keys): {sizes[:24]}") from None

    def rows(self, index):
        return slice(*self.row_starts[index : index + 2].tolist())

    def _frame(self, shape):
        """The shape of a buffer around a tensor, and the tensor's place in it."""
        tokens, heads, dim = shape
        if not self.case.strided:
            return (tokens + 4, heads, dim), np.s_[2 : 2 + tokens]
        return (tokens + 4, heads + 1, dim + 16), np.s_[2 : 2 + tokens, 1:, 8 : 8 + dim]

    def _among_nan(self, array):
        outer, inner = self._frame(array.shape)
        buffer = nan_like(outer, array)
        buffer[inner] = array
        return to_torch(buffer, self.device)[inner]

    def _indices(self, values):
        return to_torch(values, self.device, self.case.index)

    def _paged(self, k, v, lengths, placement):
        size = self.case.page_size
        page_indptr, page_indices, last_page_len, num_pages = page_table(lengths, size, placement)
        slots = slots_of(lengths, size, page_indptr, page_indices)

        def pool(tokens):
            buffer = nan_like((num_pages * size, *tokens.shape[1:]), tokens)
            buffer[slots] = tokens
            return buffer.reshape(num_pages, size, *tokens.shape[1:])

        if self.case.layout == "mla":
            pages = to_torch(pool(k)[:, :, 0], self.device)
        elif self.case.layout == "pair":
            pages = tuple(to_torch(pool(x), self.device).transpose(1, 2) for x in (k, v))
        else:
            pages = to_torch(np.stack([pool(k), pool(v)], 1).swapaxes(2, 3), self.device)
        if self.case.block_table:
            table = block_table(page_indptr, page_indices)
            return {
                "pages": pages,
                "block_table": self._indices(table)[:, 1:],
                "kv_lens": self._indices(lengths),
            }
        return {
            "pages": pages,
            "page_indptr": self._indices(page_indptr),
            "page_indices": self._indices(page_indices),
            "last_page_len": self._indices(last_page_len),
        }

    def _options(self):
        case = self.case
        options = {"causal": case.causal, "sm_scale": case.sm_scale}
        options |= {"window": case.window, "soft_cap": case.soft_cap}
        if case.sinks:
            options["sinks"] = to_torch(case.sink_logits, self.device)
        if case.window_right is not None or case.chunk:
            options |= {"window_right": case.window_right, "chunk": case.chunk}
        batch = range(len(self.sequences))
        if case.spans:
            options["spans"] = self._indices([case.spans_of(i) for i in batch])
        if case.alibi:
            slopes = to_torch([case.slopes_of(i) for i in batch], self.device)
            options["alibi_slopes"] = slopes if case.alibi == 2 else slopes[0]
        if case.bias:
            options["bias"] = to_torch(case.make_bias(), self.device)
        scales = FP8_SCALES if case.fp8 else {}
        if case.head_scales:
            scales = dict(zip(FP8_SCALES, to_torch(case.scales, self.device), strict=True))
        if case.layout == "mla":
            return options | {"v_head_dim": case.value_dim, "kv_scale": scales.get("k_scale")}
        return options | scales
