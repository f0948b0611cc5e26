"""The switch itself, and what it does to a model that is being compiled."""

import json
import os
import sys

import numpy as np
import pytest
import tvm

import checkpoints
import reference
import ropewalk
import stock_models
from cache_model import CheckedCache, is_ours

pytestmark = pytest.mark.compiler

LINEAR = {"rope_type": "linear", "factor": 8.0}
UNSCALED = {"rope_type": "default", "rope_theta": 5e5, "partial_rotary_factor": 0.25}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA_3 = {"attn_kind": ["mha_sliding"] * 5 + ["mha"], "rope_theta": 1e6}
GEMMA_3_NEEDS = {"layer_sliding_window_size": 8, "sliding_rope_theta": 2e4, "rope_scaling": LINEAR}


def compiled(layers=2, **keywords):
    module = stock_models.with_cache_creation(tvm.IRModule(), layers, **keywords)
    return tvm.compile(module, "llvm")


def check(cache, **settings):
    checked = CheckedCache("cpu", "builtins", raw=cache, rope_mode="normal", **settings)
    checked.start(0, 30)
    checked.check_everything()


def run_python(site, code, **environment):
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    code = "import sys; sys.modules['torch'] = None\n" + code
    return checkpoints.run_python("-c", code, PYTHONPATH=path, **environment)


@pytest.mark.parametrize("imports", ["tvm", "ropewalk, tvm"])
def test_the_variable_imports_no_compiler_code_until_a_model_does(site, imports):
    code = f"""
import {imports}
assert not [name for name in sys.modules if "nn.llm" in name or name == "ropewalk.relax"]
sys.path.append({os.path.dirname(stock_models.__file__)!r})
import stock_models
print(stock_models.with_cache_creation(tvm.IRModule()).script())
"""
    script = run_python(site, code, ROPEWALK_USE='{"soft_cap": 7}').stdout
    assert "ropewalk.create_paged_kv_cache" in script and 'soft_cap\\": 7' in script


@pytest.mark.parametrize(
    ("value", "complaint"),
    [("yes", "ROPEWALK_USE is 'yes', expected 0, 1"), ('{"config": "absent"}', "cannot read")],
)
def test_a_bad_variable_stops_any_cache(site, value, complaint):
    code = """
import tvm, ropewalk._info
print(ropewalk._info.describe())
try:
    tvm.get_global_func("vm.builtin.paged_attention_kv_cache_create")(0)
except ValueError as error:
    print(error)
"""
    done = run_python(site, code, ROPEWALK_USE=value, TVM_USE_RUNTIME_LIB="1")
    assert done.stdout.count(complaint) == 2


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"softcap": 1}, "softcap is no setting"),
        ({"head_dim": 8}, "head_dim is no setting"),
        ({"config": "absent.json"}, "cannot read the config absent.json"),
        ({"config": 3}, "config is 3"),
        ({"rewrite": "no"}, "rewrite is 'no'"),
        ({"soft_cap": -1}, "soft_cap is -1"),
        ({"config": {"num_hidden_layers": 3}}, "the config has 3 layers and the cache 2"),
        ({"config": [{"n_layer": 2}, {"num_hidden_layers": 2}]}, "several configs fit"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint), ropewalk.relax.use(**settings):
        compiled()
    assert "ROPEWALK_USE" not in os.environ


def test_use_reaches_subprocesses_and_leaves_nothing_behind():
    name = "ropewalk.create_paged_kv_cache"
    before = tvm.relax.build, [*sys.meta_path], tvm.get_global_func(name)
    with ropewalk.relax.use(soft_cap=1, window=4):
        with ropewalk.relax.use(soft_cap=2):
            assert json.loads(os.environ["ROPEWALK_USE"]) == {"soft_cap": 2, "window": 4}
        assert json.loads(os.environ["ROPEWALK_USE"]) == {"soft_cap": 1, "window": 4}
    assert "ROPEWALK_USE" not in os.environ
    assert (tvm.relax.build, sys.meta_path) == before[:2]
    assert tvm.get_global_func(name).same_as(before[2])


@pytest.mark.parametrize("manager", ["ropewalk", "tvm"])
def test_a_library_of_ours_gets_one_line_and_the_settings(manager, caplog):
    with ropewalk.relax.use():
        executable = compiled()
    check(stock_models.create_cache(executable))
    assert caplog.messages == []
    with ropewalk.relax.use(soft_cap=2, sm_scale=0.7, manager=manager):
        cache = stock_models.create_cache(executable)
    assert caplog.messages == [
        "ropewalk serves this KV cache (2 layers, 4/2 heads of 16, float32 on cpu:0)"
    ]
    assert is_ours(cache) == (manager == "ropewalk")
    check(cache, soft_cap=2, sm_scale=0.7)


