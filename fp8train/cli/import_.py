"""`fp8train import`: another library's FP8 checkpoint as a native file, or in high precision."""

import argparse

from fp8train.checkpoint.importing import import_checkpoint, was_dequantized
from fp8train.cli.inspect import warnings_as_notes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SRC",
        help="another library's FP8 folder or file, or owner/name on the Hugging Face Hub",
    )
    parser.add_argument("out", metavar="OUT", help="the file to write, or the folder")
    parser.add_argument("--dequantize", action="store_true", help="write a high-precision folder")
    parser.add_argument("--force", action="store_true", help="replace OUT")


def run(args: argparse.Namespace) -> int:
    with warnings_as_notes():
        read = import_checkpoint(
            args.source, args.out, dequantize=args.dequantize, force=args.force
        )
    done = "dequantized" if args.dequantize else "kept as they were"
    count = len(read.quantized) + (len(was_dequantized(read)) if args.dequantize else 0)
    print(f"Wrote {args.out}: {count} layers of a {read.format} checkpoint, {done}.")
    return 0
