"""The choice of GEMM, and the table behind it."""

import json
import logging
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8train import quantize
from fp8train.formats import Scheme
from fp8train.kernels import backends, choice, cublas, matmul, scaled_mm, tiles
from fp8train.kernels.choice import Product, choose
from fp8train.kernels.interface import Epilogue
from fp8train.kernels.targets import TARGETS
from fp8train.kernels.tiles import SPECIALIZED, Entry, Tile
from tests.support import DEVICE

H100 = TARGETS["sm_90"]
TENSOR, ROW = Scheme("tensor").key, Scheme("row").key
STRIP, SQUARE = Scheme("block").key, Scheme("block", block_rows=128).key
LARGE = Product(8192, 4096, 4096, TENSOR, TENSOR, 1024)
BLOCKWISE = LARGE._replace(a=STRIP, b=SQUARE, promote_every=128)
TUNED = Tile(128, 128, 128, 8, 3)


def tune(table, family, entry):
    tiles.write(table, {"sm_90": {family: dict.fromkeys(tiles.SIZES, entry)}})
    choice.forget()


def test_a_product_and_its_choice_print(caplog):
    choice.forget()
    with caplog.at_level(logging.DEBUG, "fp8train"):
        choose(LARGE, H100)
    assert caplog.messages == [
        "8192×4096×4096, e4m3 by e4m3 to torch.bfloat16, tensor,tensor scales, "
        "promoted every 1024: Triton chunked, 128×128×128, 8 warps, 6 stages"
    ]


def test_any_batch_length_uses_one_of_two_tiles():
    products = (LARGE._replace(rows=rows, promote_every=0) for rows in range(1, 20000, 37))
    chosen = {choose(product, H100).tile for product in products}
    assert {(tile.m, tile.n) for tile in chosen} == {(128, 256), (64, 128)} and len(chosen) == 2


@given(st.integers(1, 600).map(lambda n: 16 * n), st.integers(0, 20).map(lambda n: 128 * n))
def test_only_a_short_or_unlimited_sum_takes_the_fast_tile(depth, interval):
    for target in ("sm_89", "sm_90"):
        chosen = choose(LARGE._replace(depth=depth, promote_every=interval), TARGETS[target], True)
        assert chosen.implementation == "triton"
        if interval == 0 or depth <= interval:
            assert chosen.family == "fast"
        else:
            assert chosen.family == ("promoted" if interval == 128 else "chunked")


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has its own families")
def test_the_public_products_still_promote_every_128(monkeypatch):
    from fp8train.kernels.triton import gemms

    families = []
    monkeypatch.setattr(gemms, "multiply", lambda a, b, chosen, _: families.append(chosen.family))
    q = quantize(torch.ones(16, 144), "current")
    matmul(q, q, backend="triton")
    for fast in (False, True):
        scaled_mm(q.data, q.data.t(), q.scales, q.scales, fast_accum=fast, backend="triton")
    assert families == ["promoted", "promoted", "fast"]


def test_the_packaged_table_stays_on_triton():
    packaged = tiles.read(tiles.PACKAGED).values()
    entries = [entry for arch in packaged for sizes in arch.values() for entry in sizes.values()]
    assert entries and not any(entry.cublas for entry in entries)


def test_a_tuned_table_overlays_the_packaged_one(table):
    before = tiles.families(90)
    tiles.write(table, {"sm_90": {"chunked": {"large": Entry(TUNED)}}})
    assert choose(LARGE, H100).tile == before["chunked"]["large"].tile  # a run keeps its table
    choice.forget()
    assert choose(LARGE, H100).tile == TUNED
    assert tiles.families(90)["chunked"]["small"] == before["chunked"]["small"]
    assert tiles.families(103) == tiles.families(100) != tiles.families(90)


def test_a_version_1_table_loads_and_survives_a_rewrite(table):
    table.write_bytes(Path(__file__).with_name("tiles_version_1.json").read_bytes())
    for _ in range(2):
        assert choose(LARGE._replace(promote_every=0), H100).tile == Tile(256, 128, 128, 8, 3)
        assert choose(LARGE._replace(promote_every=128), H100).tile == Tile(64, 128, 128, 4, 4, 2)
        assert (
            choose(LARGE, H100).tile == tiles.read(tiles.PACKAGED)["sm_90"]["chunked"]["large"].tile
        )
        tiles.write(table, tiles.read(table))
        choice.forget()


