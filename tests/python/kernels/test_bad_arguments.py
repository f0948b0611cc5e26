"""Bad arguments to the direct functions: a clear error, and nothing written."""

import numpy as np
import pytest
import torch

import ropewalk
from arrays import assert_same_bits, to_numpy, to_torch
from sample_calls import CALLS, KEYS, PAGES, TOKENS, function_of, sample_calls

FUSED = "apply_rope_with_cos_sin_cache_inplace-fused"


def assert_refused(name, arguments, error, message):
    call = CALLS[name]
    tensors = {n: x for n, x in arguments.items() if isinstance(x, torch.Tensor)}
    before = {n: to_numpy(x) for n, x in tensors.items()}
    with pytest.raises(error, match=f"^ropewalk.{function_of(name)}: .*{message}"):
        call.run(arguments)
    for argument, tensor in tensors.items():
        assert_same_bits(tensor, before[argument], argument)


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_rank_or_dtype_names_the_argument(device, name):
    call = CALLS[name]
    for argument in call.names("ifV"):
        arguments = call.on(device)
        tensor = arguments[argument]
        higher = arguments | {argument: tensor[None, None, None]}
        assert_refused(name, higher, ValueError, f"{argument} has rank")
        doubles = arguments | {argument: tensor.double()}
        assert_refused(name, doubles, TypeError, f"{argument} has dtype float64")


