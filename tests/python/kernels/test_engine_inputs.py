"""Attention on what engines pass: block tables, freed pages, values for "off", and raw FP8."""

import numpy as np
import pytest
import torch

import ropewalk
from arrays import E5M2, FP8, assert_same_bits, normal, numpy_type, to_float64, to_torch
from attention_batch import Batch, Case, make_sequences
from attention_cases import HALVES, MIXED, MLA


@pytest.mark.parametrize("settings", [{}, {"window": 70, "fp8": True}, MLA], ids=str)
def test_both_page_tables_give_the_same_bits(device, settings):
    case = Case(((20, 6200), (1, 900), (0, 4), (3, 17)), heads=(2, 1), **settings)
    sequences = make_sequences(case)
    listed, blocks = (
        Batch(case.but(block_table=b), device, sequences).run() for b in (False, True)
    )
    for result, expected in zip(blocks, listed, strict=True):
        assert_same_bits(result, expected)


def test_a_decode_step_needs_no_indptr(device):
    batch = Batch(Case(((1, 17), (1, 300), (1, 1)), block_table=True), device)
    table = {name: batch.arguments[name] for name in ("pages", "block_table", "kv_lens")}
    for i, sequence in enumerate(batch.sequences):
        slot = len(sequence.k) - 1
        table["pages"][table["block_table"][i, slot // 16], :, :, slot % 16] = torch.nan
    k, v = (
        to_torch([x[-1] for x in xs], device) for xs in list(zip(*batch.sequences, strict=True))[1:]
    )
    ropewalk.append_paged_kv(k, v, None, **table)
    batch.check(*batch.run(q_indptr=None))


def test_sequences_may_share_a_row_of_the_block_table_and_start_late(device):
    case = Case(((40, 200), (1, 200)), block_table=True)
    first, second = make_sequences(case)
    batch = Batch(case, device, [first, second])
    table = batch.arguments["block_table"][:1].expand(2, -1)
    out, lse = batch.run(block_table=table, kv_starts=to_torch([37, 150], device))
    batch.sequences = [
        sequence._replace(k=first.k[start:], v=first.v[start:])
        for sequence, start in [(first, 37), (second, 150)]
    ]
    batch.check(out, lse)


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("mask", [{"window": 16}, {"chunk": 64}], ids=str)
@pytest.mark.parametrize("blocks", [False, True])
def test_pages_that_no_row_sees_may_be_freed(device, rows, mask, blocks, monkeypatch):
    monkeypatch.setenv("ROPEWALK_CHECK", "1")
    batch = Batch(Case(((rows, 178),), block_table=blocks, **mask), device)
    ids = batch.arguments["block_table"][0] if blocks else batch.arguments["page_indices"]
    first_seen = (178 - rows - 15 if "window" in mask else 128) // 16
    ids[:first_seen] = -1
    batch.check(*batch.run())
    table = {
        n: x for n, x in batch.arguments.items() if n.startswith(("page", "last", "block", "kv"))
    }
    k, v = (to_torch(x[-rows:], device) for x in batch.sequences[0][1:])
    ropewalk.append_paged_kv(k, v, batch.arguments["q_indptr"], **table)
    batch.check(*batch.run())
    ids[first_seen] = -1
    with pytest.raises(ValueError, match=rf"{first_seen}\] is -1, expected a value from 0"):
        batch.run()


@pytest.mark.parametrize("layout", ["ragged", "paged", "mla"])
def test_the_peers_values_for_off(device, layout):
    batch = Batch(Case(MIXED, layout, causal=False), device)
    out, _ = batch.run(soft_cap=0.0, window=-1, window_right=-1, chunk=0)
    assert_same_bits(out, batch.run()[0])


@pytest.mark.parametrize("dim", [512, 576])
def test_values_may_be_the_keys_or_a_copy_of_them(device, dim):
    case = Case(((1, 90), (70, 100)), "ragged", dim=dim, v_dim=512, heads=(2, 1))
    batch = Batch(case, device, [s._replace(v=s.k[..., :512]) for s in make_sequences(case)])
    batch.check(*batch.run())
    batch.check(*batch.run(v=batch.arguments["k"][..., :512]))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("stored", [FP8, E5M2])
@pytest.mark.parametrize("rows", [1, 40])
def test_every_fp8_code_is_read_exactly(device, dtype, stored, rows):
    """One key, whose value holds all codes. Then the same as a key, where one NaN spoils a row."""
    codes = np.arange(256, dtype=np.uint8).view(numpy_type(stored)).reshape(1, 1, 1, 256)
    finite = np.isfinite(codes.astype(np.float32)).ravel()
    q = to_torch(normal(np.random.default_rng(0), (rows, 1, 256), dtype), device)
    table = [to_torch(x, device) for x in ([0, 1], [0], [1])]

    def attend(k, v):
        pages = to_torch(k, device), to_torch(v, device)
        out = ropewalk.paged_attention(q, to_torch([0, rows], device), pages, *table, causal=False)
        return to_float64(out)[:, 0]

    zeros = np.zeros_like(codes)
    out = attend(zeros, codes)
    assert (out[:, finite] == codes.astype(np.float64).ravel()[finite]).all()
    assert not np.isfinite(out[:, ~finite]).any()
    assert np.isnan(out[:, np.isnan(codes.astype(np.float32)).ravel()]).all()
    key = zeros.copy()
    key[..., 77] = codes[..., 255]
    assert np.isnan(attend(key, zeros)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias": np.zeros((44, 76), bool)}, "bias has 76 keys, expected 1 or at least the 77 of"),
        ({"bias": np.zeros((4, 77), bool)}, "bias has 4 rows, expected 1 or at least the 5 of"),
        ({"spans": np.array([[[0, 0]], [[9, 3]]])}, r"spans\[1, 0\] is \(9, 3\)"),
        ({"spans": np.array([[[-1, -1]], [[-1, 3]]])}, r"spans\[1, 0\] is \(-1, 3\)"),
    ],
)
def test_masks_that_do_not_fit_the_lengths(device, changes, message, monkeypatch):
    monkeypatch.setenv("ROPEWALK_CHECK", "1")
    batch = Batch(Case(((1, 9), (5, 77))), device)
    with pytest.raises(ValueError, match=message):
        batch.run(**{name: to_torch(x, device) for name, x in changes.items()})


def test_a_block_table_with_other_strides_is_refused(device):
    batch = Batch(Case(((1, 40), (5, 77)), block_table=True), device)
    with pytest.raises(ValueError, match="block_table has a stride of 2 in dimension 1"):
        batch.run(block_table=batch.arguments["block_table"].T.contiguous().T)


@pytest.mark.parametrize("stored", [FP8, E5M2])
@pytest.mark.parametrize("compiled", [False, True])
def test_scales_of_each_head_undo_those_of_the_append(device, stored, compiled):
    case = Case(((1, 90), (40, 40)), fp8=True, fp8_type=stored, head_scales=True, block_table=True)
    batch = Batch(case, device)
    arguments = batch.arguments
    table = {n: arguments[n] for n in ("pages", "block_table", "kv_lens", "k_scale", "v_scale")}
    _, *stored_rows = map(np.concatenate, zip(*batch.sequences, strict=True))
    k, v = (
        to_torch(x.astype(np.float32) * scale[:, None], device, "float16")
        for x, scale in zip(stored_rows, case.scales, strict=True)
    )
    table["pages"].view(torch.uint8).fill_(0xFF)
    starts = to_torch([0, 90, 130], device)

    def step():
        ropewalk.append_paged_kv(k, v, starts, **table)
        return ropewalk.paged_attention(arguments["q"], arguments["q_indptr"], **table)

    batch.check(torch.compile(step, fullgraph=True, backend="aot_eager")() if compiled else step())


@pytest.mark.parametrize("value", [0, -1, np.nan])
def test_the_cpu_checks_each_scale(value):
    with pytest.raises(ValueError, match=r"v_scales is .* expected a finite number above 0"):
        Batch(Case(((1, 9),), fp8=True), "cpu").run(v_scale=np.float32([1, value]))
