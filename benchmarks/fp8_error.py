"""The error that FP8 pages add on GPT-2's real activations.

Runs transformers' float32 GPT-2 with its attention replaced by ropewalk's, on float16 queries.
"""

import argparse
from pathlib import Path

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import ropewalk

MODEL = "openai-community/gpt2"
PAGE_SIZE = 16
FP8 = torch.float8_e4m3fn
# Page type, and whether each layer's scales map its largest key and value to FP8's largest.
CACHES = {
    "float16": (torch.float16, False),
    "FP8, scales of 1": (FP8, False),
    "FP8, scales of max / 448": (FP8, True),
}


def attend(q, k, v, page_type, scaled):
    """Causal attention for one sequence of [tokens, heads, D], through a paged cache."""
    tokens, heads, dim = q.shape
    q, k, v = (x.half().contiguous() for x in (q, k, v))
    count = -(-tokens // PAGE_SIZE)
    pages = torch.empty(count, 2, heads, PAGE_SIZE, dim, dtype=page_type)
    last_page_len = tokens - (count - 1) * PAGE_SIZE
    table = torch.tensor([0, count]), torch.arange(count), torch.tensor([last_page_len])
    starts = torch.tensor([0, tokens])
    scales = {}
    if scaled:
        scales = {"k_scale": k.abs().max().item() / 448, "v_scale": v.abs().max().item() / 448}
    ropewalk.append_paged_kv(k, v, starts, pages, *table, **scales)
    return ropewalk.paged_attention(q, starts, pages, *table, **scales).float()


def run(model, ids, attention):
    """Log-probabilities of the next tokens, with `attention(q, k, v)` in every layer."""

    def forward(module, query, key, value, *_, **__):
        return attention(*(x[0].transpose(0, 1) for x in (query, key, value)))[None], None

    AttentionInterface.register("replaced", forward)
    model.set_attn_implementation("replaced")
    return model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    words = parser.parse_args().text.read_text().split()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor(tokenizer.encode(" ".join(words), truncation=True))
    layers = []

    def exact(q, k, v):
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
        layers.append(((q, k, v), out.transpose(0, 1)))
        return out.transpose(0, 1)

    def perplexity(log_probabilities):
        return torch.nn.functional.nll_loss(log_probabilities, ids[1:]).exp()

    truth = run(model, ids, exact)
    print(f"{len(ids)} tokens; perplexity in float32: {perplexity(truth):.3f}\n")
    print("| Pages | Output error, median layer | Worst layer | Perplexity | KL | Same top token |")
    print("|---|---|---|---|---|---|")
    for name, cache in CACHES.items():
        errors = torch.stack([(attend(*x, *cache) - out).norm() / out.norm() for x, out in layers])
        ours = run(model, ids, lambda *qkv, cache=cache: attend(*qkv, *cache))
        divergence = (truth.exp() * (truth - ours)).sum(-1).mean()
        agreement = (ours.argmax(-1) == truth.argmax(-1)).float().mean()
        print(
            f"| {name} | {errors.median():.2%} | {errors.max():.2%} | {perplexity(ours):.3f} "
            f"| {divergence:.1e} | {agreement:.1%} |"
        )


if __name__ == "__main__":
    main()
