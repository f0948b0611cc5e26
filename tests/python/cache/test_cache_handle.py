"""create_paged_kv_cache and KVCache: their arguments, the caller's tensors, and their errors."""

import contextlib
import gc
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tvm_ffi

import reference
import ropewalk
from arrays import assert_same_bits, normal, to_numpy, to_torch, to_tvm
from cache_model import SMALL, CheckedCache, builtin

MLA = {"attn_kind": "mla", "num_kv_heads": 1, "head_dim": 576, "v_head_dim": 512}


def create(device="cpu", **changes):
    cache = ropewalk.KVCache.create(device=device, **SMALL | {"num_layers": 1} | changes)
    cache.add(0)
    return cache


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 0}, "num_layers is 0"),
        ({"num_layers": 1.5}, "num_layers is 1.5"),
        ({"num_qo_heads": 5}, "num_qo_heads is 5, expected a multiple of num_kv_heads"),
        ({"num_kv_heads": None}, "num_kv_heads is null"),
        ({"head_dim": 20}, "head_dim is 20, expected a multiple of 8"),
        ({"head_dim": 520}, "head_dim is 520.*512"),
        ({"dtype": "float64"}, "dtype is 'float64'"),
        ({"device": "metal"}, "device is 'metal'"),
        ({"device": "cuda:99"}, "device is 'cuda:99', which is unavailable"),
        ({"max_batch_size": 0}, "max_batch_size is 0"),
        ({"max_total_seq_len": 2**40}, "max_total_seq_len is 1099511627776"),
        ({"prefill_chunk_size": "8"}, "prefill_chunk_size is '8'"),
        ({"page_size": -16}, "page_size is -16"),
        ({"rope_mode": "yes"}, 'rope_mode is "yes"'),
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
        ({"rope_scale": 0}, "rope_scale is 0"),
        ({"rope_mode": "normal", "rotary_dim": 7}, "rotary_dim is 7"),
        ({"rope_mode": "inline", "rotary_dim": 32}, "rotary_dim is 32"),
        ({"rope_mode": "normal", "rope_scaling": {"type": "magic"}}, "magic"),
        ({"rope_mode": "normal", "rope_scaling": {"type": "yarn"}}, "factor"),
        ({"rope_scaling": {"factor": object()}}, "rope_scaling is"),
        ({"attn_kind": "linear"}, 'attn_kind is "linear"'),
        ({"attn_kind": ["mha", "mla"]}, "every layer or for none"),
        ({"layer_sliding_window_size": 0}, "layer_sliding_window_size is 0"),
        ({"soft_cap": -1}, "soft_cap is -1"),
        ({"layers": [{}]}, "one for each of the 2 layers"),
        ({"layers": {"window": 4}}, "a list with a dict for each layer"),
        ({"layers": [{}, 4]}, r"layers\[1\] is 4, expected a dict"),
        ({"layers": [{}, {"head_dim": 20}]}, r"in layers\[1\], head_dim is 20"),
        ({"layers": [{"page_size": 4}, {}]}, "page_size, expected one that a layer can set"),
        ({"layers": [{"rope_scale": 2}, {}]}, "rope_scale, expected one that a layer can set"),
        ({"window": 0}, "window is 0"),
        ({"window": 4, "attn_kind": "mha_sliding"}, "take layer_sliding_window_size"),
        ({"chunk": 2.5}, "chunk is 2.5"),
        ({"k_scale": 0.5}, "k_scale is 0.5, expected 1 without kv_dtype"),
        ({"kv_dtype": "int8"}, 'kv_dtype is "int8"'),
        ({"kv_dtype": "float16"}, "kv_dtype is float16 and dtype float32"),
        ({"kv_dtype": "float8_e4m3fn"}, "kv_dtype is float8_e4m3fn and dtype float32"),
        ({"kv_dtype": "float8_e4m3fn", "rope_mode": "inline"}, "without inline RoPE"),
        ({"free_sliding_pages": "yes"}, 'free_sliding_pages is "yes"'),
        ({"manager": "vllm"}, 'manager is "vllm"'),
        ({"v_head_dim": 8}, "v_head_dim is 8"),
        (MLA | {"v_head_dim": None}, "v_head_dim is null"),
        (MLA | {"num_kv_heads": 2}, "num_kv_heads is 2"),
        (MLA | {"rope_mode": "normal"}, 'rope_mode is "normal"'),
        (MLA | {"support_sliding_window": True}, "support_sliding_window is true"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=f"create_paged_kv_cache: .*{message}"):
        ropewalk.create_paged_kv_cache(**SMALL | {"device": "cpu"} | changes)


