"""How MLC-LLM compiles and serves, repeated with code of ours under its modules' names."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tvm

import ropewalk
import stock_models
from cache_model import CheckedCache

pytestmark = pytest.mark.compiler

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MODULES = {
    "support/config.py": """
class ConfigBase:
    @classmethod
    def from_dict(cls, source):
        config = cls()
        config.layers = source["num_hidden_layers"]
        return config

    def asdict(self):
        return {"num_hidden_layers": self.layers, "rope_scaling": None}
""",
    "interface/compile.py": """
import tvm, stock_models
from mlc_llm.support.config import ConfigBase

def _compile(args, config):
    return tvm.compile(stock_models.with_cache_creation(tvm.IRModule(), config.layers), "llvm")

def compile(args, source):
    return _compile(args, ConfigBase.from_dict(source))
""",
    "model/deepseek_v2/deepseek_v2_model.py": """
class DeepseekV2YarnRotaryEmbedding:
    def forward(self, q, k, positions):
        return [x + positions[: x.shape[1], None, None] for x in (q, k)]
""",
    "interface/jit.py": """
from pathlib import Path

MLC_LLM_HOME = Path(__file__).parent

def place():
    return MLC_LLM_HOME / "model_lib" / "one-key.so"
""",
}


@pytest.fixture
def mlc(tmp_path, monkeypatch):
    for name, text in MODULES.items():
        (tmp_path / "mlc_llm" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mlc_llm" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda name: importlib.import_module(f"mlc_llm.{name}")
    for name in [name for name in sys.modules if name.startswith("mlc_llm")]:
        del sys.modules[name]


@pytest.mark.parametrize("imported_first", [False, True])
def test_scaling_survives_the_written_config_and_reaches_the_cache(mlc, imported_first):
    if imported_first:
        mlc("interface.compile")
    source = {"num_hidden_layers": 2, "rope_scaling": YARN, "other": 1}
    with ropewalk.relax.use():
        written = mlc("support.config").ConfigBase.from_dict(source).asdict()
        args = SimpleNamespace(model=SimpleNamespace(name="qwen3"))
        executable = mlc("interface.compile").compile(args, written)
    assert written == {"num_hidden_layers": 2, "rope_scaling": YARN}
    assert mlc("support.config").ConfigBase.from_dict(source).asdict()["rope_scaling"] is None
    cache = stock_models.create_cache(executable)
    CheckedCache("cpu", raw=cache, rope_mode="normal", rope_scaling=YARN).start(0, 30)


def test_each_setting_has_its_own_compile_cache(mlc):
    places = []
    for settings in {}, {"soft_cap": 2}, {"config": {"rope_scaling": YARN}}, {}:
        with ropewalk.relax.use(**settings):
            places.append(mlc("interface.jit").place())
    assert places[0] == places[3] and all(place.parent.is_dir() for place in places)
    assert len({*places, mlc("interface.jit").place()}) == 4


def test_each_sequence_of_a_deepseek_batch_has_its_own_position(mlc):
    q, k, positions = np.zeros((3, 1, 4, 2)), np.zeros((3, 1, 1, 2)), np.array([7, 2, 5])
    with ropewalk.relax.use():
        rope = mlc("model.deepseek_v2.deepseek_v2_model").DeepseekV2YarnRotaryEmbedding()
        for given, turned in zip((q, k), rope.forward(q, k, positions), strict=True):
            np.testing.assert_array_equal(turned, given + positions[:, None, None, None])


def served(windows=False, **keywords):
    with ropewalk.relax.use():
        module = stock_models.with_cache_creation(tvm.IRModule(), 2, **keywords)
    cache = stock_models.create_cache(tvm.compile(module, "llvm"), support_sliding_window=windows)
    return CheckedCache(
        "cpu", "builtins", raw=cache, rope_mode="normal", support_sliding_window=windows
    )


def test_a_batch_with_a_two_level_prefix_and_chain_speculation():
    checked = served()
    checked.start(0, 55)
    checked.fork(0, 1, 35)
    checked.step({1: 18})
    for child in range(2, 8):
        checked.fork(child % 2, child)
    checked.step({child: child for child in range(2, 8)})
    for rejected in range(4):  # The engine verifies a draft, and pops what it does not accept.
        checked.step(dict.fromkeys(range(2, 8), 4))
        for child in range(2, 8):
            checked.pop(child, (rejected + child) % 4)
    checked.check_everything()
    checked.check_no_leak()


def test_several_answers_to_one_prompt_under_a_window():
    checked = served(windows=True)
    checked.add(0)
    checked.window(0, 64, 4)
    checked.step({0: 40})
    for child in 1, 2:
        checked.fork(0, child)
        checked.window(child, 64, 4)
    for _ in range(45):
        checked.step({1: 1, 2: 1})
    checked.check_no_leak()


@pytest.mark.parametrize("kinds", [["mha_sliding", "mha"], ["mha_sliding"] * 2])
def test_drafts_are_verified_as_trees_while_the_engine_sets_the_layers_window(kinds):
    """The engine gives Gemma's window to every sequence, though its full layers need all keys."""
    settings = {"attn_kind": kinds, "layer_sliding_window_size": 20}
    arguments = stock_models.creation_arguments("cpu", support_sliding_window=True)
    with ropewalk.relax.use(**settings):
        cache = tvm.get_global_func("vm.builtin.paged_attention_kv_cache_create")(*arguments)
    checked = CheckedCache("cpu", "builtins", raw=cache, rope_mode="normal", **settings)
    checked.add(0, 1)
    for seq_id in 0, 1:
        checked.cache.window(seq_id, 20)
    checked.step({0: 45, 1: 15})
    for accepted in range(4):
        checked.step({0: [-1, 0, 1, 2], 1: [-1, 0, 1, 2]})
        checked.commit({0: accepted, 1: 3 - accepted})
    checked.check_everything()
