"""`fp8train report`: a run's loss and FP8 health as one HTML page."""

import argparse
import sys
from pathlib import Path

from fp8train.health.report import write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN_DIR",
        help="a run's directory, or one that holds runs; the losses of several are overlaid",
    )
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        help="the page to write (default: report.html in the first RUN_DIR)",
    )


def run(args: argparse.Namespace) -> int:
    out = args.out or args.runs[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out must name an .html file, got {out}")
    for reported in write_report(args.runs, out):
        for note in reported.notes:
            print(f"{reported.name}: {note}", file=sys.stderr)
    print(f"Wrote {out}")
    return 0
