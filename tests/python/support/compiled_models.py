"""Compile the models of test_compiled_models.py, for a GPU host that has no TVM compiler.

    python tests/python/support/compiled_models.py FOLDER [--arch sm_90]  # here; needs no GPU
    ROPEWALK_TEST_ARTIFACTS=FOLDER pytest tests/python -m cuda            # there

Beside each model lies what transformers computes from its checkpoint, so the host needs no second
copy of the weights.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import checkpoints
from ropewalk._models.source import CheckpointSource

PYTHIA = "pythia-14m"
CASES = [
    ("gpt2-inverse-layer", "float16"),
    ("command-r-plus", "bfloat16"),
    (PYTHIA, "float16"),
    ("llama3", "bfloat16"),
    ("qwen2-yarn", "float32"),
    ("qwen3", "float16"),
    ("gemma3", "bfloat16"),
]
PROMPT = (
    "A ropewalk is a long straight narrow lane, where strands are laid before being twisted. "
    "The workers walked backwards"
)
NEW_TOKENS = 24
_COLUMNS = 300


def build(name, dtype, folder, device, arch=None):
    with tempfile.TemporaryDirectory() as scratch:
        if name == PYTHIA:
            checkpoint = checkpoints.real(f"EleutherAI/{PYTHIA}")
        else:
            checkpoint = checkpoints.save_seeded(name, Path(scratch), dtype)
        CheckpointSource(checkpoint, device, dtype, arch).export(folder, print)
        np.savez_compressed(folder / "reference.npz", **_reference(checkpoint, dtype))


def _reference(checkpoint, dtype):
    """The float64 logits of a greedy text, and how far from them transformers is in `dtype`."""
    prompt = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(PROMPT).ids
    exact_model = checkpoints.reference_model(checkpoint, "float64")
    new_tokens = checkpoints.reference_greedy(exact_model, prompt, NEW_TOKENS)
    tokens = prompt + new_tokens[:-1]
    exact = checkpoints.reference_logits(exact_model, tokens)
    theirs = checkpoints.reference_logits(checkpoints.reference_model(checkpoint, dtype), tokens)
    columns = np.argsort(-exact.max(axis=0))[:_COLUMNS]  # These hold every row's best tokens.
    their_error = np.sqrt(np.mean((theirs - exact)[:, columns] ** 2))
    second, best = np.sort(exact[len(prompt) - 1 :], axis=1)[:, -2:].T
    return {
        "prompt": prompt,
        "new_tokens": new_tokens,
        # After a near tie, any implementation may go another way.
        "tokens_before_a_tie": np.cumprod(best - second > 30 * their_error).sum(),
        "columns": columns,
        "logits": exact[:, columns].astype(np.float32),
        "their_error": their_error,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--arch", default="sm_90")
    arguments = parser.parse_args()
    for name, dtype in CASES:
        folder = arguments.folder / f"{name}-{dtype}"
        build(name, dtype, folder, "cuda", arguments.arch)
        if name == PYTHIA:
            (folder / "tokenizer.json").unlink()


if __name__ == "__main__":
    main()
