"""ropewalk.relax: small compiled models whose only work is to call the cache."""

import contextlib
import inspect
import logging
from types import SimpleNamespace

import numpy as np
import pytest
from tvm_ffi import Shape

import reference
import ropewalk
from arrays import FP8, normal, to_tvm
from cache_model import SMALL, CheckedCache, is_ours

pytestmark = pytest.mark.compiler

SIZES = ["max_batch_size", "max_total_seq_len", "prefill_chunk_size", "page_size"]
SIZES_AND_FLAG = [*SIZES, "support_sliding_window"]


@pytest.fixture
def t():
    """TVM's compiler, imported late because some hosts lack it."""
    import tvm
    from tvm import relax
    from tvm.relax.frontend import nn
    from tvm.relax.frontend.nn.llm import kv_cache

    return SimpleNamespace(tvm=tvm, relax=relax, nn=nn, kv_cache=kv_cache)


def keywords(t, **changes):
    """As MLC's compile pass spells them: a DataType, a plain int for the mode, 0 for no factors."""
    return {
        "attn_kind": "mha",
        "layer_partition": t.relax.ShapeExpr([0, 2]),
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "qk_head_dim": 16,
        "v_head_dim": 16,
        "mla_original_qk_head_dim": 0,
        "mla_original_v_head_dim": 0,
        "rope_mode": 1,
        "rope_scale": 1,
        "rope_theta": 10000,
        "rope_scaling": {},
        "rope_ext_factors": 0,
        "rotary_dim": 16,
        "enable_disaggregation": False,
        "dtype": t.tvm.DataType("float32"),
        "target": t.tvm.target.Target("llvm"),
    } | changes


def export(t, make_cache, argument_type=None, dtype="float32", **functions):
    """Each function is a method, whose last argument is the cache, and its inputs' row shapes."""

    def create(
        self,
        max_batch_size,
        max_total_seq_len,
        prefill_chunk_size,
        page_size,
        support_sliding_window,
    ):
        sizes = max_batch_size, max_total_seq_len, prefill_chunk_size, page_size
        return make_cache(
            **dict(zip(SIZES_AND_FLAG, (*sizes, support_sliding_window), strict=True))
        )

    modes = {"$": {"param_mode": "none", "effect_mode": "none"}}
    spec = {"create": dict.fromkeys(SIZES_AND_FLAG, int) | modes}
    for name, (_, shapes) in functions.items():
        inputs = {x: t.nn.spec.Tensor([1, "n", *row], dtype) for x, row in shapes.items()}
        cache = t.nn.spec.Object(object_type=argument_type or ropewalk.relax.PagedKVCache)
        spec[name] = inputs | {"cache": cache} | modes
    methods = {name: method for name, (method, _) in functions.items()}
    model = type("Model", (t.nn.Module,), {"create": create, **methods})()
    return model.export_tvm(spec)[0]


def ours(t, **changes):
    return lambda **sizes: ropewalk.relax.PagedKVCache(**sizes, **keywords(t, **changes))


def load(t, module, device):
    place = t.tvm.device(device)
    if device == "cpu":
        return t.relax.VirtualMachine(t.tvm.compile(module, "llvm"), place)
    target = t.tvm.target.Target.from_device(place)
    executable = t.tvm.compile(module, target, relax_pipeline=t.relax.get_default_pipeline(target))
    return t.relax.VirtualMachine(executable, place)


def checked_cache(vm, device, route="handle", **settings):
    sizes = [Shape([(SMALL | settings).get(name, 0)]) for name in SIZES_AND_FLAG]
    return CheckedCache(device, route, raw=vm["create"](*sizes), **settings)


def call(vm, name, checked, *inputs):
    results = vm[name](*(checked.tensor(x[None]) for x in inputs), checked.cache.raw)
    return results.numpy()[0] if hasattr(results, "numpy") else [x.numpy()[0] for x in results]


