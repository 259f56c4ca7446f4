"""The `fp8train` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import io
import keyword
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from fp8train.version import __version__

_COMMANDS = {
    "train": "train a small language model in FP8",
    "doctor": "say what this machine supports, and check the kernels",
    "bench": "time the kernels and a layer beside bf16",
    "inspect": "list an FP8 file's layers and verify its checksums",
    "export": "write a folder that transformers and servers load",
    "import": "read another library's FP8 checkpoint",
    "report": "write a run's loss and FP8 health as an HTML page",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console that is not UTF-8
    try:
        # Only the first word, so that no other command's imports are paid for.
        top = _top_parser().parse_args(words[:1] or ["--help"])
        return _run(top.command, words[1:])
    except SystemExit as stop:
        if isinstance(stop.code, int):
            return stop.code
        raise


def _top_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fp8train", description="FP8 training for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fp8train {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _run(command: str, words: list[str]) -> int:
    parser = _Parser(prog=f"fp8train {command}", description=_COMMANDS[command])
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    try:
        suffix = "_" if keyword.iskeyword(command) else ""
        module = importlib.import_module(f"fp8train.cli.{command}{suffix}")
        module.add_arguments(parser)
        status = module.run(parser.parse_intermixed_args(words))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone, as `head` does. Keep Python's own last flush from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return 130
    except (ValueError, TypeError, OSError, RuntimeError, ImportError) as error:
        if "--traceback" in words:
            traceback.print_exc()
        message = " ".join(line.strip() for line in str(error).splitlines())
        print(f"{parser.prog}: error: {message or type(error).__name__}", file=sys.stderr)
        return 1
