"""Encoders imported through torch.export, beside PyTorch on the same CPU threads, in float32.

python -m benchmarks.imported_models [ViT-B/16 BERT-base Whisper-tiny] [--seconds S]
"""

import argparse
import time

import numpy as np
import torch
import transformers
import tvm
from transformers.models.whisper.modeling_whisper import WhisperEncoder
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

import ropewalk.relax
from ropewalk import _library

Case = tuple[torch.nn.Module, list[torch.Tensor]]


def vit() -> Case:
    return transformers.ViTModel(transformers.ViTConfig(), False), [torch.randn(1, 3, 224, 224)]


def bert() -> Case:
    padding = torch.arange(128) < torch.tensor([[128], [100], [64], [20]])
    model = transformers.BertModel(transformers.BertConfig(), False)
    return model, [torch.randint(30000, (4, 128)), padding.long()]


def whisper() -> Case:
    config = transformers.WhisperConfig(attn_implementation="sdpa")
    return WhisperEncoder(config), [torch.randn(1, 80, 3000)]


CASES = {"ViT-B/16": vit, "BERT-base": bert, "Whisper-tiny": whisper}


class HiddenState(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs).last_hidden_state


@torch.no_grad()
def measure(name: str, seconds: float) -> str:
    model, inputs = CASES[name]()
    model = HiddenState(model).eval()
    program = torch.export.export(model, tuple(inputs))
    module, weights = relax.frontend.detach_params(
        from_exported_program(program, keep_params_as_input=True)
    )
    start = time.perf_counter()
    executable = tvm.compile(module, "llvm", relax_pipeline=ropewalk.relax.pipeline())
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    compile_seconds = time.perf_counter() - start
    arguments = [tvm.runtime.tensor(tensor.numpy()) for tensor in inputs] + weights["main"]
    contenders = [lambda: model(*inputs).numpy(), lambda: main(*arguments)[0].numpy()]
    expected, result = (run() for run in contenders)
    # They take turns, so that they share any disturbance.
    times: list[list[float]] = [[], []]
    while len(times[0]) < 3 or np.sum(times) < seconds:
        for run, own in zip(contenders, times, strict=True):
            start = time.perf_counter()
            run()
            own.append(time.perf_counter() - start)
    theirs, ours = np.median(times, axis=1) * 1e3
    cells = f"{theirs:.0f} | {ours:.0f} | {theirs / ours:.2f} | {compile_seconds:.1f}"
    return f"| {name} | {cells} | {abs(result - expected).max():.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=CASES)
    parser.add_argument("--seconds", type=float, default=5, help="least time for each model")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(_library.info()["cpu"]["threads"])
    print("| Model | PyTorch, ms | ropewalk, ms | Speed | Compiling, s | Largest difference |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in arguments.models:
        print(measure(name, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