def test_the_constructor_and_methods_are_tvms(t):
    stock = inspect.signature(t.kv_cache.TIRPagedKVCache.__init__).parameters
    own = inspect.signature(ropewalk.relax.PagedKVCache.__init__).parameters
    assert [(p.name, p.kind, p.default) for p in stock.values()] == [
        (p.name, p.kind, p.default) for p in list(own.values())[: len(stock)]
    ]
    for name, method in inspect.getmembers(t.kv_cache.TIRPagedKVCache, inspect.isfunction):
        names = list(inspect.signature(method).parameters)
        own = list(inspect.signature(getattr(ropewalk.relax.PagedKVCache, name)).parameters)
        assert own[: len(names)] == names


@pytest.mark.parametrize("through_use", [False, True])
def test_each_layer_has_its_own_scale(t, device, through_use):
    def attend(self, qkv, cache):
        return (
            cache.attention_with_fused_qkv(0, qkv, 4, t.tvm.tirx.const(0.25, "float64")),
            cache.attention_with_fused_qkv(1, qkv, 4, attn_score_scaling_factor=0.5),
        )

    with ropewalk.relax.use() if through_use else contextlib.nullcontext():
        argument_type = t.kv_cache.PagedKVCache if through_use else None
        module = export(t, ours(t), argument_type, attend=(attend, {"qkv": (8, 16)}))
    assert not any(isinstance(f, t.tvm.tirx.PrimFunc) for f in module.functions.values())
    vm = load(t, module, device)
    checked = checked_cache(vm, device, rope_mode="normal", page_size=32)
    checked.add(0)
    for length in [40, 7, 1]:
        qkv = normal(checked.rng, (length, 8, 16), "float32")

        def compare(layer, q, k, v, expected, qkv=qkv):
            checked.assert_close(call(vm, "attend", checked, qkv)[layer], expected, [len(q)])

        checked.step({0: length}, np.stack([qkv, qkv]), after_layer=compare)


@pytest.mark.parametrize("unused", [-1, 0])
def test_a_model_without_rope_may_pass_placeholders(t, device, unused):
    """MLC's GPT-2 passes -1."""
    rope = {"rope_mode": 0, "rope_scale": unused, "rope_theta": unused, "rotary_dim": unused}
    checked = checked_cache(load(t, export(t, ours(t, target="llvm", **rope)), device), device)
    checked.start(0, 20)
    checked.check_everything()


def test_the_extra_keywords_and_run_time_sizes_arrive(t, device):
    extra = {
        "attn_kind": ["mha_sliding", "mha"],
        "layer_sliding_window_size": 6,
        "soft_cap": 0.9,
        "sliding_rope_theta": 20.0,
        "sliding_rope_scale": 2.0,
        "rotary_dim": 8,
        "rope_scaling": {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 8},
        "rope_scaling_length": 50,
    }
    vm = load(t, export(t, ours(t, **extra)), device)
    checked = checked_cache(
        vm, device, rope_mode="normal", page_size=5, max_total_seq_len=100, **extra
    )
    assert checked.total_pages == 21
    checked.start(0, 30)
    checked.check_everything()


@pytest.mark.parametrize("fp8", [False, True])
def test_layers_with_their_own_shapes_and_sinks(t, device, fp8):
    sinks = np.linspace(-1, 2, 4, dtype="float32")

    def attend(self, wide, narrow, cache):
        logits = t.nn.Tensor.from_const(sinks)
        return (
            cache.attention_with_fused_qkv(0, wide, 4, sinks=logits),
            cache.attention_with_fused_qkv(1, narrow, 2, 0.25 / 2),
        )

    narrow = {"num_qo_heads": 2, "num_kv_heads": 1, "head_dim": 8, "rotary_dim": 8, "chunk": 7}
    layers = [{"window": 5}, narrow | {"attn_score_scaling_factor": 2**0.5}]
    # Only unrotated keys round to FP8 exactly as the reference does.
    mode = t.kv_cache.RopeMode.NONE if fp8 else t.kv_cache.RopeMode.NORMAL
    modes = [layer | {"rope_mode": mode} for layer in layers]
    types = {"dtype": "float16", "kv_dtype": FP8, "v_scale": 0.5} if fp8 else {"dtype": "float32"}
    make_cache = ours(t, rope_mode=0, layers=modes, free_sliding_pages=True, **types)
    function = attend, {"wide": (8, 16), "narrow": (4, 8)}
    vm = load(t, export(t, make_cache, dtype=types["dtype"], attend=function), device)
    checked = checked_cache(vm, device, rope_mode=mode.name.lower(), layers=layers, **types)
    checked.add(0)
    for length in [60, 7, 1]:
        drawn = checked.draw(length)
        inputs = [checked.inputs(layer, drawn) for layer in range(2)]
        with checked.cache.step([0], [length]):
            outputs = call(vm, "attend", checked, *(np.concatenate(x, axis=1) for x in inputs))
        checked.extend({0: length}, drawn)
        for layer, (out, logits) in enumerate(zip(outputs, [sinks, None], strict=True)):
            scale = 0.25 / (layer + 1)
            expected = checked.expected(layer, [0], [length], inputs[layer][0], scale, sinks=logits)
            checked.assert_close(out, expected, [length])
    with pytest.raises(ValueError, match="has freed"):
        checked.pop(0, 50)


