"""What each command does. Results go to stdout and all else to stderr."""

import io
import json
import sys
import time
from argparse import Namespace
from pathlib import Path

from ropewalk._models.artifact import check_destination, is_artifact
from ropewalk._models.chat import ChatTemplate
from ropewalk._models.devices import limited_threads, open_device
from ropewalk._models.errors import UserError
from ropewalk._models.hub import find_model
from ropewalk._models.model import Model, check_prompts
from ropewalk._models.sampling import Sampling, checked_sampling
from ropewalk._models.source import CheckpointSource, open_source
from ropewalk._models.target import checked_arch, portable_cpu_arch
from ropewalk._models.text import Tokenizer


def run(arguments: Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the locale cannot.
    {"generate": _generate, "compile": _compile}[arguments.command](arguments)


def _report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _standard_input() -> str:
    """Without its last line's end, which `echo` and editors add."""
    if sys.stdin is None:
        raise UserError("the prompt is -, but standard input is closed")
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    return text.removesuffix("\n").removesuffix("\r")


def _generate(arguments: Namespace) -> None:
    texts: list[str] = arguments.prompts
    if texts.count("-") > 1:
        raise UserError("only one prompt can be -, which is standard input")
    if "-" in texts:
        texts[texts.index("-")] = _standard_input()
    if "" in texts:
        name = "the prompt" if len(texts) == 1 else f"prompt {texts.index('') + 1}"
        raise UserError(f"{name} is empty")
    sampling = checked_sampling(
        arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed
    )
    if arguments.device:
        open_device(arguments.device)
    folder = find_model(arguments.model, _report, arguments.chat)
    source = open_source(folder, arguments.device, arguments.dtype)
    tokenizer = Tokenizer(folder)
    chat = ChatTemplate(folder) if arguments.chat else None
    prompts = [tokenizer.encode(text, chat) for text in texts]
    check_prompts(prompts, source.manifest)
    with limited_threads():
        _run_batch(source.load(_report), tokenizer, prompts, sampling, arguments)


def _run_batch(
    model: Model,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    sampling: Sampling,
    arguments: Namespace,
) -> None:
    echoes = ["" if arguments.chat else text for text in arguments.prompts]
    outputs: list[list[int]] = [[] for _ in prompts]
    shown = ""  # The first prompt streams; the others follow when the batch ends.
    if not arguments.json:
        print(echoes[0], end="", flush=True)
    times = [time.perf_counter()]
    for tokens in model.generate(prompts, arguments.max_new_tokens, sampling):
        times.append(time.perf_counter())
        for index, token in tokens.items():
            outputs[index].append(token)
        if not arguments.json and 0 in tokens:
            # A character that spans several tokens is a replacement mark until its last one.
            text = tokenizer.continuation(prompts[0], outputs[0]).rstrip("\ufffd")
            print(text[len(shown) :], end="", flush=True)
            shown = max(shown, text, key=len)  # Some decoders mark its neighbours too.

    for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        text = tokenizer.continuation(prompt, output)
        if arguments.json:
            print(json.dumps({"text": text, "token_ids": output}), flush=True)
        else:
            print(f"\n{echoes[index]}{text}" if index else text[len(shown) :], flush=True)
        if (
            len(output) < arguments.max_new_tokens
            and output[-1] not in model.manifest.eos_token_ids
        ):
            _report(f"Stopped at the model's context of {model.manifest.context_length} tokens")
    if not arguments.chat and any(
        new and new[0] in model.manifest.eos_token_ids for new in outputs
    ):
        _report("The model ended its text at once. If it is an instruct model, try --chat")

    rates = []
    if len(times) > 1:
        rates.append(_rate("prefill", sum(map(len, prompts)), times[1] - times[0]))
    if len(times) > 2:
        rates.append(_rate("decode", sum(map(len, outputs)) - len(outputs), times[-1] - times[1]))
    if rates:
        _report("; ".join(rates))


def _rate(phase: str, tokens: int, seconds: float) -> str:
    return f"{phase}: {tokens} token{'s' * (tokens != 1)}, {tokens / seconds:.1f} tokens/s"


def _compile(arguments: Namespace) -> None:
    device = arguments.device or "cpu"
    arch = None
    if arguments.arch is not None:
        arch = checked_arch(device, arguments.arch)
    elif device == "cpu":
        arch = portable_cpu_arch()
    elif _cuda_problem():
        raise UserError("there is no GPU here to compile for; name one, such as --arch sm_90")
    if not arguments.output:
        raise UserError("the output folder's name is empty")
    output = Path(arguments.output).expanduser()
    check_destination(output)
    folder = find_model(arguments.model, _report)
    if is_artifact(folder):
        raise UserError(f"{folder} is compiled already; name the checkpoint that it came from")
    source = CheckpointSource(folder, device, arguments.dtype, arch)
    source.export(output, _report)
    _report(f"Wrote {output} for {device} ({source.manifest.arch}, {source.manifest.dtype})")


def _cuda_problem() -> str | None:
    try:
        open_device("cuda")
    except UserError as error:
        return str(error)
    return None
