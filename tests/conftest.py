"""Shared set-up: one torch thread, seeded randomness, and the interpreter where there is no GPU."""

import os

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _no_tuned_tiles(tmp_path_factory):
    os.environ["FP8TRAIN_TILES"] = str(tmp_path_factory.mktemp("tiles") / "tiles.json")


@pytest.fixture
def launches(monkeypatch):
    """The names of the Triton kernels that the test launches, in order."""
    pytest.importorskip("triton")
    from fp8train.kernels.triton.history import update_gains

    names, kind = [], type(update_gains)
    run = kind.run

    def recording(kernel, *args, **options):
        names.append(kernel.fn.__name__)
        return run(kernel, *args, **options)

    monkeypatch.setattr(kind, "run", recording)
    return names