def test_the_heads_norm_is_part_of_the_caches_call(t, device):
    weights = np.linspace(-1, 1, 32, dtype="float32").reshape(2, 16)

    def attend(self, qkv, cache):
        norm = ropewalk.QKNorm(*map(t.nn.Tensor.from_const, weights), 1e-3, 1)
        bare = ropewalk.QKNorm(None, None, normalize_v=True)
        return [
            cache.attention_with_fused_qkv(layer, qkv, 4, qk_norm=each)
            for layer, each in enumerate([norm, bare])
        ]

    module = export(t, ours(t), attend=(attend, {"qkv": (8, 16)}))
    assert not any(isinstance(f, t.tvm.tirx.PrimFunc) for f in module.functions.values())
    vm = load(t, module, device)
    checked = checked_cache(vm, device, rope_mode="normal")
    checked.add(0)
    for length in [20, 1]:
        qkv = normal(checked.rng, (length, 8, 16), "float32")
        with checked.cache.step([0], [length]):
            outputs = call(vm, "attend", checked, qkv)
        normed = np.stack([qkv, reference.rms_norm(qkv)])
        for heads, weight in zip([slice(4), slice(4, 6)], weights, strict=True):
            normed[0, :, heads] = reference.rms_norm(qkv[:, heads], weight, 1e-3, 1)
        drawn = checked.draw(length, normed)
        checked.extend({0: length}, drawn)
        for layer, out in enumerate(outputs):
            expected = checked.expected(layer, [0], [length], drawn[0][layer], 0.25)
            checked.assert_close(out, expected, [length])


@pytest.mark.parametrize(
    "settings",
    [{"manager": "tvm"}, {"kv_dtype": "float8_e4m3fn", "dtype": "float16", "k_scale": 2}],
)
def test_the_manager_and_fp8_pages_arrive(t, device, settings):
    vm = load(t, export(t, ours(t, rope_mode=0, **settings)), device)
    checked = checked_cache(vm, device, **settings)
    assert is_ours(checked.cache.raw) == ("manager" not in settings)
    checked.start(0, 30)


@pytest.mark.parametrize(("theta", "sliding_theta"), [(1e6, 1e4), (5e5, 5e5)])
def test_use_gives_only_gemma_3_tvms_theta_for_sliding_layers(t, theta, sliding_theta):
    given = {"attn_kind": ["mha_sliding"] * 2, "rope_theta": theta}
    with ropewalk.relax.use():
        module = export(t, lambda **s: t.kv_cache.TIRPagedKVCache(**s, **keywords(t, **given)))
    settings = {"rope_mode": "normal", "layer_sliding_window_size": 1024, **given}
    vm = load(t, module, "cpu")
    checked_cache(vm, "cpu", sliding_rope_theta=sliding_theta, **settings).start(0, 30)