@pytest.mark.parametrize("name", CALLS)
def test_mismatched_lengths(device, name):
    call = CALLS[name]
    free = {"cos_sin_cache", "page_indices"} | (set() if "pair" in name else {"pages"})
    if "attention" in name and "out" not in call.arguments:
        free.add("q")
    if name == "append_paged_kv-mla":
        free.add("k")
    for argument in set(call.names("ifV")) - free:
        arguments = call.on(device)
        arguments[argument] = arguments[argument][:-1]
        assert_refused(
            name, arguments, ValueError, f"(has shape.*{argument}|{argument} has (shape|size))"
        )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("apply_rope_inplace", {"rotary_dim": 31}, "rotary_dim is 31, expected an even"),
        ("apply_rope_inplace", {"rotary_dim": 0}, "rotary_dim is 0, expected an even"),
        ("apply_rope_pos_ids", {"rotary_dim": 66}, "rotary_dim is 66, expected at most .* 64"),
        ("apply_rope_inplace", {"rope_scale": 0.0}, "rope_scale is 0, expected"),
        ("apply_rope_inplace", {"rope_theta": -1.0}, "rope_theta is -1, expected"),
        ("apply_rope_inplace", {"rope_theta": np.nan}, "rope_theta is nan, expected"),
        ("rotary_embedding", {"cos_sin_cache": np.zeros((100, 31), "f")}, "width .* of 31"),
        ("rotary_embedding", {"cos_sin_cache": np.zeros((100, 66), "f")}, "width .* of 66"),
        ("rotary_embedding", {"head_size": 48}, "has shape .* head_size = 48"),
        (FUSED, {"k_scale": 0.5}, "k_scale is 0.5 .* not float8_e4m3fn"),
        (FUSED, {"cache_loc": None}, "cache_loc is None"),
        ("append_paged_kv-pair", {"v_scale": 0.0}, "v_scale is 0"),
        ("ragged_attention-out", {"window": 0}, "window is 0, expected at least 1"),
        ("ragged_attention-out", {"soft_cap": -1.0}, "soft_cap is -1"),
        ("ragged_attention-out", {"soft_cap": 1e-60}, "soft_cap is 1e-60"),
        ("ragged_attention-out", {"window": -2}, "window is -2, expected at least 1"),
        ("ragged_attention-out", {"window_right": 3}, "window_right is 3 and causal is set"),
        ("dense_attention-out", {"window_right": -2}, "window_right is -2, expected at least 0"),
        ("dense_attention-out", {"window_right": None}, "spans is given and causal is not"),
        ("dense_attention-out", {"chunk": -1}, "chunk is -1"),
        (
            "dense_attention-lengths",
            {"sinks": np.zeros(3, "f")},
            "sinks has 3 heads, expected the 4",
        ),
        ("dense_attention-lengths", {"bias": np.zeros((20, 71), "f")}, "bias has size 71 .* keys"),
        ("ragged_attention", {"bias": np.zeros((2, 44, 570), "f")}, "bias has size 2 .* heads"),
        ("paged_attention", {"kv_lens": np.zeros(3, "i")}, "kv_lens is given, expected either"),
        ("paged_attention", {"kv_starts": np.zeros(3, "i")}, "kv_starts is given, expected"),
        ("paged_attention", {"last_page_len": None}, "last_page_len is None, expected either"),
        ("paged_attention-blocks", {"kv_lens": None}, "kv_lens is None, expected either"),
        ("paged_attention-blocks", {"page_indices": np.zeros(3, "i")}, "page_indices is given"),
        ("paged_attention-blocks", {"q_indptr": None}, "q_indptr is None and there are 48"),
        ("append_paged_kv-blocks", {"append_indptr": None}, "append_indptr is None and there"),
        ("ragged_attention", dict.fromkeys("qkv", np.zeros((48, 4, 520), "f2")), "Dv is 520"),
        ("ragged_attention-out", {"sm_scale": np.inf}, "sm_scale is inf"),
        ("paged_attention-pair", {"k_scale": np.nan}, "k_scale is nan"),
        ("paged_attention", {"q": np.zeros((TOKENS, 3, 64), "f2")}, "q has 3 heads, expected a"),
        ("paged_attention", {"pages": (None,) * 3}, "pages has 3 items"),
        ("mla_attention", {"v_head_dim": 72}, "Dv of 72, expected at most D = 64"),
        ("mla_attention", {"v_head_dim": -8}, "v_head_dim is -8, expected 8 to 512"),
        ("mla_attention", {"v_head_dim": 12}, "is 12, expected a multiple of 8"),
        ("mla_attention-out", {"v_head_dim": 32}, "out is 48 wide, expected v_head_dim, 32"),
    ],
)
def test_bad_values(device, name, changes, message):
    call = CALLS[name]
    arguments = call._replace(arguments=call.arguments | changes).on(device)
    assert_refused(name, arguments, ValueError, message)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((7, 4), ValueError, "rotary_dim is 7, expected an even"),
        ((2048, 4), ValueError, "rotary_dim is 2048"),
        ((8, -1), ValueError, "max_position is -1"),
        ((8.0, 4), TypeError, "rotary_dim is 8.0, expected an int"),
        ((8, 4, "1e4"), TypeError, "rope_theta is a str"),
    ],
)
def test_bad_tables(arguments, error, message):
    with pytest.raises(error, match=f"ropewalk.cos_sin_cache: {message}"):
        ropewalk.cos_sin_cache(*arguments)


def test_a_table_left_on_the_meta_device():
    call = CALLS["rotary_embedding"]
    with pytest.raises(ValueError, match="rotary_embedding: cos_sin_cache is on device meta"):
        call.run(call.on("cpu") | {"cos_sin_cache": torch.empty(100, 32, device="meta")})


def test_a_fused_write_of_the_wrong_type():
    name = "apply_rope_with_cos_sin_cache_inplace"
    arguments = CALLS[name].on("cpu") | {"fused_set_kv_buffer_arg": ()}
    assert_refused(name, arguments, TypeError, "fused_set_kv_buffer_arg is a tuple")


@pytest.mark.parametrize(("name", "output"), [(n, w) for n in CALLS for w in CALLS[n].written])
def test_an_output_may_not_overlap(device, name, output):
    call = CALLS[name]
    written = call.arguments[output]
    for other in set(call.names("fV")) - {output}:
        arguments = call.on(device)
        source = call.arguments[other]
        memory = torch.zeros(written.nbytes + source.nbytes, dtype=torch.uint8, device=device)
        # The two share 16 bytes.
        for argument, start in [(output, 0), (other, written.nbytes - 16)]:
            like = arguments[argument]
            arguments[argument] = (
                memory[start : start + like.nbytes].view(like.dtype).view(like.shape)
            )
        assert_refused(name, arguments, ValueError, "overlaps")
    arguments = call.on(device)
    arguments[output] = arguments[output][:1].expand(written.shape)
    assert_refused(name, arguments, ValueError, f"{output} has shape .* and strides")


