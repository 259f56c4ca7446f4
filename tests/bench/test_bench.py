"""That the benchmarks run and add up. No test here judges a time."""

import json

import pytest

from fp8train.bench import memory, suite
from fp8train.cli import main
from fp8train.doctor.runner import Job, Outcome, run_jobs
from fp8train.recipes import DelayedScaling
from tests.support import DEVICE, RECIPES

pytest.importorskip("triton")


def test_bench_times_a_shape_beside_its_peers(tmp_path, capsys):
    assert main(["bench", "--shape", "32,64,48", "--json", str(tmp_path / "bench.json")]) == 0
    record = json.loads((tmp_path / "bench.json").read_text())
    assert "torch" in record["machine"]
    rows = record["rows"]
    assert all(min(row["seconds"].values()) > 0 and len(row["seconds"]) > 1 for row in rows)
    cases = {row["case"] for row in rows}
    assert cases >= {f"{kind} {recipe}" for kind in ("cast", "layer") for recipe in RECIPES}
    assert "torchao" in rows[-1]["seconds"]
    assert "× torchao" in capsys.readouterr().out


def test_the_other_kernels_and_the_block_run():
    from fp8train.bench import kernels, layers

    others = (kernels.swizzle, kernels.transpose, kernels.norm, kernels.swiglu, kernels.update)
    rows = [row for run in (*others, layers.beside_cublas) for row in run(DEVICE, (16, 64, 16))]
    rows += layers.block(DEVICE, 1, 8, 512)
    assert len(rows) == 11 and all(row["seconds"]["ours"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "1,2"], "expected three positive integers M,K,N, got '1,2'"),
        (["--shape", "1,0,2"], "expected three positive integers"),
        (["--tune", "--only", "x"], "--tune takes none of"),
        (["--json", "/no/such/folder/out.json"], "No such file"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["bench", *arguments]) != 0
    assert message in capsys.readouterr().err


def test_targets_are_geometric_means_of_the_rows_that_have_the_peer():
    rows = [
        {"case": "GEMM row fast", "seconds": {"ours": 1.0, "_scaled_mm": 2.0}},
        {"case": "GEMM row promoted", "seconds": {"ours": 8.0, "_scaled_mm": 1.0}},
        {"case": "GEMM row fast", "error": "crashed"},
    ]
    scored = {
        t.case: (mean, count) for t, mean, count in suite.score(rows) if t.peer == "_scaled_mm"
    }
    assert scored["GEMM row"] == (pytest.approx(0.5), 2)
    assert scored["GEMM tensor"] == (None, 0)


def test_launch_counts():
    job = Job("host", "fp8train.bench.host:costs")
    environment = {"TRITON_INTERPRET": "0"}
    (outcome,) = run_jobs([job], seconds=500, seconds_per_job=500, environment=environment)
    assert outcome.error is None
    assert [row["value"] for row in outcome.value if row["unit"] == "launches"] == [9, 1, 1]


def test_torchs_own_launches_are_counted_too():
    import torch

    from fp8train.bench.host import count_launches

    x = torch.empty(4, 4)
    assert count_launches(lambda: x.t().contiguous().zero_(), []) >= 2
    assert count_launches(lambda: x.new_empty(16).view(4, 4).t(), []) == 0


def test_a_llama_block_saves_fewer_bytes_than_bf16():
    plain, ours = memory.llama_block(None), memory.llama_block(DelayedScaling())
    lean = memory.llama_block(DelayedScaling(recompute_weight=True), fuse=True)
    assert ours.per_token <= 0.94 * plain.per_token
    assert lean.per_token <= 0.85 * plain.per_token
    assert [round(saved.per_parameter, 2) for saved in (plain, ours, lean)] == [0, 1, 0]


def test_tuning_keeps_the_fastest_tile_that_is_right(tmp_path, monkeypatch):
    from fp8train.bench import tuning
    from fp8train.kernels.triton import runtime, tiles

    def run_here(jobs, **limits):
        """Narrow tiles are said to be quickest, but the narrowest to be wrong."""
        for job in jobs:
            tile = job.arguments[2]
            if job.function.endswith("time_tile"):
                yield Outcome(job, tile.m * tile.n + tile.stages)
            else:
                yield Outcome(job, error="wrong" if tile.m == 64 else None)

    monkeypatch.setenv("FP8TRAIN_TILES", str(tmp_path / "new" / "tiles.json"))
    monkeypatch.setattr(tuning, "run_jobs", run_here)
    with runtime.pretend(runtime.TARGETS["sm_90"]):
        lines = list(tuning.sweep("cpu", 100))
    table = tiles.read(tiles.user_path())["sm_90"]
    assert any("passed over Tile(m=64" in line and line.endswith("wrong") for line in lines)
    assert sum("the best of" in line for line in lines) == 8 and set(table) == {
        "fast",
        "promoted",
        "blockwise",
        "bf16",
    }
    assert {tile[:2] for sizes in table.values() for tile in sizes.values()} == {(128, 128)}
    assert tiles.families(90)["fast"] == table["fast"]
    tiles.families.cache_clear()
    tiles.plan.cache_clear()


def test_a_candidate_tile_is_really_launched_and_checked(launches):
    from fp8train.bench import tuning
    from fp8train.kernels.triton.tiles import Tile

    assert tuning.time_tile(DEVICE, "fast", Tile(64, 64, 128, 4, 2), [(8, 16, 16)]) > 0
    tuning.check_tile(DEVICE, "fast", Tile(256, 128, 128, 8, 2))
    assert "gemm_dense" in launches
