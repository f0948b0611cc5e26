"""The choice between ropewalk's page table and TVM's, and checkpoints between the two."""

import json

import numpy as np
import pytest
import tvm_ffi

import checkpoints
import ropewalk
from arrays import FP8, assert_same_bits, to_numpy, to_tvm
from cache_model import SMALL, CheckedCache, builtin, is_ours

FUTURE = "vm.builtin.attention_kv_cache_of_a_later_release"
ROPE = {"rope_mode": "normal", "rope_theta": 1234.5, "rope_scale": 0.1}


def by_layer_type(**sliding):
    dicts = {"full_attention": {}, "sliding_attention": {"rope_type": "default", **sliding}}
    return {"rope_mode": "normal", "rope_scaling": {"layer_types": list(dicts), **dicts}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": [{}, {"rope_theta": 5.0}]}, "layers that differ"),
        (by_layer_type(rope_interleave=True), "layers that differ"),
        (by_layer_type(llama_4_scaling_beta=0.1, max_position_embeddings=8), "layers that differ"),
        ({"attn_kind": "mha_sliding"}, "window or chunk"),
        ({"chunk": 8}, "window or chunk"),
        ({"kv_dtype": FP8, "dtype": "float16"}, "kv_dtype"),
        ({"free_sliding_pages": True}, "free_sliding_pages"),
        ({"sinks": True}, "sinks"),
    ],
)
def test_tvms_manager_refuses_what_slots_cannot_serve(settings, message):
    with pytest.raises(ValueError, match=f'{message}.*manager="tvm" cannot serve'):
        CheckedCache("cpu", manager="tvm", **settings).start(0, 1)


def test_on_an_unknown_interface_tvms_cache_calls_our_global_functions():
    script = f"""
import numpy as np, ropewalk, tvm, tvm_ffi
tvm_ffi.register_global_func("{FUTURE}", lambda: 0)
decode = tvm_ffi.get_global_func("ropewalk.decode")
spy = lambda *arguments: print("scale", arguments[-1]) or decode(*arguments)
tvm_ffi.register_global_func("ropewalk.decode", spy, override=True)
caches = [ropewalk.KVCache.create(device="cpu", **{SMALL}) for _ in range(2)]
caches[0].add(0)
with caches[0].step([0], [1]):
    for layer in range(2):
        qkv = np.full((1, 8, 16), 3, "float32")
        print(caches[0].attention(layer, qkv, attn_score_scaling_factor=1 / (layer + 1)).mean())
try:
    ropewalk.create_paged_kv_cache(device="cpu", manager="ropewalk", **{SMALL})
except ValueError as error:
    print(str(error).partition(": ")[2])
"""
    done = checkpoints.run_python("-c", script, TVM_USE_RUNTIME_LIB="1")
    refusal = 'manager is "ropewalk", but this TVM\'s cache interface is unknown'
    assert done.stdout.splitlines() == ["scale 0.25", "3.0", "scale 0.125", "3.0", refusal]
    assert done.stderr.count("interface is unknown, so TVM manages the pages") == 1


@pytest.mark.compiler
@pytest.mark.usefixtures("compile_cache")
def test_gpt_2_with_inverse_layer_scaling_on_both_managers(tmp_path):
    from ropewalk._models.source import CheckpointSource

    folder = checkpoints.save_seeded("gpt2-inverse-layer", tmp_path)
    model, tokens = CheckpointSource(folder, "cpu", None, None).load(print), list(range(3, 43))
    expected = checkpoints.reference_logits(checkpoints.reference_model(folder), tokens)

    def check(ours):
        assert is_ours(model.create_raw_cache([8])) == ours
        logits = checkpoints.logits_in_steps(model, tokens, [20, 17, 1, 1, 1])
        np.testing.assert_allclose(logits, expected, rtol=0, atol=5e-4)

    check(ours=True)
    tvm_ffi.register_global_func(FUTURE, lambda: 0)
    try:
        check(ours=False)
    finally:
        tvm_ffi.remove_global_func(FUTURE)


