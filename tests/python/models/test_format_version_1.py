"""A folder of format version 1 keeps running. Never edit this file to follow a change of ours.

The folder is written here as its description has it, with no code of the package. Its library makes
the call that every model of that version makes to get its cache.
"""

import hashlib
import json
import platform

import numpy as np
import pytest

import checkpoints
import reference
from ropewalk._cli import main

pytestmark = pytest.mark.compiler

WORDS = [f"w{index}" for index in range(16)]
SETTINGS = (
    '{"version": 1, "num_layers": 1, "attn_kind": ["mha_sliding"], "num_qo_heads": 1, '
    '"num_kv_heads": 1, "head_dim": 16, "rope_mode": "normal", "rope_theta": 100.0, '
    '"rope_scale": 1, "rotary_dim": 16, "rope_scaling": {"rope_type": "linear", "factor": 2.0}, '
    '"layer_sliding_window_size": 5, "v_head_dim": 16}'
)
# Each token's query, key and value. What attention gives is taken for the logits.
TABLE = np.random.default_rng(3).standard_normal((16, 3, 16), np.float32)


def write_library(path):
    import tvm
    from tvm import relax, tirx

    builder = relax.BlockBuilder()
    sizes = [tirx.Var(f"size{index}", "int64") for index in range(5)]
    shapes = [relax.Var(size.name, relax.ShapeType([size])) for size in sizes]
    with builder.function("create_kv_cache", shapes):
        create = relax.call_pure_packed(
            "ropewalk.create_paged_kv_cache",
            relax.ShapeExpr(sizes),
            relax.ShapeExpr([0, 1]),
            tvm.ir.StringImm(SETTINGS),
            relax.op.zeros((), "float32"),
            relax.prim_value(0),
            ty_args=relax.AnyType(),
        )
        builder.emit_func_output(builder.emit(create))

    num_tokens = tirx.Var("num_tokens", "int64")
    tokens = relax.Var("tokens", relax.TensorType([num_tokens], "int32"))
    rows = relax.Var("rows", relax.TensorType([tirx.Var("num_rows", "int64")], "int32"))
    cache = relax.Var("cache", relax.AnyType())
    weights = relax.Var("weights", relax.TupleType([relax.TensorType(TABLE.shape, "float32")]))
    with builder.function("forward", [tokens, rows, cache, weights]):
        qkv = builder.emit(relax.op.take(weights[0], tokens, axis=0))
        attend = relax.call_dps_packed(
            "vm.builtin.attention_kv_cache_attention_with_fused_qkv",
            [cache, relax.prim_value(0), relax.prim_value(1.0), qkv],
            relax.TensorType([num_tokens, 1, 16], "float32"),
        )
        logits = relax.op.squeeze(relax.op.take(builder.emit(attend), rows, axis=0), axis=1)
        builder.emit_func_output(builder.emit(logits))
    tvm.compile(builder.get(), "llvm").export_library(str(path))


def write_folder(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    write_library(folder / "model.so")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "weights-0000.bin").write_bytes(TABLE.tobytes())
    (folder / "tensor-cache.json").write_text(
        '{"records": [{"dataPath": "weights-0000.bin", "format": "raw-shard", "nbytes": 3072, '
        '"records": [{"name": "table", "shape": [16, 3, 16], "dtype": "float32", "format": "raw", '
        '"nbytes": 3072, "byteOffset": 0}]}]}'
    )
    manifest = {
        "format_version": 1,
        "device": "cpu",
        "arch": checkpoints.PLAINEST_ARCH,
        "dtype": "float32",
        "vocab_size": 16,
        "context_length": 64,
        "eos_token_ids": [],
        "machine": platform.machine(),
        "tvm_version": "0.27.0",
        "library_sha256": hashlib.sha256((folder / "model.so").read_bytes()).hexdigest(),
        "parameters": ["table"],
    }
    (folder / "ropewalk-model.json").write_text(json.dumps(manifest))


def next_token(tokens):
    q, k, v = np.split(TABLE[tokens], 3, axis=1)
    positions = np.arange(len(tokens)) / 2
    q, k = (reference.rope(x, positions, theta=100.0) for x in (q, k))
    return int(reference.attention(q, k, v, causal=True, sm_scale=1.0, window=5).out[-1].argmax())


def test_it_generates(tmp_path, capfd):
    write_folder(tmp_path)
    tokens = [3, 1, 4, 1, 5, 9, 2, 6]
    prompt = " ".join(WORDS[token] for token in tokens)
    for _ in range(24):
        tokens.append(next_token(tokens))
    assert len(set(tokens[8:])) > 3
    assert main(["generate", str(tmp_path), prompt, "--json", "--max-new-tokens", "24"]) == 0
    assert json.loads(capfd.readouterr().out)["token_ids"] == tokens[8:]
