"""Doctor's two runs, as streams of findings."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from fp8train.doctor import machine, stub_library
from fp8train.doctor.checks import CHECKS
from fp8train.doctor.runner import COMPILERS, Job, Outcome, run_jobs

# "status" is "ok", "skipped" or "FAILED"; the rest depends on the run.
Finding = dict[str, Any]

# For workers that check kernels side by side, and say more than the self-check would.
CHECKING = {"FP8TRAIN_SELF_CHECK": "0", "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "2")}


def select(names: Sequence[str], only: str | None) -> list[str]:
    chosen = [name for name in names if only is None or only.lower() in name.lower()]
    if not chosen:
        raise ValueError(f"--only {only!r} is part of no name; the names are: {', '.join(names)}")
    return chosen


def _run(jobs: list[Job], seconds: float, environment: dict[str, str]) -> Iterator[Outcome]:
    environment = {**CHECKING, **environment}
    return run_jobs(
        jobs, seconds=seconds, seconds_per_job=180, workers=COMPILERS, environment=environment
    )


def check_values(only: str | None, seconds: float) -> Iterator[Finding]:
    """On the GPU if there is one that has FP8, and otherwise in the interpreter."""
    device = machine.device().type
    function = "fp8train.doctor.checks:run_check"
    jobs = [Job(name, function, (name, device)) for name in select(list(CHECKS), only)]
    for job, skipped, error in _run(jobs, seconds, {"TRITON_INTERPRET": str(int(device == "cpu"))}):
        status = "FAILED" if error else "skipped" if skipped else "ok"
        yield {"name": job.name, "status": status, "detail": error or skipped or ""}


def check_machine_code(target: str, only: str | None, seconds: float) -> Iterator[Finding]:
    from fp8train.doctor.compiled import launches

    function = "fp8train.doctor.compiled:inspect_launch"
    jobs = [Job(name, function, (target, name)) for name in select(list(launches(target)), only)]
    for job, kernels, error in _run(jobs, seconds, stub_library.environment()):
        if error:
            yield {"name": job.name, "status": "FAILED", "detail": error}
        for kernel in kernels or ():
            status = "FAILED" if kernel["faults"] else "ok"
            detail = "; ".join(kernel["faults"]) or ", ".join(kernel["features"])
            yield {"name": job.name, "status": status, "detail": detail, **kernel}
