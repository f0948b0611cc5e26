"""A Relax model of your own on ropewalk's kernels. Two marked lines differ from a stock TVM model.

python examples/relax_model.py
"""

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm import kv_cache

import ropewalk

LAYERS, QO_HEADS, KV_HEADS, HEAD_DIM = 2, 4, 2, 16
HIDDEN = QO_HEADS * HEAD_DIM
TARGET = tvm.target.Target("llvm")


class Layer(nn.Module):
    def __init__(self, index):
        self.index = index
        self.qkv = nn.Linear(HIDDEN, (QO_HEADS + 2 * KV_HEADS) * HEAD_DIM, bias=False)

    def forward(self, x, cache):
        qkv = self.qkv(x).reshape(1, x.shape[0], QO_HEADS + 2 * KV_HEADS, HEAD_DIM)
        # The scale travels with each call, so it may differ on every layer.
        scale = HEAD_DIM**-0.5 / (self.index + 1)
        attended = cache.attention_with_fused_qkv(self.index, qkv, QO_HEADS, sm_scale=scale)
        return x + attended.reshape(x.shape[0], HIDDEN)


class Model(nn.Module):
    def __init__(self):
        self.layers = nn.ModuleList([Layer(index) for index in range(LAYERS)])

    def forward(self, x, cache):
        for layer in self.layers:
            x = layer(x, cache)
        return x

    def create_cache(self, batch, capacity, chunk, page_size, sliding):
        return ropewalk.relax.PagedKVCache(  # The changed line; it was kv_cache.TIRPagedKVCache(
            attn_kind="mha",
            max_batch_size=batch,
            max_total_seq_len=capacity,
            prefill_chunk_size=chunk,
            page_size=page_size,
            support_sliding_window=sliding,
            layer_partition=relax.ShapeExpr([0, LAYERS]),
            num_hidden_layers=LAYERS,
            num_attention_heads=QO_HEADS,
            num_key_value_heads=KV_HEADS,
            qk_head_dim=HEAD_DIM,
            v_head_dim=HEAD_DIM,
            mla_original_qk_head_dim=0,
            mla_original_v_head_dim=0,
            rope_mode=kv_cache.RopeMode.NORMAL,
            rope_scale=1,
            rope_theta=10000,
            rope_scaling={},
            rope_ext_factors=relax.prim_value(0),
            rotary_dim=HEAD_DIM,
            enable_disaggregation=False,
            dtype="float32",
            target=TARGET,
        )


def build():
    sizes = dict.fromkeys(["batch", "capacity", "chunk", "page_size", "sliding"], int)
    module, _ = Model().export_tvm(
        {
            "forward": {
                "x": nn.spec.Tensor(["tokens", HIDDEN], "float32"),
                "cache": nn.spec.Object(object_type=kv_cache.PagedKVCache),
                "$": {"param_mode": "packed", "effect_mode": "none"},
            },
            "create_cache": {**sizes, "$": {"param_mode": "none", "effect_mode": "none"}},
        }
    )
    pipeline = ropewalk.relax.pipeline()  # The other changed line; TVM's default serves too.
    return relax.VirtualMachine(tvm.compile(module, TARGET, relax_pipeline=pipeline), tvm.cpu())


def run(machine, weights, x):
    """Prefill all of `x` but its last row, then decode that one."""
    sizes = (tvm.runtime.ShapeTuple([size]) for size in (1, 256, 128, 16, 0))
    cache = ropewalk.KVCache(machine["create_cache"](*sizes))
    cache.add(0)
    parameters = [tvm.runtime.tensor(weight) for weight in weights]
    outputs = []
    for chunk in (x[:-1], x[-1:]):
        with cache.step([0], [len(chunk)]):
            outputs.append(machine["forward"](tvm.runtime.tensor(chunk), cache.raw, parameters))
    return np.concatenate([output.numpy() for output in outputs])


def sample():
    rng = np.random.default_rng(0)
    shape = (LAYERS, (QO_HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN)
    weights = rng.standard_normal(shape, np.float32) * HIDDEN**-0.5
    return weights, rng.standard_normal((21, HIDDEN), np.float32)


if __name__ == "__main__":
    print("The decoded token's first features:", run(build(), *sample())[-1, :4])