def one_layer_of_two():
    checked = CheckedCache("cpu", "builtins", num_layers=1)
    checked.cache.raw = ropewalk.create_paged_kv_cache(device="cpu", **SMALL)
    return checked


def test_a_model_may_leave_layers_out_of_every_step():
    checked = one_layer_of_two()
    checked.start(0, 200)
    qkv, out = (checked.tensor(np.ones((1, heads, 16))) for heads in (8, 4))
    refusal = "layer 1 has no K/V for the earlier tokens of sequence 0"
    with pytest.raises(ValueError, match=refusal), checked.cache.step([0], [1]):
        checked.cache.attention(1, qkv, sm_scale=1.0, out=out)
    assert checked.cache.length(0) == 200


def test_such_a_model_outlives_a_refused_call_an_import_and_a_missing_end():
    checked = one_layer_of_two()
    checked.start(0, 5)

    def misuse(*_):
        with pytest.raises(ValueError, match="qkv has shape"):
            builtin("attention_with_fused_qkv")(
                checked.cache.raw, 1, 1.0, *[checked.tensor([[[0]]])] * 2
            )

    checked.step({0: 2}, after_layer=misuse)
    restore(checked, *export(checked))
    checked.step({0: 2})
    drawn = checked.draw(3)
    builtin("begin_forward")(checked.cache.raw, [0], [3])
    checked.prepare(0, *checked.inputs(0, drawn), 1.0)()
    checked.extend({0: 3}, drawn)
    checked.check_everything()


@pytest.mark.parametrize("rollback", ["popn", "popn more", "commit", "ask, then popn", "late popn"])
def test_an_engine_may_roll_a_failed_step_back_as_on_tvms_cache(rollback):
    checked = CheckedCache("cpu", "builtins")
    checked.start(0, 5)
    builtin("begin_forward")(
        checked.cache.raw, [0], [2], [-1, -1] if rollback == "commit" else None
    )
    checked.prepare(0, *checked.inputs(0, checked.draw(2)), 1.0)()
    if rollback == "commit":
        checked.cache.commit({0: -1})
    elif rollback == "ask, then popn":
        assert checked.cache.length(0) == 5
        checked.pop(0, 2)
    elif rollback == "late popn":
        checked.start(1, 3)
        checked.cache.pop(0, 2)
        checked.sequences[0].keep(slice(3))
    else:
        checked.cache.pop(0, 2 + (rollback == "popn more"))
        checked.sequences[0].keep(slice(5 - (rollback == "popn more")))
    checked.check_everything()


def test_the_builtins_keep_tvms_errors_and_take_a_batch_beyond_the_reserved_size():
    checked = CheckedCache("cpu", "builtins", max_batch_size=1, page_size=4, max_total_seq_len=160)
    checked.add(*range(40))
    checked.step(dict.fromkeys(range(40), 3))
    for refused in (lambda: checked.add(0), lambda: checked.step({0: 100})):
        with pytest.raises(RuntimeError, match=r"already exists|are free"):
            refused()


def export(checked, host="cpu"):
    raw = checked.cache.raw
    metadata = json.loads(str(builtin("get_checkpoint_metadata")(raw, 0)))
    groups = [to_tvm(np.ones(g["shape"]), host, g["dtype"]) for g in metadata["groups"]]
    for layer, pages in enumerate(groups):
        builtin("export_page_group")(raw, 0, layer, pages)
    return metadata, groups


def restore(checked, metadata, groups):
    builtin("prepare_import")(checked.cache.raw, 0, json.dumps(metadata, sort_keys=True))
    for layer, pages in enumerate(groups):
        builtin("import_page_group")(checked.cache.raw, 0, layer, pages)
    builtin("finish_import")(checked.cache.raw, 0)


