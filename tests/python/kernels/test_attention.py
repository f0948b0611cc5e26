"""Every attention case against float64, with NaN around the inputs and marks around the output."""

import numpy as np
import pytest

import ropewalk
from arrays import FLOAT_TYPES, assert_same_bits, to_float64, to_torch
from attention_batch import LAYOUTS, MARKER, Batch, Case, make_sequences, sequence_of
from attention_cases import CASES, MIXED, TINY_CASES


@pytest.mark.parametrize(
    "name", [*CASES, *(pytest.param(name, marks=pytest.mark.sanitize) for name in TINY_CASES)]
)
def test_matches_float64(device, name):
    batch = Batch((CASES | TINY_CASES)[name], device)
    batch.check(*batch.run_guarded())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_result_is_the_same_without_lse_or_out(device, layout):
    batch = Batch(Case(MIXED, layout), device)
    out, lse = batch.run_guarded()
    assert_same_bits(batch.run(return_lse=False), out)
    fresh_out, fresh_lse = batch.run()
    assert_same_bits(fresh_out, out)
    assert_same_bits(fresh_lse, lse)
    target = fresh_out.zero_()
    assert batch.run(out=target, return_lse=False) is target
    assert_same_bits(target, out)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_stays_in_its_own_sequence(device, layout, dtype):
    case = Case(((1, 21), (1, 9), (3, 70), (50, 50), (45, 131), (70, 75), (1, 3)), layout, dtype)
    sequences = make_sequences(case)
    clean = Batch(case, device, sequences)
    clean_out, _ = clean.run()
    for parity in (0, 1):
        poisoned = [
            sequence if i % 2 == parity else sequence_of(case, *(x * np.nan for x in sequence))
            for i, sequence in enumerate(sequences)
        ]
        out, _ = Batch(case, device, poisoned).run()
        for i in range(parity, len(sequences), 2):
            rows = clean.rows(i)
            assert_same_bits(out[rows], clean_out[rows], f"sequence {i}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_outside_every_sequence_are_left_alone(device, layout):
    batch = Batch(Case(((3, 9), (1, 40), (50, 60), (70, 70)), layout), device)
    whole, _ = batch.run()
    inner = {
        name: batch.arguments[name][1:-1]
        for name in ("q_indptr", "kv_indptr", "page_indptr", "last_page_len")
        if name in batch.arguments
    }
    out = to_float64(batch.run_guarded(**inner)[0])
    assert (out[:3] == MARKER).all() and (out[54:] == MARKER).all()
    np.testing.assert_array_equal(out[3:54], to_float64(whole)[3:54])


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_the_global_function_writes_a_strided_lse_and_nothing_around_it(device, dtype):
    batch = Batch(Case(MIXED, "ragged", dtype), device)
    out, lse = batch.run()
    expected = to_torch(np.full((len(lse) + 4, 9), MARKER), device, "float32")
    buffer = expected.clone()
    expected[2:-2, 1::2] = lse
    inputs = [batch.arguments[name] for name in ("q", "k", "v", "q_indptr", "kv_indptr")]
    function = ropewalk._library.function("ragged_attention")
    function(*inputs, True, None, None, None, None, out, buffer[2:-2, 1::2])
    assert_same_bits(buffer, expected)


@pytest.mark.parametrize("rows", [1, 40])
def test_sequences_may_share_pages(device, rows):
    case = Case(((rows, 100),))
    alone = Batch(case, device)
    q, page_indices = alone.arguments["q"], alone.arguments["page_indices"]
    out, _ = alone.run(
        q=q.repeat(50, 1, 1),
        q_indptr=to_torch(np.arange(51) * rows, device),
        page_indptr=to_torch(np.arange(51) * len(page_indices), device),
        page_indices=page_indices.repeat(50),
        last_page_len=alone.arguments["last_page_len"].expand(50),
    )
    alone.check(out[:rows])
    assert_same_bits(out, out[:rows].repeat(50, 1, 1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_empty_batch_gives_empty_results(device, layout):
    batch = Batch(Case(((0, 0),), layout), device)
    indices = {n: x[:-1] for n, x in batch.arguments.items() if n.endswith(("indptr", "_len"))}
    out, lse = batch.run(**indices)
    assert (out.shape, lse.shape) == ((0, 4, 64), (0, 4))
