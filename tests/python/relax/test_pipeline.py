"""What `ropewalk.relax.pipeline` promises of a whole module."""

import logging
import re
from collections import Counter

import numpy as np
import pytest

relax = pytest.importorskip("tvm.relax", exc_type=Exception, reason="needs TVM's compiler library")

import tvm  # noqa: E402
from tvm.script import ir as I  # noqa: E402
from tvm.script import relax as R  # noqa: E402

import relax_programs as programs  # noqa: E402
import ropewalk.relax  # noqa: E402
from ropewalk._models.compiler.decoder import Decoder  # noqa: E402
from ropewalk._models.config import parse_config  # noqa: E402
from ropewalk._models.target import Target  # noqa: E402

GPU = tvm.target.Target({"kind": "cuda", "arch": "sm_90"})


def llama(layers, dtype="float16"):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = {"model_type": "llama", "num_hidden_layers": layers, "vocab_size": 99, **sizes}
    return Decoder(parse_config(config), Target("cuda", "sm_90", dtype, dtype)).export()


def listing(module):
    text = tvm.compile(module, GPU, relax_pipeline=ropewalk.relax.pipeline()).as_text()
    return text[text.index("@forward:") :].partition("\n\n")[0]


def calls(module):
    return [line.split()[1] for line in listing(module).splitlines() if line.split()[0] == "call"]


def promises(function):
    return [int(flag) for flag in re.findall(r'linear", .*, (\d)\), out_ty', function.script())]


def test_a_llama_layer_is_five_calls_and_allocates_nothing():
    longer, shorter = listing(llama(9)), listing(llama(7))
    attention = "vm.builtin.attention_kv_cache_attention_with_fused_qkv"
    for name, count in {"ropewalk.linear": 4, attention: 1}.items():
        assert longer.count(name) - shorter.count(name) == 2 * count
    added = Counter(calls(llama(9))) - Counter(calls(llama(7)))
    del added["ropewalk.run_as_graph"]
    assert added.keys() <= {"vm.builtin.tuple_getitem", "vm.builtin.null_value"}


def test_a_deep_model_is_a_few_graphs():
    names = calls(llama(32))
    assert names.count("ropewalk.run_as_graph") <= 6
    assert names.count("ropewalk.linear") <= 3


def test_each_call_gets_the_same_addresses():
    def body(x, w):
        first = relax.op.linear(relax.op.linear(x, w), w)
        second = relax.op.linear(first, w)
        third = relax.op.linear(second, w)
        return first * second * third

    machine = programs.machine_for(programs.build(body, [("n", 1024), (1024, 1024)], "float32"))
    addresses = []

    def watch(function, name, before, result, *arguments):
        if name == "ropewalk.run_as_graph" and before:
            addresses.append([x.data_ptr() for x in arguments if hasattr(x, "data_ptr")])

    machine.set_instrument(watch)
    inputs = [tvm.runtime.tensor(np.zeros((rows, 1024), np.float32)) for rows in (8, 1024)]
    for _ in range(4):
        _held = machine["main"](*inputs)
    assert len(set(addresses[0])) >= 5
    assert addresses == addresses[:1] * 4


def test_the_first_kernel_waits_for_one_weight_only():
    names = calls(llama(4))
    assert names[: names.index("take")].count("vm.builtin.tuple_getitem") == 1


def test_only_weights_that_nothing_writes_are_promised_constant():
    def body(x, w):
        for matrix in (w, w, w + w, relax.const(np.eye(8), "float32")):
            x = relax.op.linear(x, matrix)
        return x

    module = ropewalk.relax.rewrite()(programs.build(body, [("n", 8), (8, 8)], "float32"))
    assert promises(module["main"]) == [0, 1, 0, 1]
    assert promises(ropewalk.relax.rewrite()(llama(2))["forward"]) == [0] + [1] * 8


def test_it_logs_what_it_took_and_left(caplog):
    def body(x, w, v):
        return [relax.op.nn.relu(relax.op.linear(x, w)), relax.op.matmul(x, v)]

    with caplog.at_level(logging.INFO, "ropewalk.relax"):
        programs.operations(programs.build(body, [("n", 8), (8, 8), (8, 3)], "float32"))
    assert caplog.messages == [
        "main: 1 x left to TVM: matmul of float32[n, 8] and float32[8, 3]",
        "main: 1 x ropewalk.linear (relu)",
    ]