def test_q_and_k_may_not_be_one_tensor_in_place(device):
    arguments = CALLS["apply_rope_inplace"].on(device)
    assert_refused("apply_rope_inplace", arguments | {"k": arguments["q"]}, ValueError, "overlaps")


# For each index array: (element, bad value). The sample calls have 3 sequences and pages of 16.
BAD_CONTENTS = {
    "q_indptr": [(0, -1), (2, 0), (3, TOKENS + 1), (1, 2**31 - 1)],
    "kv_indptr": [(0, -9), (2, 5), (3, KEYS + 1), (3, 2**40)],
    "kv_lens": [(0, -1), (1, 577), (2, 2**32 + 50)],
    "kv_starts": [(0, -1), (1, 71), (2, 2**32)],
    "block_table": [((0, 35), -1), ((1, 1), PAGES), ((2, 6), 2**32)],
    "page_indptr": [(0, -1), (2, 1), (3, 1000), (1, -(2**63))],
    "page_indices": [(35, -1), (37, PAGES), (44, 2**31 - 1), (44, 2**32)],
    "last_page_len": [(0, 17), (1, -1), (2, 0), (2, 2**63 - 1)],
    "positions": [(0, -1), (47, 100), (5, 2**32)],
    "cache_loc": [(0, -2), (47, 60), (5, 2**32)],
}
BAD_CONTENTS["indptr"] = BAD_CONTENTS["append_indptr"] = BAD_CONTENTS["q_indptr"]
INDEXED = [name for name, call in CALLS.items() if set(call.names("i")) & set(BAD_CONTENTS)]


def corruptions(call):
    for argument in sorted(set(call.names("i")) & set(BAD_CONTENTS)):
        for element, value in BAD_CONTENTS[argument]:
            array = call.arguments[argument].astype(np.int32 if abs(value) < 2**31 else np.int64)
            (array if isinstance(element, tuple) else array.flat)[element] = value
            yield argument, call._replace(arguments=call.arguments | {argument: array})


@pytest.mark.parametrize("name", INDEXED)
def test_bad_index_contents_raise(device, name, monkeypatch):
    monkeypatch.setenv("ROPEWALK_CHECK", "1" if device == "cuda" else "0")
    CALLS[name].results(device)
    for argument, call in corruptions(CALLS[name]):
        array = argument.removeprefix("append_")
        assert_refused(name, call.on(device), ValueError, rf"{array}\[[\d, ]+\] is -?\d+, expected")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.sanitize] * (name.endswith(("-fused", "-pair"))))
        for name in INDEXED
    ],
)
def test_unchecked_bad_indices_stay_inside_the_tensors(name, dtype, monkeypatch):
    """Each tensor lies between NaNs: a stray read brings one in, and a stray write removes one."""
    monkeypatch.delenv("ROPEWALK_CHECK", raising=False)
    margin, nan_byte = 1 << 16, 0xFF
    for argument, call in corruptions(sample_calls(dtype)[name]):
        arguments, frames = call.on("cuda"), []
        for n in call.names("fV"):
            like = arguments[n]
            frame = to_torch(np.full(like.nbytes + 2 * margin, nan_byte, np.uint8), "cuda")
            arguments[n] = frame[margin:-margin].view(like.dtype).view(like.shape).copy_(like)
            frames.append(frame)
        if "attention" in name:  # rows that drop out of every sequence are left as they were
            width = call.arguments.get("v_head_dim", 64)
            arguments.setdefault("out", arguments["q"].new_zeros(*arguments["q"].shape[:-1], width))
            arguments["return_lse"] = False
        for result in call.run(arguments):
            assert not result.float().isnan().any(), f"read outside with a bad {argument}"
        for frame in frames:
            outside = torch.cat([frame[:margin], frame[-margin:]])
            assert (outside == nan_byte).all(), f"wrote outside with a bad {argument}"
