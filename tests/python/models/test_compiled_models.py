"""Compiled folders against transformers, on both devices. compiled_models.py builds them."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest

import checkpoints
import compiled_models
import ropewalk
from ropewalk._models.compile_cache import has_compiler
from ropewalk._models.model import prefill_steps
from ropewalk._models.sampling import Sampling
from ropewalk._models.source import ArtifactSource


@pytest.fixture(scope="module")
def compiled(tmp_path_factory, compile_cache):
    @functools.cache
    def folder_of(name, dtype, device):
        case, folder = f"{name}-{dtype}", tmp_path_factory.mktemp("compiled")
        prepared = os.environ.get("ROPEWALK_TEST_ARTIFACTS")
        if prepared and device == "cuda":
            for path in (Path(prepared).resolve() / case).iterdir():
                (folder / path.name).symlink_to(path)
        elif has_compiler():
            compiled_models.build(name, dtype, folder, device)
        else:
            pytest.skip("TVM's compiler library is absent, and ROPEWALK_TEST_ARTIFACTS is not set")
        return folder

    return folder_of


@pytest.mark.parametrize(("name", "dtype"), compiled_models.CASES)
def test_logits_and_tokens_match_transformers(name, dtype, device, compiled):
    folder = compiled(name, dtype, device)
    model = ArtifactSource(folder, device, dtype).load(print)
    expected = np.load(folder / "reference.npz")
    prompt, new_tokens = expected["prompt"].tolist(), expected["new_tokens"].tolist()
    tokens = prompt + new_tokens[:-1]

    # On a GPU, steps of up to 8 tokens go through forward_short.
    steps = [len(prompt) - 14, 9, 5] + [1] * (len(new_tokens) - 1)
    logits = checkpoints.logits_in_steps(model, tokens, steps)
    errors = logits[:, expected["columns"]] - expected["logits"]
    allowed = 3 * float(expected["their_error"])
    assert np.sqrt(np.mean(errors**2)) <= allowed
    assert abs(errors).max() <= 10 * allowed

    # Rounding may swap two tokens that are nearly tied, and nothing else.
    chosen = logits[:, expected["columns"]].argmax(axis=1)
    loss = expected["logits"].max(axis=1) - expected["logits"][np.arange(len(tokens)), chosen]
    assert loss.max() <= 4 * allowed
    if dtype == "float32":
        count = int(expected["tokens_before_a_tie"])
        assert count >= 16
        batch = [prompt, prompt[:7], prompt]
        first, _, last = checkpoints.greedy(model, batch, count, chunk_size=16)
        assert first == last == new_tokens[:count]


@pytest.mark.parametrize(("name", "dtype"), compiled_models.CASES)
def test_a_prompt_has_the_same_tokens_and_logits_in_any_batch(name, dtype, device, compiled):
    model = ArtifactSource(compiled(name, dtype, device), device, dtype).load(print)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(256, size=n).tolist() for n in (140, 1, 60, 70, *[3] * 124)]

    def decoded(batch):
        cache = ropewalk.KVCache(model.create_raw_cache([144] * len(batch)))
        for index in range(len(batch)):
            cache.add(index)
        for pieces in prefill_steps(batch, 512):
            model.step(cache, pieces)
        return model.step(cache, {index: [7] for index in range(len(batch))}).numpy()

    sampling = Sampling(temperature=0.9, top_k=50, top_p=0.95, seed=1)
    logits, tokens = decoded(prompts), checkpoints.greedy(model, prompts, 6, sampling=sampling)
    for index in (0, 1, 2, 3, 127):
        np.testing.assert_array_equal(decoded([prompts[index]])[0], logits[index])
        assert checkpoints.greedy(model, [prompts[index]], 6, sampling=sampling) == [tokens[index]]


def test_generate_needs_neither_compiler_nor_nvcc(device, compiled):
    folder = compiled("gpt2-inverse-layer", "float16", device)
    expected = np.load(folder / "reference.npz")
    count = int(expected["tokens_before_a_tie"])
    assert count >= 5
    done = checkpoints.run_python(
        *("-m", "ropewalk", "generate", folder, compiled_models.PROMPT),
        *("--json", "--max-new-tokens", count),
        TVM_USE_RUNTIME_LIB="1",
        PATH="",
    )
    assert json.loads(done.stdout)["token_ids"] == expected["new_tokens"][:count].tolist()