def test_the_factory_refuses_what_it_cannot_read():
    settings = {"version": 1, "num_layers": 1, "num_qo_heads": 1, "num_kv_heads": 1, "head_dim": 8}
    example = to_tvm(np.zeros(1), "cpu", "float16")
    sizes, stages = tvm_ffi.Shape([1, 16, 16, 16, 0]), tvm_ffi.Shape([0, 1])
    good = [sizes, stages, json.dumps(settings), example, None]
    factory = tvm_ffi.get_global_func("ropewalk.create_paged_kv_cache")
    assert ropewalk.KVCache(factory(*good)).free_pages == 2
    for index, value, message in [
        (0, None, "sizes is a None"),
        (0, stages, "length of sizes is 2"),
        (1, tvm_ffi.Shape([0, 2]), "layer_partition"),
        (2, "null", "a JSON object"),
        (2, "{", "a JSON object"),
        (2, json.dumps(settings | {"version": 2}), "a newer ropewalk"),
        (2, json.dumps(settings | {"alibi": True}), "alibi"),
        (3, None, "example is a None"),
        (4, example, "rope_ext_factors"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            factory(*good[:index], value, *good[index + 1 :])
    with pytest.raises(TypeError, match="4 arguments, expected 5"):
        factory(*good[:4])


def test_numpy_numbers_and_tvm_devices_serve_as_settings():
    import tvm

    numbers = {name: np.int64(value) for name, value in SMALL.items() if name != "dtype"}
    raw = ropewalk.create_paged_kv_cache(**numbers, dtype=np.float32, device=tvm.cpu())
    CheckedCache("cpu", raw=raw).start(0, 5)


def test_it_needs_no_compiler():
    script = f"""
import sys, numpy, ropewalk
cache = ropewalk.KVCache.create(device="cpu", **{SMALL | {"num_layers": 1}})
cache.add(0)
with cache.step([0], [2]):
    print(cache.attention(0, numpy.full((2, 8, 16), 3, "float32")).mean())
assert "libtvm_compiler" not in open("/proc/self/maps").read()
"""
    environment = os.environ | {"TVM_USE_RUNTIME_LIB": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed == "3.0\n"


def test_any_cache_of_ours_can_be_wrapped_and_shared_with_the_builtins():
    with pytest.raises(TypeError, match="KVCache: cache is a None that ropewalk did not create"):
        ropewalk.KVCache(None)
    checked = CheckedCache("cpu", "builtins")
    checked.start(0, 20)
    bare, checked.cache = checked.cache, ropewalk.KVCache(checked.cache.raw)
    assert 0 in checked.cache and 1 not in checked.cache and "0" not in checked.cache
    bare.pop(0, 3)
    checked.sequences[0].keep(slice(17))
    checked.check_everything()


@pytest.mark.parametrize("manager", ["ropewalk", "tvm"])
def test_a_cache_is_freed_with_its_last_reference(manager):
    def memory():
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")

    def use():  # 256 MiB of pages, which stay untouched
        cache = create(manager=manager, max_total_seq_len=1 << 20)
        with cache.step([0], [1]):
            cache.attention(0, np.ones((1, 8, 16), "float32"))

    use()
    gc.collect()
    before = memory()
    for _ in range(8):
        use()
    assert memory() - before < 256 << 20


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["numpy", "torch", "tvm"])
def test_results_are_the_callers_kind_of_tensor(device, kind, dtype):
    cache = create(device, dtype=dtype)
    values = normal(np.random.default_rng(0), (5, 8, 16), dtype)
    qkv = values if kind == "numpy" else {"torch": to_torch, "tvm": to_tvm}[kind](values, device)
    if kind == "numpy" and device == "cuda":
        with pytest.raises(ValueError, match="qkv is on cpu"), cache.step([0], [5]):
            cache.attention(0, qkv)
        return
    with cache.step([0], [5]):
        out = cache.attention(0, qkv)
    assert type(out) is type(qkv)
    reference.assert_attention_close(out, reference.attention(*np.split(values, [4, 6], 1)), dtype)


def test_the_factor_multiplies_the_default_scale():
    cache, qkv = create(), normal(np.random.default_rng(0), (5, 8, 16), "float32")
    with cache.step([0], [5]):
        by_factor = cache.attention(0, qkv, attn_score_scaling_factor=0.5)
        assert_same_bits(by_factor, cache.attention(0, qkv, sm_scale=0.125))
    expected = reference.attention(*np.split(qkv, [4, 6], 1), sm_scale=0.125)
    reference.assert_attention_close(by_factor, expected, "float32")


@pytest.mark.parametrize("rope_mode", ["none", "normal"])
@pytest.mark.parametrize("layout", ["sliced", "misaligned", "out over q"])
def test_views_give_the_bits_of_dense_tensors(device, rope_mode, layout):
    dense, viewing = (create(device, dtype="float16", rope_mode=rope_mode) for _ in "ab")
    rng = np.random.default_rng(0)
    for length in [20, 5, 1]:
        wide = to_torch(normal(rng, (length, 10, 32), "float16"), device)
        first = 3 if layout == "misaligned" else 8
        qkv = wide[:, 1:9, first : first + 16]
        with dense.step([0], [length]), viewing.step([0], [length]):
            expected = dense.attention(0, qkv.contiguous())
            out = qkv[:, :4] if layout == "out over q" else None
            assert_same_bits(viewing.attention(0, qkv, out=out), expected)


def test_the_bare_builtin_takes_padded_tensors(device):
    checked = CheckedCache(device, "builtins", num_layers=1)
    qkv, out = normal(checked.rng, (5, 8, 16), "float32"), checked.tensor(np.full((5, 4, 16), 7))
    checked.add(0)
    with checked.cache.step([0], [3]):
        checked.cache.attention(0, checked.tensor(qkv), sm_scale=0.25, out=out)
    expected = reference.attention(*np.split(qkv[:3], [4, 6], 1))
    reference.assert_attention_close(to_numpy(out)[:3], expected, "float32")
    assert (to_numpy(out)[3:] == 7).all()


def test_bad_attention_arguments_are_named_and_the_step_goes_on():
    cache, qkv = create(), np.ones((3, 8, 16), "float32")
    read_only = np.zeros((3, 4, 16), "float32")
    read_only.flags.writeable = False
    with pytest.raises(ValueError, match="no step is open"):
        cache.attention(0, qkv)
    with cache.step([0], [3]):
        for mistake, message in [
            (lambda: cache.attention(1, qkv), "layer is 1"),
            (lambda: cache.attention(0, qkv[:2]), r"qkv has shape \[2, 8, 16\], expected \[3, 8"),
            (lambda: cache.attention(0, qkv.repeat(2, 0)), r"qkv has shape \[6, 8, 16\]"),
            (lambda: cache.attention(0, qkv, sinks=np.ones(3, "float32")), "sinks"),
            (lambda: cache.attention(0, qkv.astype("float16")), "qkv has dtype float16"),
            (lambda: cache.attention(0, qkv.tolist()), "qkv is a list"),
            (lambda: cache.attention(0, qkv[..., ::-1]), "contiguous"),
            (lambda: cache.attention(0, qkv, out=qkv), "out has shape"),
            (lambda: cache.attention(0, qkv, out=read_only), "out is read-only"),
            (lambda: cache.attention(0, qkv, sm_scale=np.inf), "sm_scale is inf"),
            (lambda: cache.attention(0, qkv, sm_scale=1, attn_score_scaling_factor=1), "both"),
            (lambda: cache.append_mla(0, qkv[:, 0]), "attn_kind"),
            (lambda: cache.self_attention(0, qkv, qkv, qkv), r"q has shape \[3, 8, 16\]"),
            (lambda: cache.self_attention(0, qkv[0], qkv, qkv), "q has shape"),
            (lambda: cache.attention_with_shared_kv(0, qkv, qkv, qkv), "has not stored"),
            (lambda: cache.add(1), "a step is open"),
            (lambda: cache.pop(0, 1), "a step is open"),
            (lambda: cache.clear(), "a step is open"),
            (lambda: cache.step([0], [1]).__enter__(), "a step is open"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                mistake()
        np.testing.assert_allclose(cache.attention(0, qkv), 1, rtol=1e-6)
    assert cache.length(0) == 3


def test_a_failed_fused_call_leaves_nothing_behind(device):
    checked = CheckedCache(device, rope_mode="normal")
    checked.start(0, 5)
    qkv, out = (to_torch(np.ones((3, heads, 32)), device, "float32") for heads in (8, 4))

    def fail_then_attend(layer, q, k, v, expected):
        attend = builtin("attention_with_fused_qkv")
        with pytest.raises(ValueError, match=r"out .*contiguous"):
            attend(checked.cache.raw, layer, 1.0, qkv[..., :16], out[..., ::2])
        positions = np.arange(5, 8)
        inputs = checked.rotated(layer, q, positions), checked.rotated(layer, k, positions), v
        scale = 0.25 / (layer + 1)
        shared = checked.cache.attention_with_shared_kv(
            layer, *map(checked.tensor, inputs), sm_scale=scale
        )
        checked.assert_close(shared, expected, [3])

    checked.step({0: 3}, after_layer=fail_then_attend)
    checked.check_everything()


@pytest.mark.parametrize("parents", [None, [[-1, 0, 0]]])
def test_a_step_that_skips_a_layer_is_undone(device, parents):
    checked = CheckedCache(device)
    checked.start(0, 15)
    with (
        pytest.raises(ValueError, match=r"layers \[1\] stored no K/V"),
        checked.cache.step([0], [3], parents),
    ):
        checked.cache.attention(0, checked.tensor(np.full((3, 8, 16), np.nan)))
    checked.check_everything()
    checked.check_no_leak()


@pytest.mark.parametrize("settings", [{"rope_mode": "inline"}, {"support_sliding_window": True}])
def test_trees_are_refused_with_inline_rope(settings):
    cache = create(**{"rope_mode": "normal"} | settings)
    with pytest.raises(ValueError, match="inline"), cache.step([0], [2], [[-1, -1]]):
        pass
    assert cache.length(0) == 0


@pytest.mark.parametrize("manager", ["ropewalk", "tvm"])
def test_a_step_may_be_entered_in_other_ways_and_is_undone_by_an_error(manager):
    cache, qkv = create(manager=manager), np.ones((3, 8, 16), "float32")
    with contextlib.ExitStack() as stack:
        stack.enter_context(cache.step(iter([np.int64(0)]), (3,)))
        assert cache.length(0) == 3
        cache.attention(0, qkv)
    with pytest.raises(KeyError), cache.step([0], [3]):
        cache.attention(0, qkv)
        raise KeyError
    cache.step([0], [3])(lambda: cache.attention(0, qkv))()
    cache.pop(0, 3)
    assert cache.length(0) == 3


def test_a_failed_round_drops_the_whole_tree():
    checked = CheckedCache("cpu")
    checked.start(0, 4)
    checked.step({0: [-1, 0, 0]})
    with pytest.raises(KeyError), checked.cache.step([0], [2], [[1, 2]]):
        raise KeyError
    checked.cache.pop(0, 2)
    checked.sequences[0].keep(slice(2))
    checked.sequences[0].tree = []
    checked.check_everything()


def test_limits_of_a_step():
    cache = create(max_batch_size=1, prefill_chunk_size=300)
    cache.add(1)
    for arguments, message in [
        (([0, 1], [1, 1]), "max_batch_size, 1"),
        (([0], [1, 1]), "lengths has 2 elements"),
        (([0], [1.0]), "length is 1.0"),
        ((0, 1), "seq_ids is 0"),
        (([0], [2], [-1, 0]), "parents has 2 elements"),
        (([0], [257], [[-1] * 257]), "257 nodes"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message), cache.step(*arguments):
            pass
    with pytest.raises(ValueError, match="support_sliding_window=True"):
        cache.window(0, 8)
