"""Running a test's body on real gloo ranks, which start once and serve test after test."""

import atexit
import datetime
import functools
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 240
# Imported once, by the process that all ranks are forked from.
_PRELOADED = [
    "lightning.pytorch",
    "pytest",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
]

_running = {}


def on_ranks(world_size):
    """Run the decorated test on every rank. Its arguments must pickle."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            if world_size not in _running:
                _running[world_size] = _Ranks(world_size)
            try:
                _running[world_size].run(test.__module__, test.__name__, arguments)
            except BaseException:
                # The survivors may be stuck in a collective.
                _running.pop(world_size).stop()
                raise

        return pytest.mark.slow(launch)

    return decorate


class _Ranks:
    def __init__(self, world_size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self.directory = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            arguments = (rank, world_size, self.directory.name, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()
        atexit.register(self.stop)

    def run(self, *request):
        for pipe in self.pipes:
            pipe.send(request)
        waiting, deadline = list(self.pipes), time.monotonic() + TIMEOUT_SECONDS
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                pytest.fail(f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang")
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = "the process died"
                if failure:
                    pytest.fail(f"rank {self.pipes.index(pipe)}: {failure}", pytrace=False)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.directory.cleanup()


def _serve(rank, world_size, directory, pipe):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        CUDA_VISIBLE_DEVICES="",
        LOCAL_RANK=str(rank),
    )
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(os.path.join(directory, "store"), world_size),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=TIMEOUT_SECONDS),
    )
    while True:
        module, name, arguments = pipe.recv()
        try:
            if module not in sys.modules:
                importlib.import_module(module)
                gc.collect()
                gc.freeze()  # as in conftest.py
            torch.manual_seed(0)
            getattr(sys.modules[module], name).__wrapped__(**arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