@pytest.mark.parametrize("capacity", [64, 512])
@pytest.mark.parametrize("windows", [False, True])
def test_longrope_takes_tvms_factor_tensor(t, device, capacity, windows):
    long, short = np.linspace(2, 9, 8, dtype="float32"), np.linspace(1, 2, 8, dtype="float32")
    scaling = {
        "rope_type": "longrope",
        "max_position_embeddings": 1024,
        "original_max_position_embeddings": 64,
    }
    factors = t.relax.const(np.concatenate([long, short]))
    vm = load(t, export(t, ours(t, rope_scaling=scaling, rope_ext_factors=factors)), device)
    checked = checked_cache(
        vm,
        device,
        rope_mode="normal",
        max_total_seq_len=capacity,
        support_sliding_window=windows,
        rope_scaling=scaling | {"long_factor": long, "short_factor": short},
    )
    checked.start(0, 30)
    checked.check_everything()


def test_yarn_with_tvms_own_key(t, device):
    scaling = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    given = scaling | {"beta_fast": 32, "beta_slow": 1, "inv_theta_log_scale": 0.054}
    vm = load(t, export(t, ours(t, rope_scaling=given)), device)
    checked_cache(vm, device, rope_mode="normal", rope_scaling=scaling).start(0, 30)


@pytest.mark.parametrize("through_use", [False, True])
def test_calls_without_split_rotary_know_their_layer(t, device, through_use):
    def attend(self, q, k, v, cache):
        shared = cache.attention_with_shared_kv(0, q, k, v, 0.25)
        return shared, *cache.self_attention(0, q, k, v, 0.25)

    settings = {"attn_kind": ["mha_sliding", "mha"], "layer_sliding_window_size": 4}
    function = attend, {"q": (4, 16), "k": (2, 16), "v": (2, 16)}
    make_cache = ours(t, rope_mode=0, **settings)
    if through_use:
        with ropewalk.relax.use():
            module = export(t, make_cache, t.kv_cache.PagedKVCache, attend=function)
    else:
        module = export(t, make_cache, attend=function)
    vm = load(t, module, device)
    checked = checked_cache(vm, device, **settings)

    def compare(layer, q, k, v, expected):
        if layer == 0:
            shared, out, lse = call(vm, "attend", checked, q, k, v)
            checked.assert_close(shared, expected, [len(q)])
            checked.assert_close(out, checked.expected(0, [0], [len(q)], q, 0.25, "new"), [], lse)

    checked.add(0)
    for length in [9, 9, 1]:
        checked.step({0: length}, after_layer=compare)


def test_mla_decode(t, device):
    def decode(self, q, kv, cache):
        cache = cache.append_mla_kv(0, kv)
        assert isinstance(cache, ropewalk.relax.PagedKVCache)
        out, lse = cache.cross_attention(0, q, 512, 0.1)
        return cache.merge_attn_output_inplace(out, lse, out * 3, lse + 1)

    sizes = {"qk_head_dim": 576, "v_head_dim": 512, "rotary_dim": 576, "num_key_value_heads": 1}
    originals = {"mla_original_qk_head_dim": 192, "mla_original_v_head_dim": 128}
    one_layer = {"num_hidden_layers": 1, "layer_partition": t.relax.ShapeExpr([0, 1])}
    make_cache = ours(t, attn_kind="mla", rope_mode=0, **sizes, **originals, **one_layer)
    vm = load(t, export(t, make_cache, decode=(decode, {"q": (4, 576), "kv": (1, 576)})), device)
    cache = ropewalk.KVCache(vm["create"](*(Shape([n]) for n in (1, 64, 16, 16, 0))))
    cache.add(0)
    q = to_tvm(np.zeros((1, 1, 4, 576)), device, "float32")
    for value in [1.0, 2.0, 6.0]:
        with cache.step([0], [1]):
            kv = to_tvm(np.full((1, 1, 1, 576), value), device, "float32")
            out, lse = vm["decode"](q, kv, cache.raw)
    # The mean of the values, 3, merged with a 9 of twice the weight.
    np.testing.assert_allclose(out.numpy(), np.full((1, 1, 4, 512), 7), rtol=1e-6)
    np.testing.assert_allclose(lse.numpy(), np.log2(9), rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_theta": -1}, "rope_theta is -1"),
        ({"qk_head_dim": 20}, "head_dim is 20"),
        ({"rope_scaling": {"rope_type": "magic"}}, "magic"),
        ({"enable_disaggregation": True}, "enable_disaggregation"),
        ({"layers": [{}, {"window": 0}]}, r"in layers\[1\], window is 0"),
        ({"manager": "tvm", "chunk": 4}, "cannot serve"),
        ({"attn_kind": ["mha"]}, "one for each of the 2 layers"),
    ],
)
def test_bad_settings_fail_when_the_model_is_built(t, changes, message):
    with pytest.raises(ValueError, match=rf"ropewalk\.relax\.PagedKVCache: .*{message}"):
        export(t, ours(t, **changes))