def scattered(device, **settings):
    """Sequence 0 on pages that do not follow one another, the last one partly filled."""
    checked = CheckedCache(device, "builtins", **settings)
    checked.add(0, 1)
    for _ in range(3):
        checked.step({0: 23, 1: 17})
    return checked


@pytest.mark.parametrize(("writer", "reader"), [("ropewalk", "tvm"), ("tvm", "ropewalk")])
def test_a_checkpoint_moves_between_the_managers(device, writer, reader):
    source = scattered(device, manager=writer, dtype="bfloat16", **ROPE)
    twin = scattered(device, manager=reader, dtype="bfloat16", **ROPE)
    (metadata, groups), (twins, twin_groups) = export(source), export(twin, device)
    assert metadata | {"ropewalk_keys_hash": 0} == twins | {"ropewalk_keys_hash": 0}
    assert str(builtin("get_layout_hash")(twin.cache.raw)) == metadata["layout_hash"]
    assert_same_bits(groups[0], twin_groups[0])
    target = CheckedCache(device, "builtins", 1, manager=reader, dtype="bfloat16", **ROPE)
    target.start(5, 40)
    restore(target, metadata, groups)
    target.sequences = {0: source.sequences[0]}
    target.check_everything()
    target.check_no_leak()


def test_a_checkpoint_of_fp8_pages(device):
    settings = {"dtype": "float16", "kv_dtype": FP8, "k_scale": 0.5}
    source, target = scattered(device, **settings), CheckedCache(device, "builtins", **settings)
    metadata, groups = export(source, device)
    assert metadata["dtype"] == FP8 and not to_numpy(groups[0])[0, -1, :, :, 5:].view("u1").any()
    restore(target, metadata, groups)
    target.sequences = {0: source.sequences[0]}
    target.check_everything()


def longrope(factor):
    factors = {"short_factor": [1] * 8, "long_factor": [factor] * 8, "factor": 2}
    return {"rope_scaling": {"type": "longrope", "original_max_position_embeddings": 8, **factors}}


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"rope_theta": 5.0}, {}, "rotary_theta is 1234.5"),
        ({"page_size": 8}, {}, "page_size is 16"),
        ({"max_total_seq_len": 32}, {}, "seq_length"),
        ({"rope_scaling": {"rope_theta": 5.0}}, {}, "another RoPE"),
        ({"layers": [{}, {"rotary_dim": 8}]}, {}, "another RoPE"),
        (longrope(2), longrope(3), "another RoPE"),
        ({"window": 8}, {}, "without MLA or windows"),
    ],
)
def test_a_checkpoint_of_other_keys_is_refused_and_clears_nothing(ours, theirs, message):
    target = CheckedCache("cpu", "builtins", **ROPE | ours)
    target.start(0, 9)
    with pytest.raises(ValueError, match=message):
        restore(target, *export(scattered("cpu", **ROPE | theirs)))
    target.check_everything()


def test_a_half_imported_sequence_cannot_be_used():
    (metadata, groups), target = export(scattered("cpu")), CheckedCache("cpu", "builtins")
    for text in ["[" * 100_000, "null", json.dumps(metadata | {"logical_pages": []})]:
        with pytest.raises(ValueError, match="prepare_import"):
            builtin("prepare_import")(target.cache.raw, 0, text)
    with pytest.raises(ValueError, match="missing group 1"):
        restore(target, metadata, groups[:1])
    with pytest.raises(ValueError, match=r"expected dense float32 of shape \[1,5,2,2,16,16\]"):
        builtin("import_page_group")(target.cache.raw, 0, 1, target.tensor(np.ones(3)))
    for use in (lambda: target.step({0: 1}), lambda: target.cache.fork(0, 1)):
        with pytest.raises(ValueError, match="half imported"):
            use()
    target.cache.remove(0)
    target.start(0, 3)
    target.check_no_leak()
