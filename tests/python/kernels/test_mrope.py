"""Multimodal RoPE: a position on each of several axes. test_rope_families.py has transformers'."""

import numpy as np
import pytest

import reference
import ropewalk
from arrays import assert_same_bits, normal, to_torch

SECTIONS = {
    "qwen2-vl": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "qwen3-vl": {"mrope_section": [24, 20, 20], "mrope_interleaved": True},
    "qwen3.5": {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
    "narrow": {"mrope_section": [1, 0, 4]},
    "two axes": {"mrope_section": [8, 8], "mrope_interleaved": True},
}
QWEN2 = SECTIONS["qwen2-vl"]


def draw(axes=3, dtype="float32"):
    rng = np.random.default_rng(0)
    positions = rng.integers(0, 900, (axes, 6))
    positions[1, :2] = positions[0, :2]
    return normal(rng, (6, 3, 128), dtype), normal(rng, (6, 2, 128), dtype), positions


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "interleave"), [("float32", True), ("bfloat16", False)])
@pytest.mark.parametrize("name", SECTIONS)
def test_each_pair_follows_its_axis(device, name, dtype, interleave):
    scaling = SECTIONS[name]
    q, k, positions = draw(len(scaling["mrope_section"]), dtype)
    settings = {"rotary_dim": 2 * sum(scaling["mrope_section"]), "interleave": interleave}
    tensors = [to_torch(x, device) for x in (q, k)]
    strided = to_torch(positions.T.astype("int32"), device).T
    computed = ropewalk.apply_rope_pos_ids(*tensors, strided, **settings, rope_scaling=scaling)
    table = to_torch(ropewalk.cos_sin_cache(settings["rotary_dim"], 900, 1e4, scaling), device)
    ropewalk.apply_rope_with_cos_sin_cache_inplace(
        to_torch(positions, device), *tensors, 128, table, not interleave, mrope=scaling
    )
    for x, *results in zip((q, k), computed, tensors, strict=True):
        for result in results:
            expected = reference.rope(x, positions, **settings, scaling=scaling)
            reference.assert_rope_close(result, expected, dtype)


def test_text_has_the_bits_of_plain_rope(device):
    q, k, positions = (to_torch(x, device) for x in draw(dtype="float16"))
    plain = ropewalk.apply_rope_pos_ids(q, k, positions[0])[0]
    for given in (positions[0], positions[0].expand(3, 6)):
        assert_same_bits(ropewalk.apply_rope_pos_ids(q, k, given, rope_scaling=QWEN2)[0], plain)


def test_the_length_is_that_of_the_highest_axis(device):
    q, k, positions = draw()
    positions[2, 3] = 5000
    scaling = QWEN2 | {"type": "dynamic", "factor": 2.0, "max_position_embeddings": 1000}
    tensors = [to_torch(x, device) for x in (q, k, positions)]
    result = ropewalk.apply_rope_pos_ids(*tensors, rope_scaling=scaling)[0]
    reference.assert_rope_close(result, reference.rope(q, positions, scaling=scaling), "float32")


@pytest.mark.sanitize
@pytest.mark.parametrize("checked", [True, False])
def test_a_later_axis_outside_the_table(device, checked, monkeypatch):
    monkeypatch.setenv("ROPEWALK_CHECK", str(int(checked)))
    q, k, positions = draw()
    positions[2, 4] = 10**9
    *tensors, table = (
        to_torch(x, device) for x in (positions, q, k, ropewalk.cos_sin_cache(128, 900))
    )
    if checked or device == "cpu":
        with pytest.raises(ValueError, match=r"positions\[2, 4\] is 1000000000"):
            ropewalk.apply_rope_with_cos_sin_cache(*tensors, 128, table, mrope=QWEN2)
    else:
        result = ropewalk.apply_rope_with_cos_sin_cache(*tensors, 128, table, mrope=QWEN2)[0]
        assert_same_bits(result[4], q[4])


@pytest.mark.parametrize(
    ("axes", "scaling", "message"),
    [
        (3, None, r"has shape \[3, 6\], expected \[T\], or .* mrope_section of .* has none"),
        (2, QWEN2, r"has shape \[2, 6\], .* which has 3"),
        (3, {"mrope_section": [16, 24, 20]}, "adds up to 60, expected the 64 rotated pairs"),
        (4, {"mrope_section": [16] * 4}, "the length of mrope_section is 4"),
        (3, QWEN2 | {"model_type": "hunyuan_vl"}, "the two features of a pair different axes"),
        (3, QWEN2 | {"model_type": "ernie4_5_vl_moe", "rope_theta": 9}, "height and width alike"),
    ],
)
def test_axes_that_do_not_fit_the_sections_are_refused(axes, scaling, message):
    q, k, positions = draw(axes)
    table = ropewalk.cos_sin_cache(128, 900)
    with pytest.raises(ValueError, match=message):
        ropewalk.apply_rope_pos_ids_inplace(q, k, positions, rope_scaling=scaling)
    with pytest.raises(ValueError, match=message):
        ropewalk.apply_rope_with_cos_sin_cache_inplace(positions, q, k, 128, table, mrope=scaling)
    assert_same_bits(q, draw(axes)[0])