def test_two_scales_are_refused(t):
    def attend(self, qkv, cache):
        return cache.attention_with_fused_qkv(0, qkv, 4, 0.25, attn_score_scaling_factor=2.0)

    with pytest.raises(ValueError, match="both sm_scale and attn_score_scaling_factor"):
        export(t, ours(t), attend=(attend, {"qkv": (8, 16)}))


def test_no_call_of_ours_is_captured_in_a_cuda_graph(t):
    def attend(self, q, cache):
        out, _ = cache.cross_attention(0, (q + 1) * 2, 16, 0.1)
        return (out + 1) * 2

    def create(self):
        return ours(t)(**dict(zip(SIZES_AND_FLAG, [1, 64, 16, 16, 0], strict=True)))

    modes = {"$": {"param_mode": "none", "effect_mode": "none"}}
    inputs = {
        "q": t.nn.spec.Tensor([1, 1, 4, 16], "float32"),
        "cache": t.nn.spec.Object(object_type=ropewalk.relax.PagedKVCache),
    }
    model = type("Model", (t.nn.Module,), {"attend": attend, "create": create})()
    module = model.export_tvm({"attend": inputs | modes, "create": modes})[0]
    passes = "LegalizeOps ToNonDataflow RemovePurityChecking CallTIRRewrite StaticPlanBlockMemory"
    with t.tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        for name in [*passes.split(), "RewriteCUDAGraph"]:
            module = getattr(t.relax.transform, name)()(module)
    scripts = {name.name_hint: function.script() for name, function in module.functions.items()}
    assert any("capture" in name for name in scripts)
    assert {name for name, text in scripts.items() if "ropewalk." in text} == {"attend", "create"}


def add_cache_function_as_mlc_does(t, class_name):
    """A compile pass that looks the class up late, passes keywords and reads `extern_mods`."""
    sizes = {name: t.tvm.tirx.Var(name, "int64") for name in SIZES_AND_FLAG}
    inputs = [t.relax.Var(f"{name}_", t.relax.ShapeType([size])) for name, size in sizes.items()]
    builder = t.relax.BlockBuilder()
    with builder.function("create", inputs):
        cache = getattr(t.kv_cache, class_name)(**sizes, **keywords(t))
        builder.emit_func_output(cache._expr)
    assert cache.extern_mods == []
    return builder.finalize(), cache


@pytest.mark.parametrize("class_name", ["TIRPagedKVCache", "FlashInferPagedKVCache"])
def test_use_gives_mlcs_pass_our_cache(t, device, class_name, caplog):
    with caplog.at_level(logging.INFO, "ropewalk.relax"), ropewalk.relax.use():
        module, cache = add_cache_function_as_mlc_does(t, class_name)
    assert isinstance(cache, ropewalk.relax.PagedKVCache)
    assert class_name in caplog.text
    checked = checked_cache(load(t, module, device), device, rope_mode="normal")
    checked.start(0, 20)
    checked.check_everything()


def test_use_reaches_earlier_imports_and_subclasses_and_then_ends(t):
    stock = t.kv_cache.TIRPagedKVCache
    before = [dict(vars(cls)) for cls in stock.__mro__[:2]]

    class Subclass(stock):
        pass

    with pytest.raises(KeyError), ropewalk.relax.use():
        with ropewalk.relax.use():
            pass
        for cls in (stock, Subclass):
            module = export(t, lambda cls=cls, **sizes: cls(**sizes, **keywords(t)))
            assert "ropewalk.create_paged_kv_cache" in module.script()
        raise KeyError
    assert [dict(vars(cls)) for cls in stock.__mro__[:2]] == before
