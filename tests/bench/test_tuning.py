"""Tuning, with real launches and checks but with times that the tests dictate."""

import importlib

import pytest
import torch

from fp8train.doctor.runner import Outcome
from fp8train.kernels import choice, cublas, tiles
from fp8train.kernels.compare import Mismatch
from fp8train.kernels.targets import TARGETS
from fp8train.kernels.tiles import Entry, Tile
from tests.support import DEVICE

pytest.importorskip("triton")

from fp8train.bench import tuning
from fp8train.doctor import gemm_checks

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the tests' tiles are those of sm_90")

NARROW, WIDE = Entry(Tile(64, 128, 128, 4, 4)), Entry(Tile(128, 256, 128, 8, 3))
SHAPES = [(16, 64, 32)]


@pytest.fixture
def times(monkeypatch):
    """Seconds by contender; 1 for any other."""
    dictated = {}

    def compare(calls, device, graphed):
        assert graphed and all(call().isfinite().all() for call in calls.values())
        return {name: dictated.get(name, 1.0) for name in calls}

    monkeypatch.setattr(tuning, "compare", compare)
    monkeypatch.setattr(gemm_checks, "_shapes", lambda device: [(20, 48, 32)])
    return dictated


@pytest.mark.parametrize("target", TARGETS)
def test_candidates_begin_with_the_present_tile_and_are_usable(target):
    for family in set(tuning._PAIRS) & set(tiles.families(TARGETS[target].arch)):
        entries = tuning.candidates(TARGETS[target], family, "large")
        assert entries[0] == tiles.families(TARGETS[target].arch)[family]["large"]
        assert len(entries) > 1 and not any(tiles.why_unusable(family, e.tile) for e in entries)
        specialized = any(entry.specialized for entry in entries)
        assert specialized == ((target, family) == ("sm_90", "blockwise"))


@pytest.mark.parametrize("cublas_seconds", [0.99, 1.01])
def test_the_fastest_wins_be_it_cublas(times, cublas_seconds):
    times |= {str(WIDE.tile): 0.5, "cuBLAS": cublas_seconds}
    best, row = tuning.pick("cpu", "fast", [NARROW, WIDE], SHAPES)
    assert best.tile == WIDE.tile and best.gpu and best.triton
    assert best.cublas == (("tensor,tensor", "row,row") if cublas_seconds < 1 else ())
    assert row["beside_cublas"]["tensor,tensor"] == pytest.approx(cublas_seconds)


def test_a_fast_but_wrong_contender_is_passed_over(times, monkeypatch):
    def with_entry(entry, real=gemm_checks.with_entry):
        return lambda *args: real(entry)(*args) * (2 if entry.tile == WIDE.tile else 1)

    monkeypatch.setattr(gemm_checks, "with_entry", with_entry)
    monkeypatch.setattr(cublas, "scaled_product", lambda *a, run=cublas.scaled_product: -run(*a))
    times |= {str(WIDE.tile): 0.5, "cuBLAS": 0.1}
    best, row = tuning.pick("cpu", "fast", [NARROW, WIDE], SHAPES)
    assert (best.tile, best.cublas) == (NARROW.tile, ())
    assert f"passed over {WIDE.tile}" in row["note"] and "passed over cuBLAS" in row["note"]
    tuning.try_candidate("cpu", "fast", NARROW, SHAPES[0])
    with pytest.raises(Mismatch, match="elements differ"):
        tuning.try_candidate("cpu", "fast", WIDE, SHAPES[0])


@pytest.mark.parametrize("seconds", [0.5, 2.0])
def test_the_specialized_kernel_is_kept_only_if_it_wins(times, launches, seconds):
    special = gemm_checks.specialized_entry()
    times[tuning._label(special)] = seconds
    best, _ = tuning.pick("cpu", "blockwise", [NARROW, special], SHAPES)
    assert "gemm_specialized" in launches
    assert (best.tile, best.specialized) == (
        NARROW.tile,
        special.specialized if seconds < 1 else None,
    )


def test_a_sweep_saves_each_winner_and_keeps_what_it_did_not_time(table, times, monkeypatch):
    def run_here(jobs, **limits):
        for job in jobs:
            module, name = job.function.split(":")
            if name == "try_candidate":
                crashes = job.name == "chunked large" or job.arguments[2].tile[:2] != (128, 128)
                yield Outcome(job, error="crashed" if crashes else None)
            else:
                yield Outcome(job, getattr(importlib.import_module(module), name)(*job.arguments))

    monkeypatch.setattr(tuning, "run_jobs", run_here)
    monkeypatch.setitem(tuning.SHAPES, "large", SHAPES)
    monkeypatch.setattr(tuning, "_PAIRS", {key: tuning._PAIRS[key] for key in ("fast", "chunked")})
    tiles.write(table, {"sm_89": {"fast": {"small": NARROW}}})
    times["cuBLAS"] = 0.5
    rows = list(tuning.sweep("cpu", 100, only="large"))
    assert rows[-1] == {"case": "chunked large", "error": "no candidate passed; the last: crashed"}
    saved = tiles.read(table)
    assert saved["sm_89"] == {"fast": {"small": NARROW}} and list(saved["sm_90"]) == ["fast"]
    assert saved["sm_90"]["fast"]["large"].tile[:2] == (128, 128)

    choice.forget()
    key = gemm_checks.PAIRS["tensor fast"][0].key
    product = choice.Product(8192, 4096, 8192, key, key, 0, torch.bfloat16)
    assert choice.choose(product, TARGETS["sm_90"], True).implementation == "cublas"
