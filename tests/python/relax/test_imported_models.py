"""Encoders from transformers, imported through torch.export, against PyTorch in float64."""

import numpy as np
import pytest

pytestmark = [pytest.mark.compiler, pytest.mark.filterwarnings("ignore::FutureWarning")]

SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}


def encoder(name, attention):
    import torch
    import transformers

    torch.manual_seed(0)
    settings = {"attn_implementation": attention, "initializer_range": 0.2}
    if name == "whisper":
        sizes = {"d_model": 48, "encoder_layers": 2, "encoder_ffn_dim": 80, "num_mel_bins": 8}
        config = transformers.WhisperConfig(
            **sizes, **settings, encoder_attention_heads=3, max_source_positions=20, init_std=0.2
        )
        model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
        return model, [torch.randn(2, 8, 40)]
    settings |= {**SIZES, "intermediate_size": 80}
    if name == "vit":
        config = transformers.ViTConfig(**settings, image_size=32, patch_size=8)
        return transformers.ViTModel(config, False), [torch.randn(2, 3, 32, 32)]
    if name == "t5":  # It adds a bias and then the mask.
        sizes = {"d_model": 48, "d_kv": 16, "d_ff": 80, "num_layers": 2, "num_heads": 3}
        config = transformers.T5Config(**sizes, vocab_size=99, attn_implementation=attention)
        padding = torch.arange(9) < torch.tensor([[9], [4]])
        return transformers.T5EncoderModel(config), [torch.randint(99, (2, 9)), padding.long()]
    model = transformers.BertModel(transformers.BertConfig(**settings, vocab_size=99), False)
    # The last sequence is all padding.
    padding = torch.arange(9) < torch.tensor([[9], [4], [0]])
    return model, [torch.randint(99, (3, 9)), padding.long()]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["vit", "bert", "whisper", "t5"])
def test_encoder(name, attention, device):
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    import relax_programs as programs

    class HiddenState(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return self.model(*inputs).last_hidden_state

    model, inputs = encoder(name, attention)
    model = HiddenState(model).eval().requires_grad_(False)
    module = from_exported_program(torch.export.export(model, tuple(inputs)))
    operations = programs.operations(module, programs.target_of(device)).split()
    assert operations.count("@dense_attention") == 2
    layers = operations[operations.index("@dense_attention") :]
    assert set(layers) - ({"add", "where"} if name == "t5" else set()) == {
        "@dense_attention",
        "@linear",
        "@norm",
    }
    assert not {"matmul", "nn.conv1d", "nn.conv2d"} & set(operations)

    (result,) = programs.run(module, [tensor.numpy() for tensor in inputs], device)
    expected = model.double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    np.testing.assert_allclose(result, expected.numpy(), atol=1e-4)
