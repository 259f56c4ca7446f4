"""Which GEMM runs where, and the tile table."""

import json

import pytest
import torch

from fp8train import quantize
from fp8train.doctor import gemm_checks
from fp8train.kernels import matmul
from fp8train.kernels.triton import runtime, tiles
from fp8train.kernels.triton.tiles import Tile

interpreted = pytest.mark.skipif(not runtime.INTERPRETED, reason="a GPU runs only its own paths")
H100 = runtime.TARGETS["sm_90"]


@interpreted
@pytest.mark.parametrize(
    ("target", "pair"),
    [
        *(
            ("sm_89", pair)
            for pair in (
                "tensor fast",
                "row promoted",
                "blockwise 128×128",
                "blockwise 1×128",
                "nvfp4",
            )
        ),
        *(("sm_100", pair) for pair in ("tensor promoted", "mxfp8", "nvfp4")),
        *(("sm_120", pair) for pair in ("row fast", "blockwise 128×128", "mxfp8", "nvfp4")),
    ],
)
def test_other_gpus_kernels_are_right(launches, target, pair):
    with runtime.pretend(runtime.TARGETS[target]._replace(processors=2)):
        gemm_checks.gemm(torch.device("cpu"), pair)
    native = pair in ("mxfp8", "nvfp4") and target != "sm_89"
    assert ("gemm_microscaled" in launches) == native


@interpreted
@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8", "nvfp4"])
def test_a_nan_block_reaches_its_row_only(target, recipe):
    x = torch.randn(5, 160)
    x[2, 150] = torch.inf
    a, b = quantize(x, recipe, role="input"), quantize(torch.randn(7, 160), recipe)
    with runtime.pretend(runtime.TARGETS[target]):
        got = matmul(a, b, backend="triton")
    assert got.isnan().sum(1).tolist() == [0, 0, 7, 0, 0]


def test_any_batch_length_uses_one_of_two_tiles():
    chosen = {tiles.choose(H100, "fast", True, rows, 4096, 2)[0] for rows in range(1, 20000, 37)}
    assert {(tile.m, tile.n) for tile in chosen} == {(128, 256), (64, 128)} and len(chosen) == 2


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8TRAIN_TILES", str(tmp_path / "tiles.json"))
    tiles.families.cache_clear()
    yield tmp_path / "tiles.json"
    tiles.families.cache_clear()
    tiles.plan.cache_clear()


def test_a_tuned_table_overlays_the_packaged_one(table):
    before, tuned = tiles.families(90), Tile(256, 128, 128, 8, 3)
    tiles.write(table, {"sm_90": {"fast": {"large": tuned}}})
    assert tiles.choose(H100, "fast", True, 8192, 8192, 2) == (tuned, 32 * 64)
    assert tiles.families(90)["fast"]["small"] == before["fast"]["small"]
    assert tiles.families(103) == tiles.families(100) != tiles.families(90)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "JSONDecodeError"),
        ({"version": 2, "tiles": {}}, "version 2"),
        (
            {"version": 1, "tiles": {"sm_90": {"promoted": {"large": [128, 128, 256, 8, 3]}}}},
            "k of",
        ),
        ({"version": 1, "tiles": {"sm_90": {"fast": {"large": [100, 128, 128, 8, 3]}}}}, "64, 128"),
    ],
)
def test_a_bad_table_is_named(table, content, message):
    table.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=f"tiles.json is not a tile table.*{message}"):
        tiles.families(90)
