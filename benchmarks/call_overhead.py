"""Host microseconds of an eager call on tiny PyTorch tensors, beside the bare global function."""

import argparse
import json
import timeit

import torch
import tvm_ffi

import ropewalk

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def calls(device):
    """For each row, our function and the same work through the global function."""
    q, k, v, out = torch.zeros(4, 1, 1, 8, dtype=torch.float16, device=device)
    k_buffer, v_buffer = torch.zeros(2, 1, 8, dtype=torch.float16, device=device)
    pages = torch.zeros(1, 2, 1, 16, 8, dtype=torch.float16, device=device)
    starts = torch.tensor([0, 1], device=device)
    zero, one = starts[:1], starts[1:]
    table = torch.from_numpy(ropewalk.cos_sin_cache(8, 1)).to(device)
    write = ropewalk.FusedSetKVBufferArg(v, k_buffer, v_buffer, None, None, zero)
    text, empty = json.dumps(LLAMA3), torch.empty_like
    rotary, fused, in_place, rope, paged = (
        tvm_ffi.get_global_func(f"ropewalk.{name}")
        for name in (
            "rotary_embedding",
            "apply_rope_with_cos_sin_cache_inplace",
            "apply_rope_pos_ids_inplace",
            "apply_rope_pos_ids",
            "paged_attention",
        )
    )
    cache_write = v, k_buffer, v_buffer, None, None, zero, None
    attention = q, starts, pages, None, starts, zero, one, True, *[None] * 6
    return {
        "rotary_embedding": (
            lambda: ropewalk.rotary_embedding(zero, q, k, 8, table),
            lambda: rotary(zero, q, k, 8, table, True),
        ),
        "RoPE with the cache write": (
            lambda: ropewalk.apply_rope_with_cos_sin_cache_inplace(
                zero, q, k, 8, table, True, write
            ),
            lambda: fused(zero, q, k, 8, table, True, *cache_write),
        ),
        "apply_rope_pos_ids_inplace, llama3": (
            lambda: ropewalk.apply_rope_pos_ids_inplace(q, k, zero, rope_scaling=LLAMA3),
            lambda: in_place(q, k, zero, None, False, 1.0, 1e4, text),
        ),
        "apply_rope_pos_ids": (
            lambda: ropewalk.apply_rope_pos_ids(q, k, zero),
            lambda: rope(q, k, zero, None, False, 1.0, 1e4, None, empty(q), empty(k)),
        ),
        "paged_attention with out": (
            lambda: ropewalk.paged_attention(q, starts, pages, starts, zero, one, out=out),
            lambda: paged(*attention, out, None),
        ),
        "paged_attention": (
            lambda: ropewalk.paged_attention(q, starts, pages, starts, zero, one),
            lambda: paged(*attention, empty(q), None),
        ),
    }


def microseconds(pair, device):
    """The best time of each call. They take turns, so that both see the machine's quiet moments."""
    wait = torch.cuda.synchronize if device == "cuda" else "pass"
    # Few enough calls that CUDA's launch queue never fills.
    rounds = [[timeit.timeit(call, wait, number=200) for call in pair] for _ in range(500)]
    return [min(seconds) / 200 * 1e6 for seconds in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    print("| Call | Whole call | Global function and allocation | Added |\n|---|---|---|---|")
    for name, pair in calls(device).items():
        ours, bare = microseconds(pair, device)
        print(f"| {name} | {ours:.1f} | {bare:.1f} | {ours - bare:.1f} |")


if __name__ == "__main__":
    main()
