"""Running jobs in worker processes, so that a crash or a hang costs one job and not the run.

A faulty kernel poisons its CUDA context, so a worker is replaced after any failure.
"""

import importlib
import json
import multiprocessing
import os
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

# How many workers to give jobs that mostly compile, which takes one core for each kernel.
COMPILERS = max(1, min(8, (os.cpu_count() or 1) // 2))
# Ends the error of a job that had too little time, and so showed no fault.
OUT_OF_TIME = "seconds were used up"
# A job that had this long and gave no answer has hung.
_AMPLE_SECONDS = 40

_starting = threading.Lock()


class Job(NamedTuple):
    name: str
    function: str  # "module:name"
    arguments: tuple[Any, ...] = ()
    environment: Mapping[str, str] | None = None  # if given, it runs in a process of its own


class Outcome(NamedTuple):
    job: Job
    value: Any = None
    error: str | None = None


def run_jobs(
    jobs: Sequence[Job],
    *,
    seconds: float,
    seconds_per_job: float,
    workers: int = 1,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Outcome]:
    """Yield an outcome for every job, in order. Jobs that `seconds` leaves no time for say so."""
    deadline = time.monotonic() + seconds
    everyone = [_Worker(dict(environment or {})) for _ in range(workers)]
    idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
    for worker in everyone:
        idle.put(worker)

    def run(job: Job) -> Outcome:
        left = deadline - time.monotonic()
        if left <= 0:
            return Outcome(job, error=f"not run: the {seconds:g} {OUT_OF_TIME}")
        worker = idle.get()
        try:
            outcome = worker.run(job, min(left, seconds_per_job))
        finally:
            idle.put(worker)
        if (
            outcome.error is not None
            and outcome.error.startswith("no answer")
            and left < min(seconds_per_job, _AMPLE_SECONDS)
        ):
            return outcome._replace(error=f"{outcome.error}, when the {seconds:g} {OUT_OF_TIME}")
        return outcome

    pool = ThreadPoolExecutor(workers)
    try:
        yield from pool.map(run, jobs)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in everyone:
            worker.stop()


class _Worker:
    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._process: Any = None

    def run(self, job: Job, seconds: float) -> Outcome:
        if job.environment:
            self.stop()
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            # The worker must start with these, since the loader and torch read them at once.
            with (
                _starting,
                mock.patch.dict(os.environ, {**self._environment, **(job.environment or {})}),
            ):
                self._process.start()
            theirs.close()
        process = self._process
        try:
            self._pipe.send(job)
            answered = self._pipe.poll(seconds)
            value, error = (
                self._pipe.recv() if answered else (None, f"no answer in {seconds:.0f} s")
            )
        except (EOFError, OSError):
            process.join(5)
            value, error = None, f"crashed with exit status {process.exitcode}"
        if error is not None or job.environment:
            self.stop()
        return Outcome(job, value, error)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.join()


def _serve(pipe: Connection) -> None:
    while True:
        try:
            job = pipe.recv()
        except (EOFError, KeyboardInterrupt):
            return
        try:
            module, name = job.function.split(":")
            pipe.send((getattr(importlib.import_module(module), name)(*job.arguments), None))
        except Exception as error:
            while error.__cause__ is not None and isinstance(error.__cause__, Exception):
                error = error.__cause__
            pipe.send((None, f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"))


def write_json(path: Path | None, content: Mapping[str, Any]) -> None:
    """Replace `path` in one step: called after each job, so a killed run keeps its results."""
    if path is not None:
        partial = path.with_name(f".{path.name}.partial")
        partial.write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")
        partial.replace(path)