def test_the_pass_serves_another_pipeline():
    module = programs.build(relax.op.linear, [("n", 8), (3, 8), (3,)], "float32")
    rewritten = ropewalk.relax.rewrite()(module)
    assert "ropewalk.linear" in rewritten.script()
    assert "ropewalk" not in module.script()
    inputs = programs.seeded_inputs(module)
    machine = relax.VirtualMachine(tvm.compile(rewritten, "llvm"), tvm.cpu())
    (result,) = machine["main"](*map(tvm.runtime.tensor, inputs))
    np.testing.assert_allclose(result.numpy(), programs.evaluate(module, inputs)[0], atol=1e-6)


def test_other_targets_are_refused():
    with pytest.raises(ValueError, match="the target is vulkan, expected llvm or cuda"):
        tvm.compile(llama(1), "vulkan", relax_pipeline=ropewalk.relax.pipeline())


def test_buffers_are_shared_among_token_counts_and_results_are_not():
    def body(x, w):
        return relax.op.linear(relax.op.nn.relu(relax.op.linear(x, w)), w)

    machine = programs.machine_for(programs.build(body, [("n", 1024), (1024, 1024)], "float32"))
    sizes = set()

    def watch(function, name, before, result, *arguments):
        if name == "vm.builtin.alloc_storage":
            sizes.add(arguments[1][0])

    machine.set_instrument(watch)
    identity = tvm.runtime.tensor(np.eye(1024, dtype=np.float32))
    inputs = [np.full((count, 1024), count, np.float32) for count in range(1, 65)]
    results = [machine["main"](tvm.runtime.tensor(x), identity)[0] for x in inputs]
    assert sizes == {(4096 << bits) + result for bits in range(7) for result in (0, 4096)}
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result.numpy(), x)


def test_a_packed_call_without_users_still_runs():
    seen = []
    tvm.register_global_func("test.store", lambda x: seen.append(x.numpy()), override=True)

    def body(x, w):
        store = relax.call_pure_packed("test.store", relax.op.linear(x, w), ty_args=relax.AnyType())
        relax.BlockBuilder.current().emit(store)
        return x + x

    module = programs.build(body, [("n", 8), (3, 8)], "float32")
    x, w = programs.seeded_inputs(module)
    programs.run(module, [x, w])
    np.testing.assert_allclose(seen, [x.astype(np.float64) @ w.T], atol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_product_left_to_tvm_sums_in_float32(dtype, device):
    module = programs.build(relax.op.matmul, [(2, "n"), ("n", 16)], dtype)
    ones = [np.ones(shape, dtype) for shape in ((2, 4096), (4096, 16))]
    assert (programs.run(module, ones, device)[0] == 4096).all()


def test_a_bfloat16_sum_of_rows_compiles(device):
    module = programs.build(lambda x: relax.op.sum(x, 0), [("n", 16)], "bfloat16")
    assert (programs.run(module, [np.ones((5, 16), "bfloat16")], device)[0] == 5).all()


def test_branches_and_private_functions(device):
    @I.ir_module
    class Module:
        @R.function(private=True)
        def layer(x: R.Tensor(("n", 8), "float32"), w: R.Tensor((8, 8), "float32")):
            return R.linear(x, w)

        @R.function
        def main(
            twice: R.Tensor((), "bool"),
            x: R.Tensor(("n", 8), "float32"),
            w: R.Tensor((8, 8), "float32"),
        ):
            once = Module.layer(x, w)
            if twice:  # noqa: SIM108
                y = R.linear(R.linear(once, w), w)
            else:
                y = R.add(once, x)
            return y

    assert programs.operations(Module).count("@linear") == 3
    x, w = np.random.default_rng(0).normal(0, 0.5, (2, 8, 8)).astype(np.float32)
    main, once = programs.machine_for(Module, device)["main"], x.astype(np.float64) @ w.T
    for twice, expected in ((True, once @ w.T @ w.T), (False, once + x)):
        inputs = (tvm.runtime.tensor(a, tvm.device(device)) for a in (np.array(twice), x, w))
        np.testing.assert_allclose(main(*inputs).numpy(), expected, atol=1e-5)
