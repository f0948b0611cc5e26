"""Tensor parallelism on TVM's Disco: each worker process attends with its share of the heads.

    python examples/disco_workers.py

On GPUs a model joins the shares with NCCL. TVM has no collectives for the CPU, so here the
controller hands out the inputs and collects the outputs.
"""

import ctypes
import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import tvm_ffi  # noqa: F401 (loads a library that the next one needs)

# In the wheel, `tvm.runtime.disco` is None unless this library is loaded before `import tvm`.
TVM_FOLDER = Path(importlib.util.find_spec("tvm").origin).parent
ctypes.CDLL(str(TVM_FOLDER / "lib" / "libtvm_runtime_extra.so"))

import tvm  # noqa: E402
from tvm import relax  # noqa: E402
from tvm.relax.frontend import nn  # noqa: E402
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode  # noqa: E402
from tvm.runtime import ShapeTuple, disco  # noqa: E402

import ropewalk  # noqa: E402

QO_HEADS, KV_HEADS, HEAD_DIM = 8, 4, 32
STEPS = (19, 6, 1)  # A prefill, a second chunk and a decode step.


class AttentionShard(nn.Module):
    def __init__(self, workers):
        self.qo_heads, self.kv_heads = QO_HEADS // workers, KV_HEADS // workers

    def attend(self, qkv, cache):
        return cache.attention_with_fused_qkv(0, qkv, self.qo_heads, attn_score_scaling_factor=1.0)

    def create_cache(self):
        return ropewalk.relax.PagedKVCache(
            attn_kind="mha",
            max_batch_size=1,
            max_total_seq_len=64,
            prefill_chunk_size=32,
            page_size=16,
            support_sliding_window=0,
            layer_partition=relax.ShapeExpr([0, 1]),
            num_hidden_layers=1,
            num_attention_heads=self.qo_heads,  # This worker's share, as for TVM's own cache.
            num_key_value_heads=self.kv_heads,
            qk_head_dim=HEAD_DIM,
            v_head_dim=HEAD_DIM,
            mla_original_qk_head_dim=0,
            mla_original_v_head_dim=0,
            rope_mode=RopeMode.NORMAL,
            rope_scale=1,
            rope_theta=10000,
            rope_scaling={},
            rope_ext_factors=None,
            rotary_dim=HEAD_DIM,
            enable_disaggregation=False,
            dtype="float32",
            target=None,
        )

    def export_library(self, path):
        qkv = nn.spec.Tensor([1, "tokens", self.qo_heads + 2 * self.kv_heads, HEAD_DIM], "float32")
        cache = nn.spec.Object(object_type=ropewalk.relax.PagedKVCache)
        module, _ = self.export_tvm({"attend": {"qkv": qkv, "cache": cache}, "create_cache": {}})
        tvm.compile(module, "llvm").export_library(path)


def attend(workers, q, k, v):
    """Causal attention over `[tokens, heads, head_dim]`, fed to the workers in `STEPS`."""
    # Worker 0 lives in this process. The others import tvm, which loads the installed ropewalk.
    session = disco.ProcessSession(workers)
    with tempfile.TemporaryDirectory() as folder:
        AttentionShard(workers).export_library(f"{folder}/shard.so")
        model = session.load_vm_module(f"{folder}/shard.so", tvm.cpu())
        cache = model["create_cache"]()

        def builtin(name, *arguments):
            session.get_global_func(f"vm.builtin.kv_state_{name}")(cache, *arguments)

        # Worker i gets the i-th part of the query heads, of the key heads and of the value heads.
        shares = zip(*(np.split(x, workers, axis=1) for x in (q, k, v)), strict=True)
        fused = [np.concatenate(share, axis=1)[None] for share in shares]
        builtin("add_sequence", 0)
        outputs, start = [], 0
        for length in STEPS:
            qkv = session.empty((1, length, *fused[0].shape[2:]), "float32", tvm.cpu())
            for worker in range(workers):
                qkv.debug_copy_from(worker, fused[worker][:, start : start + length])
            builtin("begin_forward", ShapeTuple([0]), ShapeTuple([length]))
            output = model["attend"](qkv, cache)
            builtin("end_forward")
            parts = [output.debug_get_from_remote(worker).numpy()[0] for worker in range(workers)]
            outputs.append(np.concatenate(parts, axis=1))
            start += length
    session.shutdown()
    return np.concatenate(outputs)


def sample():
    rng = np.random.default_rng(0)
    heads = (QO_HEADS, KV_HEADS, KV_HEADS)
    return [rng.standard_normal((sum(STEPS), count, HEAD_DIM), np.float32) for count in heads]


if __name__ == "__main__":
    difference = abs(attend(2, *sample()) - attend(1, *sample())).max()
    print(f"Two workers against one: the largest difference is {difference}")
    raise SystemExit(0 if difference < 1e-5 else 1)
