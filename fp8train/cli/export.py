"""`fp8train export`: a folder for transformers and servers."""

import argparse

from fp8train.checkpoint import export
from fp8train.checkpoint.export_options import FORMATS
from fp8train.cli.inspect import warnings_as_notes
from fp8train.demo import saved
from fp8train.demo.exporting import export_run
from fp8train.recipes.names import RECIPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SRC",
        help="a `train` run, an FP8 file, a trainer's checkpoint or a Hugging Face folder",
    )
    parser.add_argument("out", metavar="OUT", help="the folder to write; for comfyui, the file")
    parser.add_argument(
        "--format", default=FORMATS[0], help=f"{', '.join(FORMATS)} (default: %(default)s)"
    )
    parser.add_argument(
        "--base", metavar="HF_DIR_OR_NAME", help="where the config and tokenizer come from"
    )
    parser.add_argument("--recipe", help=f"quantize afresh with one of {', '.join(RECIPES)}")
    parser.add_argument("--force", action="store_true", help="replace the model that is in OUT")


def run(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in ("format", "recipe", "force")}
    with warnings_as_notes():
        if (found := saved.find(args.source, open_weights=not args.base)) is None:
            export(args.source, args.out, base=args.base, **options)
        elif args.base:
            raise ValueError(
                "a run of `fp8train train` has its own config and tokenizer; drop --base"
            )
        else:
            export_run(found, args.out, **options)
    print(f"Wrote {args.out} ({args.format}).")
    return 0