@pytest.mark.parametrize(
    ("config", "passed", "needs"),
    [
        (
            {"model_type": "gemma3_text", "sliding_window": 8, "rope_local_base_freq": 2e4}
            | {"rope_scaling": LINEAR},
            GEMMA_3,
            GEMMA_3_NEEDS,
        ),
        (
            {
                "model_type": "gemma3",
                "text_config": {"sliding_window_size": 8, "rope_scaling": LINEAR}
                | {"kwargs": {"rope_local_base_freq": 2e4}},
            },
            GEMMA_3,
            GEMMA_3_NEEDS,
        ),
        (
            {
                "model_type": "gemma3_text",
                "sliding_window": 8,
                "layer_types": ["sliding_attention", "full_attention"] * 3,
                "rope_parameters": {
                    "full_attention": LINEAR | {"rope_theta": 5e5},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
                },
            },
            GEMMA_3,
            GEMMA_3_NEEDS | {"attn_kind": ["mha_sliding", "mha"] * 3, "rope_theta": 5e5},
        ),
        (
            {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64},
            {},
            {"soft_cap": 2.0, "sm_scale": 0.125},
        ),
        ({"model_type": "qwen3", "rope_scaling": YARN}, {}, {"rope_scaling": YARN}),
        (
            {"rope_parameters": LINEAR | {"rope_theta": 50}},
            {"rope_scale": 0.125},
            {"rope_theta": 50},
        ),
        ({"rope_parameters": UNSCALED}, {"rotary_dim": 8}, {"rope_theta": 5e5, "rotary_dim": 4}),
        ({"rope_parameters": UNSCALED}, {"rope_theta": 2e4}, {"rotary_dim": 4}),
        (
            {"rope_parameters": UNSCALED, "rope_scaling": YARN},
            {},
            {"rope_theta": 5e5, "rotary_dim": 4, "rope_scaling": YARN},
        ),
        (
            {"layer_types": ["sliding_attention", "full_attention"] * 3}
            | {
                "rope_parameters": {"sliding_attention": {"rope_theta": 50}, "full_attention": YARN}
            },
            {},
            {"layers": [{"rope_theta": 50}, {"rope_scaling": YARN}] * 3},
        ),
        (
            {"rope_scaling": LINEAR},
            {"rope_scaling": {"rope_type": "gptj"}},
            {"rope_scale": 0.125},
        ),
        (
            {"no_rope_layers": [1, 0] * 3, "rope_scaling": None},
            {},
            {"layers": [{}, {"rope_mode": "none"}] * 3},
        ),
        ({"model_type": "cohere", "rope_scaling": LINEAR}, {}, {"rope_scaling": LINEAR}),
        ({"model_type": "qwen3"}, GEMMA_3 | {"layer_sliding_window_size": 8}, {}),
        (
            [{"n_layer": 2}, {}, {"num_hidden_layers": 6, "rope_scaling": YARN}],
            {},
            {"rope_scaling": YARN},
        ),
    ],
    ids=[
        "gemma3",
        "gemma3 in MLC",
        "gemma3 in transformers 5",
        "gemma2",
        "qwen3",
        "passed already",
        "base and width in transformers 5",
        "a base that the model chose",
        "scaling added to transformers 5",
        "a dict for each type of layer",
        "scaling for a model that pairs neighbours",
        "layers without RoPE",
        "the model's pairing, not the family's",
        "only Gemma 3's pattern",
        "beside a draft's",
    ],
)
def test_the_config_supplies_what_the_model_drops(config, passed, needs, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with ropewalk.relax.use(config=config if isinstance(config, list) else tmp_path):
        executable = compiled(6, **passed)
        inside = stock_models.create_cache(executable)
    for cache in inside, stock_models.create_cache(executable):
        check(cache, num_layers=6, **passed | needs)


@pytest.mark.parametrize("parameters", [LINEAR, {"full_attention": LINEAR | {"rope_theta": 5e5}}])
def test_a_keyword_overrides_the_config(parameters):
    config = {"rope_theta": 5e5, "rope_parameters": parameters}
    with ropewalk.relax.use(config=config, rope_theta=100):
        check(stock_models.create_cache(compiled()), rope_theta=100, rope_scaling=LINEAR)


@pytest.mark.parametrize(
    ("parameters", "later", "needs"),
    [
        (UNSCALED, {"rope_scaling": LINEAR}, {"rope_scaling": LINEAR}),
        (UNSCALED, {"config": {"rope_scaling": LINEAR}}, {"rope_scaling": LINEAR}),
        (UNSCALED, {"rope_theta": 100}, {"rope_theta": 100}),
        (UNSCALED | LINEAR, {"rope_theta": 100}, {"rope_theta": 100, "rope_scaling": LINEAR}),
        (UNSCALED | LINEAR, {"rope_scaling": YARN}, {"rope_scaling": YARN}),
    ],
)
def test_a_later_setting_changes_only_its_own_part(parameters, later, needs):
    with ropewalk.relax.use(config={"rope_parameters": parameters}):
        executable = compiled()
    with ropewalk.relax.use(**later):
        cache = stock_models.create_cache(executable)
    check(cache, **{"rope_theta": 5e5, "rotary_dim": 4} | needs)


@pytest.mark.parametrize("keyword", ["config", "rope_scaling"])
def test_a_library_of_ours_gets_the_trained_length_with_the_scaling(keyword):
    config = {"rope_scaling": {"rope_type": "dynamic", "factor": 2}, "max_position_embeddings": 64}
    with ropewalk.relax.use():
        executable = compiled()
    with ropewalk.relax.use(**{keyword: config}):
        check(stock_models.create_cache(executable))


def test_longrope_is_that_of_the_trained_length_in_a_large_pool():
    long, short = np.linspace(2, 9, 8, dtype="float32"), np.linspace(1, 2, 8, dtype="float32")
    scaling = {"rope_type": "longrope", "max_position_embeddings": 1024}
    scaling |= {"original_max_position_embeddings": 64}
    factors = tvm.relax.const(np.concatenate([long, short]))
    for settings, length in ({}, 64), ({"rope_scaling_length": 512}, 512):
        with ropewalk.relax.use(**settings):
            executable = compiled(rope_scaling=scaling, rope_ext_factors=factors)
        whole = scaling | {"long_factor": long, "short_factor": short}
        check(stock_models.create_cache(executable), rope_scaling=whole, rope_scaling_length=length)


def test_a_pool_that_outlasts_the_rope_says_so(caplog):
    config = {"rope_scaling": {"rope_type": "dynamic", "factor": 2}, "max_position_embeddings": 64}
    for settings, ending in [
        ({}, "suits texts of up to 64 tokens (rope_scaling_length)"),
        ({"rope_scaling_length": 2**20}, "on cpu:0)"),
    ]:
        with ropewalk.relax.use(config=config, **settings):
            stock_models.create_cache(compiled())
        assert caplog.messages[-1].endswith(ending)


def test_a_model_that_rotates_by_itself_gets_the_right_yarn():
    from tvm.relax.frontend.nn.llm import position_embedding

    def cosine(position, feature):
        rope = position_embedding.switch_rope_freq_func(YARN)
        cos, _, variables = rope(position, feature, 16, 10000, "float32")
        ((variable, value),) = variables.items()
        return tvm.tirx.Let(variable, value, cos)

    with ropewalk.relax.use():
        table = tvm.te.compute((200, 16), cosine)
    out = tvm.runtime.empty((200, 16), "float32")
    tvm.compile(tvm.te.create_prim_func([table]), "llvm")(out)
    frequencies, gain = reference.frequencies(16, 1e4, YARN)
    expected = gain * np.cos(np.outer(np.arange(200), np.tile(frequencies, 2)))
    np.testing.assert_allclose(out.numpy(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("stored", "has_cache", "settings", "rewritten"),
    [
        ("float32", True, {}, True),
        ("float32", True, {"rewrite": False}, False),
        ("float32", False, {}, False),
        ("int8", True, {}, False),
    ],
)
def test_only_an_unquantised_language_model_is_rewritten(stored, has_cache, settings, rewritten):
    from tvm.relax.frontend import nn

    class Model(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter((8, 16), stored)

        def forward(self, x):
            return nn.op.matmul(x, nn.op.permute_dims(self.weight.astype("float32")))

    modes = {"$": {"param_mode": "packed", "effect_mode": "none"}}
    module, _ = Model().export_tvm({"forward": {"x": nn.spec.Tensor(["n", 16], "float32")} | modes})
    with ropewalk.relax.use(**settings):
        module = stock_models.with_cache_creation(module) if has_cache else module
        executable = tvm.compile(module, "llvm")
    assert ("ropewalk.linear" in executable.as_text()) == rewritten
    x, weight = np.arange(48.0).reshape(3, 16), np.arange(128).reshape(8, 16) % 5
    out = tvm.relax.VirtualMachine(executable, tvm.cpu())["forward"](
        tvm.runtime.tensor(x.astype("float32")), [tvm.runtime.tensor(weight.astype(stored))]
    )
    np.testing.assert_array_equal(out.numpy(), x @ weight.T)
