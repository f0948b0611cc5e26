"""Checkpoints for the model tests, seeded or real, and what transformers computes from them."""

import json
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

PLAINEST_ARCH = platform.machine().replace("x86_64", "x86-64")
VOCAB_SIZE = 259  # The 256 bytes and 3 more, so that the head is no whole number of tiles.
_SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 160,
}
_GQA = {**_SHAPE, "num_key_value_heads": 2}
_GPT2 = {"n_embd": 96, "n_inner": 136, "n_layer": 3, "n_head": 4, "n_positions": 160}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
_LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 96,
    "short_factor": [1 + index / 4 for index in range(12)],
    "long_factor": [4.0 + index for index in range(12)],
}
_GEMMA3 = {
    **_GQA,
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": 12,
    "sliding_window_pattern": 2,
    "rope_theta": 3e4,
    "rope_local_base_freq": 200.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "final_logit_softcapping": 5.0,
}

# name: (model_type, settings)
SEEDED = {
    "gpt2-inverse-layer": ("gpt2", {**_GPT2, "scale_attn_by_inverse_layer_idx": True}),
    "gpt2-unscaled": (
        "gpt2",
        {
            **_GPT2,
            "scale_attn_weights": False,
            "activation_function": "relu",
            "tie_word_embeddings": False,
        },
    ),
    "llama3": (
        "llama",
        {
            **_GQA,
            "head_dim": 16,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": _LLAMA3,
        },
    ),
    "llama-longrope": ("llama", {**_GQA, "rope_parameters": _LONGROPE}),
    "mistral-window": (
        "mistral",
        {**_GQA, "sliding_window": 12, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "qwen2-yarn": (
        "qwen2",
        {
            **_GQA,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 20,
            "max_window_layers": 1,
            "rope_parameters": _YARN,
        },
    ),
    "qwen3": ("qwen3", {**_GQA, "head_dim": 32, "attention_bias": True, "rope_parameters": _YARN}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "neox-sequential": (
        "gpt_neox",
        {**_SHAPE, "use_parallel_residual": False, "attention_bias": False, "rotary_pct": 0.5},
    ),
    "command-r": ("cohere", _SHAPE),
    "command-r-plus": ("cohere", {**_GQA, "use_qk_norm": True, "logit_scale": 0.8}),
    "command-r-yarn": (
        "cohere",
        {**_GQA, "use_qk_norm": True, "attention_bias": True, "rope_parameters": _YARN},
    ),
}


def save_seeded(name, folder, dtype="float32", **save_options):
    """Weights large enough that attention is sharp and every bias and norm matters."""
    import torch
    import transformers

    model_type, settings = SEEDED[name]
    no_special_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=VOCAB_SIZE, **no_special_tokens, **json.loads(json.dumps(settings))
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    rng = np.random.default_rng(0)
    for key, parameter in model.named_parameters():
        is_gain = key.endswith("weight") and ("norm" in key or "ln_" in key)
        values = rng.normal(float(is_gain and model_type != "gemma3_text"), 0.15, parameter.shape)
        parameter.data = torch.from_numpy(values).float()
    model.to(getattr(torch, dtype)).save_pretrained(folder, **save_options)
    save_byte_tokenizer(folder)
    return folder


def save_byte_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def real(name):
    """A published checkpoint's folder. The test is skipped if it can be had in no way."""
    from ropewalk._models.errors import UserError
    from ropewalk._models.hub import find_model

    try:
        return find_model(name, print)
    except UserError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))


def reference_model(folder, dtype="float32"):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    return model.requires_grad_(False)


def reference_logits(model, tokens):
    import torch

    return model(torch.tensor([list(tokens)])).logits[0].double().numpy()


def reference_greedy(model, prompt, count):
    import torch

    ids = torch.tensor([list(prompt)])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def logits_in_steps(model, tokens, lengths):
    """Our logits for every token, fed in steps of these lengths."""
    import ropewalk

    assert sum(lengths) == len(tokens)
    cache = ropewalk.KVCache(model.create_raw_cache([len(tokens)]))
    cache.add(0)
    logits = []
    for piece in np.split(np.asarray(tokens), np.cumsum(lengths)[:-1]):
        with cache.step([0], [len(piece)]):
            logits.append(model.forward(piece, range(len(piece)), cache.raw).numpy())
    return np.concatenate(logits)


def greedy(model, prompts, count, **options):
    outputs = [[] for _ in prompts]
    for tokens in model.generate(prompts, count, **options):
        for index, token in tokens.items():
            outputs[index].append(token)
    return outputs


def run_python(*arguments, check=True, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stderr
    return done
