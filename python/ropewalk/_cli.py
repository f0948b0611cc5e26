"""The `ropewalk` command: its arguments, and how it reports failure."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ropewalk import _info
from ropewalk._models.errors import UserError
from ropewalk._models.target import DTYPES

_MODEL_HELP = "a Hugging Face name or a folder"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# The last two are how the library and TVM refuse a setting or report a full device.
_REFUSALS = (UserError, OSError, MemoryError, ValueError, RuntimeError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ropewalk: error: {message} (see {self.prog} --help)\n")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, but got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ropewalk",
        description="Run language models through TVM's paged KV cache on ropewalk's kernels.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    generate = command("generate", "continue prompts, by greedy decoding unless told to sample")
    generate.add_argument("model", metavar="MODEL", help=f"{_MODEL_HELP}, compiled or not")
    generate.add_argument(
        "prompts", metavar="PROMPT", nargs="+", help="- is standard input; several run as one batch"
    )
    generate.add_argument(
        "--chat", action="store_true", help="answer each prompt, in the checkpoint's chat template"
    )
    generate.add_argument(
        "--max-new-tokens", metavar="N", type=_count, default=32, help="default: 32"
    )
    generate.add_argument(
        "--temperature", metavar="T", type=float, help="default: 0, or 1 with any of the next three"
    )
    generate.add_argument("--top-k", metavar="K", type=_count, help="keep the K likeliest tokens")
    generate.add_argument(
        "--top-p", metavar="P", type=float, help="keep the likeliest tokens, until they sum to P"
    )
    generate.add_argument("--seed", metavar="N", type=_count, help="default: 0")
    generate.add_argument(
        "--json", action="store_true", help="print one JSON object for each prompt, one a line"
    )

    compile_ = command("compile", "write a folder that runs without TVM's compiler or nvcc")
    compile_.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    compile_.add_argument(
        "-o", "--output", metavar="DIR", required=True, help="the folder to write"
    )
    compile_.add_argument(
        "--arch", help="such as sm_90 or x86-64-v3; default: this machine's, without AVX-512"
    )

    for each in (generate, compile_):
        each.add_argument("--device", choices=("cpu", "cuda"), help="default: cpu")
        each.add_argument(
            "--dtype", choices=DTYPES, help="default: float32 on cpu, float16 on cuda"
        )

    command("info", "show the build and the devices")
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse leaves over the prompts that follow a flag, if others came before it.
    if rest:
        end = rest.index("--") if "--" in rest else len(rest)
        if arguments.command != "generate" or any(word.startswith("-") for word in rest[:end]):
            parser.error(f"unrecognized arguments: {shlex.join(rest)}")
        arguments.prompts += rest[:end] + rest[end + 1 :]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    if sys.stderr is None:  # It is closed, and print would use stdout in its place.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    arguments = _parse(argv)
    received: list[int] = []

    def interrupt(number: int, frame: object) -> NoReturn:
        received.append(number)
        raise KeyboardInterrupt  # Unwinds, so that nothing half written stays behind.

    previous = {number: signal.signal(number, interrupt) for number in _STOP_SIGNALS}
    try:
        if sys.stdout is None and arguments.command != "compile":
            raise UserError("standard output is closed")
        if arguments.command == "info":
            print(_info.describe())
        else:
            from ropewalk._models import commands  # It needs TVM, which is slow to import.

            commands.run(arguments)
        print(end="", flush=True)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (Exception, KeyboardInterrupt) as error:
        # An interrupt that passes through TVM's C++ comes back as some other exception.
        if received or isinstance(error, KeyboardInterrupt):
            print("ropewalk: interrupted", file=sys.stderr)
            return 128 + (received[0] if received else signal.SIGINT)
        if not isinstance(error, _REFUSALS) or os.environ.get("TVM_BACKTRACE") == "1":
            raise
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"ropewalk: error: {message}", file=sys.stderr)
        return 1
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _drop_unwritable_output()
    return 0


def _drop_unwritable_output() -> None:
    """Python would otherwise try again when it exits, and print the exception."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
