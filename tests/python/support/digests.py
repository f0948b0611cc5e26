"""Digests of seeded outputs. Run as a script, it prints those of the CPU as JSON."""

import collections
import hashlib
import json
import os
import platform

import numpy as np

import layer_calls
import ropewalk
from arrays import FLOAT_TYPES, normal, to_numpy, to_torch
from attention_batch import Batch
from attention_cases import CASES, TINY_CASES
from sample_calls import sample_calls

LARGER_CASES = (
    "decode-long",
    "decode-long-float32",
    "decode-long-fp8",
    "prefill-long",
    "splits-mla",
    "splits-mla16",
    "prefill-rising-bfloat16",
    "mixed-paged-float32",
)


def back_end(device):
    """The name that digests are kept under: what, beside the inputs, decides the bits."""
    if device == "cpu":
        return f"{platform.machine()}-{ropewalk._library.info()['cpu']['instruction_set']}"
    import torch

    major, minor = torch.cuda.get_device_capability()
    if major == 9:
        return os.environ.get("ROPEWALK_CUDA_PATH") or "sm90"
    return f"sm80-on-{major}.{minor}"  # tensor cores round differently from one family to the next


def digest(tensors):
    return hashlib.sha256(b"".join(to_numpy(x).tobytes() for x in tensors)).hexdigest()[:12]


def layers(device):
    """Few enough rows to stay clear of cuBLASLt, whose bits follow its version."""
    rng = np.random.default_rng(0)
    outputs = collections.defaultdict(list)
    for dtype, activation in zip(FLOAT_TYPES, ("gelu", "silu", "gelu_tanh"), strict=True):
        x, weight = normal(rng, (20, 2056), dtype), normal(rng, (200, 2056), dtype)
        norm = layer_calls.norm_options(rng, "layer", 2056, dtype)
        fused = {"activation": activation, "gated": True, "out_dtype": "float32"}
        outputs["linear"].append(layer_calls.linear(device, x, [weight], **norm, **fused))
        outputs["norm"].append(layer_calls.normalize(device, x, **norm))
        outputs["gate"].append(layer_calls.gated_activation(device, x, None, activation))
        q, k, v = to_torch(normal(rng, (3, 2, 40, 2, 64), dtype), device)
        bias, out = to_torch(normal(rng, (40, 40), dtype), device), q.clone()
        layer_calls.function("dense_attention")(q, k, v, bias, False, False, None, *[None] * 3, out)
        outputs["dense_attention"].append(out)
    return {name: digest(tensors) for name, tensors in outputs.items()}


def compute(device):
    cases = TINY_CASES | {name: CASES[name] for name in LARGER_CASES}
    digests = {name: digest(Batch(case, device).run()) for name, case in cases.items()}
    calls = [sample_calls(dtype) for dtype in FLOAT_TYPES]
    for name in calls[0]:
        digests[name] = digest(x for typed in calls for x in typed[name].results(device))
    return {back_end(device): digests | layers(device)}


if __name__ == "__main__":
    print(json.dumps(compute("cpu")))
