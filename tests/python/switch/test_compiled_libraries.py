"""The switch, on libraries that were compiled with TVM's own kernels."""

import os

import numpy as np
import pytest
import tvm

import checkpoints
import reference
import ropewalk
import stock_models
from cache_model import CheckedCache, is_ours
from ropewalk._switch.rotation import rotation_of

pytestmark = pytest.mark.compiler

LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 32,
    "beta_slow": 1,
    "inv_theta_log_scale": 0.054,
}


def create(arguments):
    return tvm.get_global_func("vm.builtin.paged_attention_kv_cache_create")(*arguments)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_mode": "none"},
        {"rotary_dim": 6, "rope_scale": 0.25, "rope_theta": 5e5},
        {"rotary_dim": 8, "rope_scaling": {"rope_type": "gptj"}, "dtype": "float16"},
        {"rope_scaling": LLAMA_3, "rotary_dim": 12, "support_sliding_window": True},
        {"attn_kind": ["mha_sliding", "mha"], "layer_sliding_window_size": 20},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_rope_and_windows_survive(device, settings, caplog):
    arguments = stock_models.creation_arguments(device, **settings)
    with ropewalk.relax.use():
        cache = create(arguments)
    assert is_ours(cache) and len(caplog.messages) == 1 and "ropewalk serves" in caplog.text
    checked = CheckedCache(device, "builtins", raw=cache, **{"rope_mode": "normal"} | settings)
    checked.start(0, 100)
    checked.check_everything()
    assert not is_ours(create(arguments)) and len(caplog.messages) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bits_suffice_to_measure_a_long_context(device, dtype):
    scaling = LLAMA_3 | {"original_max_position_embeddings": 8192}
    arguments = stock_models.creation_arguments(
        device, head_dim=128, dtype=dtype, rope_theta=5e5, rope_scaling=scaling
    )
    found = rotation_of(arguments[24], arguments[12], 4, 2, 128, 5e5, 1.0)
    measured, gain = reference.frequencies(128, 5e5, found["rope_scaling"])
    expected, _ = reference.frequencies(128, 5e5, scaling)
    assert gain == 1
    np.testing.assert_allclose(measured, expected, rtol=2e-5)


def test_a_kernel_built_with_fast_math_is_measured():
    """A GPU's fast sine first rounds the angle to float32 turns, so large angles vanish."""
    frequencies, _ = reference.frequencies(128, 5e5, None)

    def split_rotary(qkv, positions, q, k, v, apply):
        turns = np.float32(np.outer(positions.numpy(), frequencies) / (2 * np.pi)) % 1
        first, second = np.split(qkv.numpy()[:, 0], 2, axis=1)
        pairs = (first + 1j * second) * np.exp(2j * np.pi * turns)
        for out in (q, k):
            out.copyfrom(np.hstack([pairs.real, pairs.imag]).astype("float16")[:, None])

    found = rotation_of(split_rotary, tvm.runtime.empty((1,), "float16"), 1, 1, 128, 5e5, 1.0)
    assert (found["rotary_dim"], found["rope_scaling"]) == (128, None)


def test_what_cannot_be_served_keeps_its_kernels_and_says_why(device, caplog):
    yarn = stock_models.creation_arguments(device, rope_scaling=YARN)
    factors = tvm.runtime.tensor(np.ones(16, "float32"), tvm.device(device))
    for arguments, reason in [
        (yarn, "by one angle"),
        ([*yarn[:11], factors, *yarn[12:]], "longrope"),
        ([*yarn[:4], 12, 12, *yarn[6:8], 0, *yarn[9:]], "head_dim is 12"),
    ]:
        caplog.clear()
        with ropewalk.relax.use():
            assert not is_ours(create(arguments))
        assert "own kernels" in caplog.text and reason in caplog.text
        with ropewalk.relax.use(soft_cap=5), pytest.raises(ValueError, match=reason):
            create(arguments)


def test_settings_and_a_config_reach_a_compiled_library():
    kinds = {"attn_kind": ["mha_sliding"] * 2, "rope_theta": 1e6}
    arguments = stock_models.creation_arguments("cpu", support_sliding_window=True, **kinds)
    config = {"model_type": "gemma3_text", "sliding_window": 24, "rope_local_base_freq": 3e4}
    with ropewalk.relax.use(config=config), ropewalk.relax.use(soft_cap=2):
        cache = create(arguments)
    expected = {"layer_sliding_window_size": 24, "sliding_rope_theta": 3e4, "soft_cap": 2}
    CheckedCache("cpu", raw=cache, rope_mode="normal", **kinds, **expected).start(0, 50)


WORKERS = """
import ctypes, importlib.util, sys
sys.modules["torch"] = None
import tvm_ffi
folder = importlib.util.find_spec("tvm").submodule_search_locations[0]
ctypes.CDLL(folder + "/lib/libtvm_runtime_extra.so")
import numpy as np, tvm
from tvm.runtime import disco

session = disco.ProcessSession(2)
model = session.load_vm_module(sys.argv[1], tvm.cpu())
cache = model["create_tir_paged_kv_cache"](*(tvm_ffi.Shape([n]) for n in (1, 64, 32, 16, 0)))
qkv, out = (session.empty((9, heads, 16), "float32", tvm.cpu()) for heads in (8, 4))
for worker in range(2):
    qkv.debug_copy_from(worker, np.load(sys.argv[2]))
for name, *arguments in [
    ("kv_state_add_sequence", 0),
    ("kv_state_begin_forward", tvm_ffi.Shape([0]), tvm_ffi.Shape([9])),
    ("attention_kv_cache_attention_with_fused_qkv", 0, 0.25, qkv, out),
]:
    session.get_global_func("vm.builtin." + name)(cache, *arguments)
np.save(sys.argv[3], [out.debug_get_from_remote(worker).numpy() for worker in range(2)])
session.shutdown()
"""


def test_the_variable_moves_a_whole_library_in_each_disco_worker(site, tmp_path):
    rope = {"rope_scaling": LLAMA_3, "rotary_dim": 8}
    module = stock_models.with_cache_creation(tvm.IRModule(), **rope)
    files = [tmp_path / name for name in ("stock.so", "qkv.npy", "out.npy")]
    tvm.compile(module, "llvm").export_library(str(files[0]))
    qkv = np.random.default_rng(0).standard_normal((9, 8, 16), np.float32)
    np.save(files[1], qkv)
    qk = reference.rope(qkv[:, :6], np.arange(9), rotary_dim=8, scaling=LLAMA_3)
    expected = reference.attention(qk[:, :4], qk[:, 4:], qkv[:, 6:], causal=True).out
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    for value, lines in ("1", 2), ("", 0):
        done = checkpoints.run_python("-c", WORKERS, *files, ROPEWALK_USE=value, PYTHONPATH=path)
        assert done.stderr.count("ropewalk") == done.stderr.count("ropewalk serves") == lines
        np.testing.assert_allclose(np.load(files[2]), [expected] * 2, atol=2e-5)
