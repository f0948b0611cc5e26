"""attn_implementation="ropewalk" against eager attention. families.py sweeps every family."""

from unittest import mock

import pytest
import torch
import transformers

import families
import ropewalk

# model_type: (settings, how many of the five cases eager attention can run)
QUICK = {
    "llama": ({}, 5),
    "gpt2": ({"n_embd": 48}, 5),  # heads of 12
    "mistral": ({}, 5),  # a window
    "gemma2": ({"attn_logit_softcapping": 1.0}, 5),
    "gpt_oss": ({}, 5),  # sinks
    "llama4_text": ({}, 5),  # chunks
    "deepseek_v3": ({}, 5),  # values narrower than keys
    "inkling2": ({}, 5),  # a sink for each row
    "t5": ({}, 5),  # a bias, and cross-attention
    "bert": ({}, 3),
    "modernbert": ({}, 3),  # a window with two sides
}


def pair(model_type, device, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    eager, twin = families.seeded_pair(model_type, **QUICK.get(model_type, [{}])[0] | changes)
    return eager.to(device), twin()


@pytest.mark.parametrize("model_type", QUICK)
def test_a_family(model_type, device):
    errors, called = families.compare(*pair(model_type, device))
    assert called
    assert len(errors) >= QUICK[model_type][1]
    assert all(error < families.TOLERANCE for error in errors.values()), errors


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "t5", "modernbert"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bits_are_as_close_as_eager_attention(model_type, dtype, device):
    changes = {"num_experts_per_tok": 4} if model_type == "gpt_oss" else {}  # No choice can flip.
    eager, twin = families.seeded_pair(model_type, **QUICK[model_type][0] | changes)
    exact = {case: families.logits(eager, case) for case in ("left", "right")}
    eager.to(device, dtype)
    for case, expected in exact.items():
        theirs, ours = ((families.logits(m, case).cpu() - expected).norm() for m in (eager, twin()))
        assert ours <= 2 * theirs


def test_a_model_with_attention_of_its_own_gets_eager_masks(device):
    errors, called = families.compare(*pair("bloom", device))
    assert not called
    assert set(errors.values()) == {0}


@pytest.mark.parametrize(
    ("model_type", "case"),
    [("llama", "dynamic"), ("mistral", "dynamic"), ("bert", "right"), ("modernbert", "whole")],
)
def test_padding_and_windows_need_no_bias(model_type, case):
    ours = pair(model_type, "cpu")[1]
    with (
        mock.patch("ropewalk.transformers.dense_attention", wraps=ropewalk.dense_attention) as spy,
        mock.patch("ropewalk.transformers._COMPARED_AT_ONCE", 250),
    ):
        families.logits(ours, case)
    assert {call.kwargs["bias"] for call in spy.call_args_list} == {None}


@torch.no_grad()
def test_masks_that_are_no_range(device):
    eager, ours = pair("llama", device)
    ids = torch.arange(24, device=device).view(2, 12)
    seen = (ids[:, None, :, None] * ids[:, None, None] % 3 > 0) | torch.eye(12).to(ids).bool()
    additive = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
    for inputs in (
        {"attention_mask": (ids % 6 != 3).long()},
        {"attention_mask": additive},
        {"position_ids": ids % 5, "use_cache": False},  # packed sequences
        {"is_causal": False},
    ):
        expected = eager(ids, **inputs).logits
        torch.testing.assert_close(ours(ids, **inputs).logits, expected, rtol=0, atol=1e-4)
    assert torch.equal(*(ours(ids, attention_mask=mask).logits for mask in (seen, additive)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("window", [None, 4, 30])
@pytest.mark.parametrize("padding", [None, 0, 2])
@torch.no_grad()
def test_a_two_way_mask_with_a_static_cache(window, padding, device):
    models = pair("mistral", device, sliding_window=window)
    ids = torch.arange(3, 21, device=device).view(2, 9)
    seen = ids >= 3 + (padding or 0)

    def logits(model):
        model.config.is_causal = False
        cache, parts = transformers.StaticCache(model.config, 20), []
        for start, end in ((0, 6), (6, 7), (7, 9)):
            mask = None if padding is None else seen[:, :end].long()
            parts.append(model(ids[:, start:end], mask, past_key_values=cache).logits)
        return torch.cat(parts, 1)[seen]

    torch.testing.assert_close(*map(logits, models), rtol=0, atol=1e-4)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_5_vl"])
@torch.no_grad()
def test_a_prompt_with_an_image(model_type, device):
    sizes = {"mm_tokens_per_image": 4, "image_token_index": 126}
    changes = sizes if model_type == "gemma3" else {"image_token_id": 126}
    eager, ours = pair(model_type, device, **changes)
    ids = torch.tensor([[5, 6, 7, 126, 126, 126, 126, 8, 9]], device=device)
    is_image, generator = (ids == 126).long(), torch.Generator().manual_seed(0)
    if model_type == "gemma3":  # Its image's tokens see each other both ways.
        inputs = {"token_type_ids": is_image}
        pixels = torch.randn(1, 3, 32, 32, generator=generator)
    else:
        inputs = {"mm_token_type_ids": is_image, "image_grid_thw": ids.new_tensor([[1, 4, 4]])}
        pixels = torch.randn(16, 3 * 2 * 8 * 8, generator=generator)
    inputs["pixel_values"] = pixels.to(device)
    expected = eager(ids, **inputs).logits
    torch.testing.assert_close(ours(ids, **inputs).logits, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("model_type", ["gpt_oss", "t5"])
def test_a_forward_pass_needs_no_no_grad(model_type):
    ours = pair(model_type, "cpu")[1]
    with_grad = families.logits.__wrapped__(ours, "left")
    torch.testing.assert_close(with_grad.detach(), families.logits(ours, "left"))


def test_autocast_and_inference_mode(device):
    eager, ours = pair("llama", device)
    exact = families.logits(eager, "left")
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        theirs, mine = ((families.logits(model, "left") - exact).norm() for model in (eager, ours))
    assert mine <= 2 * theirs


def test_it_compiles_whole(device):
    eager, ours = pair("llama", device)
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    expected = families.logits(eager, "static")
    torch.testing.assert_close(families.logits(ours, "static"), expected, rtol=0, atol=1e-4)


def test_a_checkpoint_loads_with_it_and_a_model_switches_to_it(tmp_path):
    eager, ours = pair("llama", "cpu")
    eager.save_pretrained(tmp_path)
    kind = transformers.AutoModelForCausalLM
    eager.set_attn_implementation("ropewalk")
    for model in (eager, kind.from_pretrained(tmp_path, attn_implementation="ropewalk")):
        assert torch.equal(families.logits(model, "left"), families.logits(ours, "left"))


def test_refusals():
    ours, ids = pair("gpt2", "cpu")[1], torch.arange(6)[None]
    with pytest.raises(ValueError, match="output_attentions"):
        pair("llama", "cpu")[1](ids, output_attentions=True)
    assert ours(ids, output_attentions=True).attentions == ()  # GPT-2 drops the argument.
    with pytest.raises(RuntimeError, match="ropewalk"):
        ours(ids).logits.sum().backward()
    with pytest.raises(ValueError, match=r"dropout is 0\.1"):
        ours.train()(ids)
