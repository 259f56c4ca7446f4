"""Shared set-up: one torch thread, seeded randomness, and the interpreter where there is no GPU."""

import gc
import os
import subprocess

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # In the interpreter it would take longer than the tests. Its own tests turn it on.
    os.environ["FP8TRAIN_SELF_CHECK"] = "0"
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("backend") in (
            "triton",
            "cublas",
        ):
            item.add_marker(pytest.mark.gpu)
    # Compiling for every GPU takes half of the suite's time, so one process starts with that.
    items.sort(key=lambda item: item.path.name != "test_machine_code.py")


def pytest_collection_finish():
    # The imported libraries are millions of objects, which every full collection would walk.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _no_tuned_tiles(tmp_path_factory):
    os.environ["FP8TRAIN_TILES"] = str(tmp_path_factory.mktemp("tiles") / "tiles.json")


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Where this test's tuned GEMM table goes."""
    from fp8train.kernels import choice

    monkeypatch.setenv("FP8TRAIN_TILES", str(tmp_path / "tuned" / "tiles.json"))
    (tmp_path / "tuned").mkdir()
    choice.forget()
    yield tmp_path / "tuned" / "tiles.json"
    choice.forget()


@pytest.fixture
def real_driver(tmp_path, monkeypatch):
    """Makes new processes find a libcuda that is not our stand-in, as on a machine with a GPU."""
    folder = tmp_path / "driver"
    folder.mkdir()
    command = ["cc", "-shared", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run(command, input=b"int another_driver;", cwd=folder, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def launches(monkeypatch):
    """The names of the Triton kernels that the test launches, in order."""
    pytest.importorskip("triton")
    from fp8train.kernels.triton.launching import Launcher

    names, run = [], Launcher.run

    def recording(launcher, on, args):
        run(launcher, on, args)
        names.append(launcher._kernel.fn.__name__)

    monkeypatch.setattr(Launcher, "run", recording)
    return names
