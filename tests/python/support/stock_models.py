"""Models that name only TVM's cache, built as MLC-LLM builds its own."""

import numpy as np
import tvm
from tvm_ffi import Shape

from cache_model import SMALL

SIZES = (
    "max_batch_size",
    "max_total_seq_len",
    "prefill_chunk_size",
    "page_size",
    "support_sliding_window",
)


def with_cache_creation(module, layers=1, **changes):
    """Adds the function that makes the cache, by keywords and with ints for enums."""
    from tvm import relax
    from tvm.relax.frontend.nn.llm import kv_cache

    sizes = {name: tvm.tirx.Var(name, "int64") for name in SIZES}
    parameters = [relax.Var(f"{name}_", relax.ShapeType([size])) for name, size in sizes.items()]
    keywords = {
        "attn_kind": "mha",
        "layer_partition": relax.ShapeExpr([0, layers]),
        "num_hidden_layers": layers,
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
        "rope_ext_factors": relax.prim_value(0),
        "rotary_dim": 16,
        "enable_disaggregation": False,
        "dtype": tvm.DataType("float32"),
        "target": tvm.target.Target("llvm"),
    }
    builder = relax.BlockBuilder(module)
    with builder.function("create_tir_paged_kv_cache", parameters):
        cache = kv_cache.TIRPagedKVCache(**sizes, **keywords | changes)
        builder.emit_func_output(cache._expr)
    return builder.finalize().with_attr("external_mods", list(cache.extern_mods))


def create_cache(executable, **sizes):
    machine = tvm.relax.VirtualMachine(executable, tvm.cpu())
    shapes = (Shape([(SMALL | sizes).get(name, 0)]) for name in SIZES)
    return machine["create_tir_paged_kv_cache"](*shapes)


def creation_arguments(device, **settings):
    """What a compiled library gives TVM's builtin. Of its kernels, only `split_rotary` is real."""
    from tvm.relax.frontend.nn.llm.position_embedding import llama_rope_with_position_map
    from tvm.s_tir import dlight

    s = SMALL | {"rope_theta": 1e4, "rope_scale": 1.0, "rope_mode": "normal"} | settings
    heads, dim, dtype = (s["num_qo_heads"], s["num_kv_heads"]), s["head_dim"], s["dtype"]
    rope = s["rope_theta"], s["rope_scale"]
    kernel = llama_rope_with_position_map(
        *rope, dim, *heads, dtype, s.get("rope_scaling", {}), s.get("rotary_dim")
    )
    module = tvm.IRModule({"split": kernel.with_attr("global_symbol", "split")})
    place = tvm.device(device)
    with tvm.target.Target.from_device(place) if device == "cuda" else tvm.target.Target("llvm"):
        if device == "cuda":
            module = dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())(module)
        split_rotary = tvm.compile(module, tvm.target.Target.current())["split"]

    def unused(*arguments):
        raise AssertionError("one of the library's own kernels ran")

    kinds = s.get("attn_kind", ["mha"] * s["num_layers"])
    window = s.get("layer_sliding_window_size")  # TVM 0.26 has no place for it.
    return [
        Shape([*(s.get(name, 0) for name in SIZES), *([window] if window else [])]),
        Shape([0, s["num_layers"]]),
        *(*heads, dim, dim),
        Shape([{"mha": 0, "mha_sliding": 3}[kind] for kind in kinds]),
        False,
        ["none", "normal", "inline"].index(s["rope_mode"]),
        *(rope[1], rope[0], 0),
        tvm.runtime.tensor(np.zeros((), dtype), place),
        *(unused, unused, *[["tirx", unused]] * 7, [], [unused]),
        *(split_rotary, unused, unused, unused),
    ]
