"""`fp8train train`: train the demo model, then reload its FP8 file."""

import argparse
import os
import shlex

from fp8train.cli import train_help
from fp8train.demo import config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="SETTING",
        help="a YAML file, then any number of key=value, which override it",
    )
    parser.add_argument("--force", action="store_true", help="replace a run that is in out=")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = train_help.epilog()


def run(args: argparse.Namespace) -> int:
    files = [word for word in args.settings if "=" not in word or os.path.isfile(word)]
    if len(files) > 1:
        raise ValueError(
            f"expected one config file at most, got {', '.join(map(repr, files))}; "
            "write settings as key=value, with no spaces"
        )
    overrides = [word for word in args.settings if word not in files]
    settings = config.load(files[0] if files else None, overrides)

    from fp8train.demo.run import train  # Lightning takes seconds to import

    if (result := train(settings, force=args.force)) is not None:
        print(f"\nValidation loss of the trained model: {result.trained_loss:.4f}")
        print(f"Validation loss after reloading:      {result.reloaded_loss:.4f}")
        print(f"Reloaded from {result.file}\n\nSample:\n{result.sample}")
        out = result.file.parent
        command = shlex.join(["fp8train", "export", str(out), str(out / "served")])
        print(f"\nTo load the model in transformers, export it:\n  {command}")
    return 0