@pytest.mark.parametrize(
    ("changes", "taken"),
    [
        ({}, True),
        ({"rows": 8191, "out_dtype": torch.float32}, True),
        ({"bias": torch.bfloat16}, True),
        ({"bias": torch.float32}, False),
        ({"a": ROW, "b": ROW}, False),
        ({"cols": 4100}, False),
        ({"layout": "strided"}, False),
        ({"records_amax": True}, False),
        ({"out_dtype": torch.float8_e4m3fn}, False),
    ],
)
def test_cublas_takes_what_it_won_and_can_do_without_a_copy(table, changes, taken):
    tune(table, "chunked", Entry(TUNED, cublas=("tensor,tensor",)))
    product = LARGE._replace(**changes)
    assert choose(product, H100, True).implementation == ("cublas" if taken else "triton")
    assert choose(product, H100).implementation == "triton"


@pytest.mark.skipif(DEVICE != "cpu", reason="the table is that of sm_90")
@pytest.mark.parametrize(("name", "expected"), [("auto", []), ("triton", ["gemm_dense"])])
def test_only_auto_follows_the_table_to_cublas(table, launches, monkeypatch, name, expected):
    monkeypatch.setattr(backends, "why_no_triton", lambda device: None)
    tune(table, "fast", Entry(TUNED, cublas=("tensor,tensor",)))
    q = quantize(torch.randn(32, 64), "current", backend="reference")
    backend = backends.resolve.__wrapped__(name, torch.device("cpu"))
    got = backend.matmul(q, q, 0, Epilogue(out_dtype=torch.float32, leading=(2, 16)))
    assert launches == expected
    torch.testing.assert_close(got, (q.dequantize() @ q.dequantize().t()).view(2, 16, 32))


@pytest.mark.parametrize(("interval", "fast"), [(0, True), (128, False), (256, True), (1024, True)])
def test_cublas_promotes_unless_the_sum_is_short(monkeypatch, interval, fast):
    seen = []
    monkeypatch.setattr(torch, "_scaled_mm", lambda *_, **o: seen.append(o) or torch.ones(16, 16))
    q = quantize(torch.ones(16, 256), "current")
    cublas.matmul(q, q, interval, Epilogue())
    assert seen[0]["use_fast_accum"] is fast


def test_the_specialized_kernel_needs_its_own_compiler_and_an_aligned_output(table):
    triton = pytest.importorskip("triton")
    tune(table, "blockwise", Entry(TUNED, SPECIALIZED, triton=triton.__version__))
    assert choose(BLOCKWISE, H100).implementation == "specialized"
    assert choose(BLOCKWISE._replace(cols=4100), H100)[::3][:2] == ("triton", TUNED)
    tune(table, "blockwise", Entry(TUNED, SPECIALIZED, triton="3.0.0"))
    assert choose(BLOCKWISE, H100)[::3][:2] == ("triton", TUNED)


def with_entry(family, entry):
    return {"version": 2, "tiles": {"sm_90": {family: {"large": entry}}}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "JSONDecodeError"),
        ({"version": 3, "tiles": {}}, "version 3"),
        (with_entry("promoted", [128, 128, 256, 8, 3]), "k of"),
        (with_entry("chunked", {"tile": [128, 128, 256, 8, 3]}), "k of"),
        (with_entry("fast", [100, 128, 128, 8, 3]), "64, 128"),
        (with_entry("fast", {"tile": TUNED, "cublas": "tensor,tensor"}), "must be a list"),
        (with_entry("fast", {"tiles": TUNED}), "tiles"),
        (with_entry("blockwise", {"tile": TUNED, "specialized": TUNED}), "4 warps"),
    ],
)
def test_a_bad_table_is_named(table, content, message):
    table.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=f"tiles.json is not a tile table.*{message}"):
        tiles.families(90)
