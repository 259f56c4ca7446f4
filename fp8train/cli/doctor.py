"""`fp8train doctor`: say what this machine supports, and check the kernels."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from fp8train.doctor import machine, plans
from fp8train.doctor.runner import write_json
from fp8train.kernels.targets import TARGETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        type=str.lower,
        choices=list(TARGETS),
        help="compile for this GPU, which need not be present, and check the machine code",
    )
    parser.add_argument("--only", metavar="TEXT", help="run the checks whose name contains TEXT")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the results here")
    parser.add_argument("--seconds", type=float, default=450, help="time limit (default: 450)")


def run(args: argparse.Namespace) -> int:
    facts = machine.describe()
    for key, value in facts.items():
        print(f"{key}: {value}")
    if machine.version("triton") is None:
        if args.target:
            raise RuntimeError("--target needs the triton package, which is Linux-only")
        print("Triton is not installed, so there are no kernels to check.")
        return 0
    findings: list[dict[str, Any]] = []
    record = {"machine": facts, "target": args.target, "findings": findings}
    write_json(args.json, record)
    if args.target:
        print(f"\nCompiling for {args.target}. Nothing runs.")
        resources = "registers spills  shared  instructions/element"
        print(f"{'':8}{'launch':30}{'kernel':24}{resources}")
        stream = plans.check_machine_code(args.target, args.only, args.seconds)
    else:
        where = "on the GPU" if machine.device().type == "cuda" else "in Triton's interpreter"
        print(f"\nChecking the kernels {where}.")
        stream = plans.check_values(args.only, args.seconds)
    for finding in stream:
        findings.append(finding)
        write_json(args.json, record)
        print(_line(finding), flush=True)
    counts = Counter(finding["status"] for finding in findings)
    print(f"\n{counts['ok']} ok, {counts['FAILED']} failed, {counts['skipped']} skipped")
    return 1 if counts["FAILED"] else 0


def _line(finding: dict[str, Any]) -> str:
    resources = "{kernel:24}{registers:9}{spill_bytes:7}{shared_bytes:8}  "
    resources += f"{finding.get('instructions_per_element') or '':>5}  "
    layout = "{status:8}{name:30}" + (resources if "kernel" in finding else "") + "{detail}"
    return layout.format_map(finding).rstrip()
