"""`fp8train bench`: time the kernels and a layer beside their peers, or tune the tiles."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from fp8train.bench import suite
from fp8train.bench.timing import Row, Shape
from fp8train.doctor import machine
from fp8train.doctor.runner import write_json
from fp8train.kernels import tiles


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        metavar="M,K,N",
        type=_shape,
        action="append",
        help="time a layer of K inputs and N outputs on M tokens; may be repeated",
    )
    parser.add_argument("--only", metavar="TEXT", help="run the cases whose name contains TEXT")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the results here")
    parser.add_argument("--seconds", type=float, default=450, help="time limit (default: 450)")
    parser.add_argument(
        "--tune", action="store_true", help="time our GEMM tiles and cuBLAS, and keep the winners"
    )


def _shape(text: str) -> Shape:
    sizes = [part.strip() for part in text.lower().replace("x", ",").split(",")]
    if len(sizes) != 3 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"expected three positive integers M,K,N, got {text!r}")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])


def run(args: argparse.Namespace) -> int:
    stream = _tuning(args) if args.tune else suite.run(args.shape, args.only, args.seconds)
    facts = machine.describe()
    for key, value in facts.items():
        print(f"{key}: {value}")
    rows: list[Row] = []
    record: dict[str, object] = {"machine": facts, "rows": rows}
    write_json(args.json, record)
    scored = machine.device().type == "cuda" and not (args.shape or args.tune)
    heading = (
        f"{'case':42}{'shape':22}{'ours':>12}  speed beside each peer (above 1: ours is faster)"
    )
    print("" if args.tune else f"\n{heading}")
    for row in stream:
        rows.append(row)
        if scored:
            record["targets"] = [
                {**target._asdict(), "result": mean, "rows": count}
                for target, mean, count in suite.score(rows)
            ]
        write_json(args.json, record)
        print(_tuning_line(row) if args.tune else _line(row), flush=True)
    if args.tune:
        print(f"Later runs read the table from {tiles.user_path()}.")
    if scored:
        print("\nTargets for an H100, as geometric means:")
        for target, mean, count in suite.score(rows):
            result = "not measured" if mean is None else f"{mean:.2f}× over {count} rows"
            missed = "  MISSED" if mean is not None and mean < target.least else ""
            print(f"  {target.case} ≥ {target.least:.3g}× {target.peer}: {result}{missed}")
    return 1 if any("error" in row for row in rows) else 0


def _line(row: Row) -> str:
    ours, parts = "", [row.get("note"), row.get("unit")]
    if "error" in row:
        ours, parts = "FAILED", [row["error"]]
    elif "value" in row:
        ours = f"{row['value']:.4g}"
    elif "seconds" in row:
        peers = dict(row["seconds"])
        own = peers.pop("ours")
        ours = f"{own * 1e3:.3f} ms"
        parts = [*(f"{seconds / own:.2f}× {peer}" for peer, seconds in peers.items()), *parts]
    elif "bytes" in row:
        peers = dict(row["bytes"])
        own = peers.pop("ours")
        ours = f"{own / 2**20:.0f} MiB"
        parts[:0] = [f"{own / size:.3f} times the bytes of {peer}" for peer, size in peers.items()]
    shape = ",".join(map(str, row.get("shape", ())))
    return f"{row['case']:42}{shape:22}{ours:>12}  {', '.join(filter(None, parts))}".rstrip()


def _tuning_line(row: Row) -> str:
    return f"{row['case']}: " + (f"FAILED, {row['error']}" if "error" in row else row["note"])


def _tuning(args: argparse.Namespace) -> Iterator[Row]:
    if args.shape:
        raise ValueError("--tune takes no --shape: it times shapes of its own")
    if machine.device().type != "cuda":
        raise RuntimeError("--tune needs a GPU with FP8 (sm_89 or later), and Triton")
    from fp8train.bench import tuning

    return tuning.sweep("cuda", args.seconds, args.only)
