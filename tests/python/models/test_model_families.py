"""Logits and greedy tokens against transformers, on the CPU."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer

import checkpoints
from ropewalk._models.checkpoint import Checkpoint
from ropewalk._models.model import prefill_steps
from ropewalk._models.parameters import parameter_specs
from ropewalk._models.sampling import Sampling
from ropewalk._models.source import CheckpointSource

pytestmark = [pytest.mark.compiler, pytest.mark.usefixtures("compile_cache")]

TEXT = (
    "A ropewalk is a long straight narrow lane, or a covered pathway, where long strands of "
    "material are laid before being twisted into rope. The workers walked backwards"
)
STEPS = [37, 30, 1, 1, 9, 1]  # A first prefill, later chunks and decode steps.


def seeded_tokens(count, seed=1):
    return np.random.default_rng(seed).integers(checkpoints.VOCAB_SIZE, size=count).tolist()


def load(folder, dtype=None, arch=None):
    return CheckpointSource(folder, "cpu", dtype, arch).load(print)


def assert_matches(folder, tokens, steps, tolerance, new_tokens=16, **options):
    model, reference = load(folder, **options), checkpoints.reference_model(folder)
    np.testing.assert_allclose(
        checkpoints.logits_in_steps(model, tokens, steps),
        checkpoints.reference_logits(reference, tokens),
        rtol=0,
        atol=tolerance,
    )
    expected = checkpoints.reference_greedy(reference, tokens, new_tokens)
    assert checkpoints.greedy(model, [tokens], new_tokens, chunk_size=24) == [expected]


@pytest.mark.parametrize("name", checkpoints.SEEDED)
def test_seeded_family(name, tmp_path):
    assert_matches(checkpoints.save_seeded(name, tmp_path), seeded_tokens(sum(STEPS)), STEPS, 5e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("openai-community/gpt2", {}),
        ("openai-community/gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {}),
    ],
    ids=["gpt2", "gpt2-inverse-layer", "smollm2"],
)
def test_published_checkpoint(name, changes, tmp_path):
    for path in checkpoints.real(name).iterdir():
        if path.name == "config.json":
            checkpoints.edit_json(tmp_path / shutil.copy(path, tmp_path), **changes)
        else:
            (tmp_path / path.name).symlink_to(path)
    tokens = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    assert_matches(tmp_path, tokens, [20, len(tokens) - 22, 1, 1], 2e-3, new_tokens=32)


def test_pythia_70m():
    """Its attention scores reach -168,000, where float32 itself is coarse: so compare errors."""
    folder = checkpoints.real("EleutherAI/pythia-70m")
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    model, reference = load(folder), checkpoints.reference_model(folder)
    exact = checkpoints.reference_logits(checkpoints.reference_model(folder, "float64"), tokens)
    their_error = abs(checkpoints.reference_logits(reference, tokens) - exact).max()
    ours = checkpoints.logits_in_steps(model, tokens, [20, len(tokens) - 22, 1, 1])
    assert abs(ours - exact).max() <= 3 * their_error < 0.5
    expected = checkpoints.reference_greedy(reference, tokens, 32)
    assert checkpoints.greedy(model, [tokens], 32) == [expected]


def test_sharded_bfloat16_weights_on_the_plainest_cpu(tmp_path):
    checkpoints.save_seeded("llama3", tmp_path, "bfloat16", max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    arch = checkpoints.PLAINEST_ARCH
    assert_matches(tmp_path, seeded_tokens(sum(STEPS)), STEPS, 5e-4, arch=arch)


def test_the_text_part_of_a_gemma_3_that_sees_images(tmp_path):
    import torch
    import transformers

    text = checkpoints.reference_model(checkpoints.save_seeded("gemma3", tmp_path / "text"))
    vision = dict.fromkeys(["hidden_size", "intermediate_size", "image_size", "patch_size"], 12)
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=1
    )
    config.text_config.final_logit_softcapping = 0.5  # Only the text model applies it.
    whole = transformers.Gemma3ForConditionalGeneration(config).requires_grad_(False)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    tokens = seeded_tokens(sum(STEPS))
    ours = checkpoints.logits_in_steps(load(tmp_path / "whole"), tokens, STEPS)
    np.testing.assert_allclose(ours, whole(torch.tensor([tokens])).logits[0], rtol=0, atol=5e-4)
    whole.model.save_pretrained(tmp_path / "bare")
    bare = checkpoints.logits_in_steps(load(tmp_path / "bare"), tokens, STEPS)
    np.testing.assert_array_equal(bare, ours)


def test_a_bare_gemma_3(tmp_path):
    reference = checkpoints.reference_model(checkpoints.save_seeded("gemma3", tmp_path))
    reference.model.save_pretrained(tmp_path / "bare")
    assert_matches(tmp_path / "bare", seeded_tokens(sum(STEPS)), STEPS, 5e-4)


def test_a_mistral_with_layer_types_that_was_saved_again(tmp_path):
    checkpoints.save_seeded("mistral-window", tmp_path)
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    checkpoints.edit_json(tmp_path / "config.json", layer_types=kinds)
    checkpoints.reference_model(tmp_path).save_pretrained(tmp_path / "again")
    assert '"ministral"' in (tmp_path / "again" / "config.json").read_text()
    assert_matches(tmp_path / "again", seeded_tokens(sum(STEPS)), STEPS, 5e-4)


@pytest.mark.parametrize(
    ("generation", "outer", "expected"),
    [(None, None, (7,)), (None, [5, 6], (5, 6)), ('{"eos_token_id": 3}', 5, (3,)), ("{}", 5, (5,))],
)
def test_where_the_end_tokens_come_from(generation, outer, expected, tmp_path):
    path = checkpoints.save_seeded("gemma3", tmp_path) / "config.json"
    text = json.loads(path.read_text()) | {"eos_token_id": 7, "architectures": None}
    path.write_text(
        json.dumps({"model_type": "gemma3", "text_config": text, "eos_token_id": outer})
    )
    (tmp_path / "generation_config.json").unlink()
    if generation:
        (tmp_path / "generation_config.json").write_text(generation)
    assert Checkpoint(tmp_path).eos_token_ids == expected


def test_longrope_does_not_follow_the_size_of_the_pool(tmp_path):
    model = load(checkpoints.save_seeded("llama-longrope", tmp_path))
    prompt = seeded_tokens(40)
    expected = checkpoints.reference_greedy(checkpoints.reference_model(tmp_path), prompt, 16)
    assert checkpoints.greedy(model, [prompt] * 4, 16) == [expected] * 4


@pytest.mark.parametrize("shard_size", ["1GB", "400KB"])
def test_bare_model_saved_as_a_variant(shard_size, tmp_path):
    reference = checkpoints.reference_model(checkpoints.save_seeded("gpt2-inverse-layer", tmp_path))
    reference.transformer.save_pretrained(
        tmp_path / "bare", variant="fp32", max_shard_size=shard_size
    )
    prompt = seeded_tokens(20)
    expected = checkpoints.reference_greedy(reference, prompt, 16)
    assert checkpoints.greedy(load(tmp_path / "bare"), [prompt], 16) == [expected]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_model_is_as_close_as_transformers(dtype, tmp_path):
    folder = checkpoints.save_seeded("command-r-plus", tmp_path)
    tokens = seeded_tokens(sum(STEPS))
    exact, theirs = (
        checkpoints.reference_logits(checkpoints.reference_model(folder, each), tokens)
        for each in ("float32", dtype)
    )
    ours = checkpoints.logits_in_steps(
        load(folder, dtype, checkpoints.PLAINEST_ARCH), tokens, STEPS
    )
    assert abs(ours - exact).max() <= 2 * abs(theirs - exact).max()


def test_a_prompt_has_the_same_logits_in_any_batch(tmp_path):
    import ropewalk

    model = load(checkpoints.save_seeded("llama3", tmp_path))
    prompts = [seeded_tokens(length, length) for length in (70, 1, 33, 5, 32, 2)]

    def logits(batch):
        cache = ropewalk.KVCache(model.create_raw_cache([80] * len(batch), 32))
        for index in range(len(batch)):
            cache.add(index)
        last = {}
        for pieces in prefill_steps(batch, 32):
            last.update(zip(pieces, model.step(cache, pieces).numpy(), strict=True))
        decoded = model.step(cache, {index: [7] for index in range(len(batch))}).numpy()
        return np.array([[last[index], decoded[index]] for index in range(len(batch))])

    np.testing.assert_array_equal(logits(prompts), [logits([prompt])[0] for prompt in prompts])
    alone = [checkpoints.greedy(model, [prompt], 8)[0] for prompt in prompts]
    assert checkpoints.greedy(model, prompts, 8, chunk_size=32) == alone


def test_running_a_step_ahead_changes_no_token(tmp_path):
    model = load(checkpoints.save_seeded("llama3", tmp_path))
    prompts = [seeded_tokens(length, length) for length in (5, 9, 150, 1, 20, 33)]
    for sampling in (Sampling(), Sampling(temperature=1.0)):
        model.runs_ahead, model.manifest = False, replace(model.manifest, eos_token_ids=())
        whole = checkpoints.greedy(model, prompts, 24, sampling=sampling)
        stops = whole[0][0], whole[1][3], whole[3][4], whole[4][-2]
        ends = [next((i + 1 for i, t in enumerate(new) if t in stops), None) for new in whole]
        model.runs_ahead, model.manifest = True, replace(model.manifest, eos_token_ids=stops)
        expected = [new[:end] for new, end in zip(whole, ends, strict=True)]
        assert len(set(map(len, expected))) > 3
        assert checkpoints.greedy(model, prompts, 24, sampling=sampling) == expected
        many = checkpoints.greedy(model, prompts[:2] * 70, 24, sampling=sampling)
        assert many == expected[:2] * 70


def test_steps_keep_a_prompt_on_the_same_kernels_in_any_batch():
    prompts = [[0] * length for length in (300, 1, 100, 20, 129, 257, *[2] * 70, *[1] * 130)]
    steps = list(prefill_steps(prompts, 256))
    assert all(len(step) == 1 or sum(map(len, step.values())) <= 128 for step in steps)
    for index, prompt in enumerate(prompts):
        alone = [step[0] for step in prefill_steps([prompt], 256)]
        assert [step[index] for step in steps if index in step] == alone


@pytest.mark.parametrize("name", checkpoints.SEEDED)
def test_the_listed_parameters_are_the_exported_ones(name, tmp_path):
    from ropewalk._models.compiler.decoder import Decoder

    checkpoint = Checkpoint(checkpoints.save_seeded(name, tmp_path))
    decoder = Decoder(checkpoint.config, checkpoint.target("cuda", "sm_90", "float16"))
    exported = [(key, tuple(value.shape)) for key, value in decoder.named_parameters()]
    assert exported == [(spec.name, spec.shape) for spec in parameter_specs(checkpoint.config)]
