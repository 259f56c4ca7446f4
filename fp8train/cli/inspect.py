"""`fp8train inspect`: a checkpoint's layers, schemes and sizes, and its checksums."""

import argparse
import contextlib
import math
import warnings
from collections.abc import Iterator

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.sources import open_source
from fp8train.formats.record import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SRC", help="a file, folder or Hub name that import reads"
    )


def run(args: argparse.Namespace) -> int:
    with warnings_as_notes():
        contents = open_source(args.source)
        verified = contents.verify()
    # Wide enough that no name is cut short when the output is piped.
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 1000
    files = len(contents.files)
    print(f"{args.source}: {contents.format}, {files} {'file' if files == 1 else 'files'}")
    layers = contents.quantized
    if layers:
        console.print(_table(contents))
    size = sum(layer.nbytes for layer in layers.values())
    in_bf16 = sum(2 * math.prod(layer.shape) for layer in layers.values())
    share = f", {size / in_bf16:.0%} of their size in bf16" if in_bf16 else ""
    print(f"{len(layers)} quantized layers: {decimal(size)}{share}")
    others = [entry.nbytes for key, entry in contents.entries.items() if key not in layers]
    print(f"{len(others)} other tensors: {decimal(sum(others))}")
    print(f"{verified} checksums verified" if verified else "This format has no checksums.")
    return 0


def _table(contents: Contents) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("layer", "shape", "scheme", "recipe", "static input", "size"):
        table.add_column(title, overflow="fold", justify="right" if title == "size" else "left")
    for key, layer in contents.quantized.items():
        record = layer.record
        cells = (
            key.removesuffix(".weight"),
            "x".join(map(str, (record.groups, *record.shape) if record.groups else record.shape)),
            f"{record.scheme.kind} {record.scheme.element}",
            str(record.recipe.get("name")),
            _static_input(record),
            decimal(layer.nbytes),
        )
        table.add_row(*(cell if cell.isprintable() else ascii(cell) for cell in cells))
    return table


def _static_input(record: Record) -> str:
    """A stack has one for each matrix, so it gets their range."""
    if record.static_inputs is not None:
        return f"{min(record.static_inputs):.4g} to {max(record.static_inputs):.4g}"
    return "-" if record.static_input is None else f"{record.static_input:.4g}"


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Print what the library reports as lines of the command's own output."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        print(f"note: {warning.message}")
