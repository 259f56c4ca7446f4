"""That the benchmarks run and add up. No test here judges a time."""

import json

import pytest
import torch

from fp8train import quantize
from fp8train.bench import memory, suite
from fp8train.cli import main
from fp8train.recipes import DelayedScaling
from fp8train.recipes.base import GEMMS
from tests.support import DEVICE, RECIPES, assert_close

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

pytest.importorskip("triton")


def test_bench_times_a_shape_beside_its_peers(tmp_path, capsys):
    assert main(["bench", "--shape", "32,64,48", "--json", str(tmp_path / "bench.json")]) == 0
    record = json.loads((tmp_path / "bench.json").read_text())
    assert "torch" in record["machine"]
    rows = record["rows"]
    assert all(min(row["seconds"].values()) > 0 and len(row["seconds"]) > 1 for row in rows)
    cases = {row["case"] for row in rows}
    assert cases >= {f"{kind} {recipe}" for kind in ("cast", "layer") for recipe in RECIPES}
    dense = [t for t in suite.TARGETS if not t.case.startswith(("grouped", "optimizer"))]
    assert cases >= {t.case for t in dense if t.peer == "copy" or t.case.endswith("_input")}
    assert any("torchao" in row["seconds"] for row in rows)
    assert "× torchao" in capsys.readouterr().out


def test_the_other_kernels_and_the_block_run():
    from fp8train.bench import kernels, layers

    others = (kernels.swizzle, kernels.transpose, kernels.norm, kernels.swiglu, kernels.update)
    rows = [row for run in (*others, layers.beside_cublas) for row in run(DEVICE, (16, 64, 16))]
    rows += layers.block(DEVICE, 1, 8, 512)
    assert len(rows) == 11 and all(row["seconds"]["ours"] > 0 for row in rows)


def test_the_optimizers_row_is_scored_against_both_peers():
    from fp8train.bench import optimizer

    scored = [
        target.peer for target, _, rows in suite.score(optimizer.step(DEVICE, 128, 1)) if rows
    ]
    assert scored == ["fused fp32 AdamW", "copy"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "1,2"], "expected three positive integers M,K,N, got '1,2'"),
        (["--shape", "1,0,2"], "expected three positive integers"),
        (["--tune", "--shape", "1,1,1"], "--tune takes no --shape"),
        (["--json", "/no/such/folder/out.json"], "No such file"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["bench", *arguments]) != 0
    assert message in capsys.readouterr().err


def test_each_gemm_has_its_own_shape_operands_and_interval(monkeypatch):
    from fp8train.bench import gemms
    from fp8train.kernels import backends

    backend, seen = (
        backends.resolve("triton" if DEVICE == "cuda" else "reference", torch.device(DEVICE)),
        {},
    )

    def matmul(a, b, interval, epilogue, run=backend.matmul):
        seen[a.shape, b.shape] = a.scheme.element, b.scheme.element, interval
        return run(a, b, interval, epilogue)

    monkeypatch.setattr(backend, "matmul", matmul)
    monkeypatch.setattr(gemms, "baseline", lambda device: ("bf16", torch.bfloat16))
    rows = gemms.layer_gemms(DEVICE, (32, 64, 48), "delayed")
    assert [(row["case"], row["shape"]) for row in rows] == [
        ("GEMM delayed forward", (32, 64, 48)),
        ("GEMM delayed grad_input", (32, 48, 64)),
        ("GEMM delayed grad_weight", (48, 32, 64)),
        ("GEMM delayed grad_weight, fp32", (48, 32, 64)),
    ]
    assert seen == {
        ((32, 64), (48, 64)): ("e4m3", "e4m3", 0),
        ((32, 48), (64, 48)): ("e5m2", "e4m3", 1024),
        ((48, 32), (64, 32)): ("e5m2", "e4m3", 1024),
    }


def test_the_peer_accumulates_as_torchao_does():
    from torchao.float8 import Float8LinearConfig

    from fp8train.bench.gemms import as_torchao_calls_it

    config, q = Float8LinearConfig(), quantize(torch.randn(32, 32, device=DEVICE), "current")
    for gemm, field in zip(GEMMS, ("output", "grad_input", "grad_weight"), strict=True):
        peer = as_torchao_calls_it(q, q, gemm, torch.float32)
        theirs = getattr(config, f"gemm_config_{field}")
        assert peer.keywords["use_fast_accum"] == theirs.use_fast_accum
        assert_close(peer(), q.dequantize() @ q.dequantize().t(), "current")


def test_targets_are_geometric_means_of_the_rows_that_have_the_peer():
    rows = [
        {"case": "GEMM rowwise grad_weight", "seconds": {"ours": 1.0, "_scaled_mm": 2.0}},
        {"case": "GEMM rowwise grad_weight", "seconds": {"ours": 8.0, "_scaled_mm": 1.0}},
        {"case": "GEMM rowwise grad_weight, fp32", "seconds": {"ours": 4.0, "_scaled_mm": 1.0}},
        {"case": "GEMM rowwise forward", "seconds": {"ours": 1.0, "_scaled_mm": 3.0}},
        {"case": "GEMM rowwise forward", "error": "crashed"},
    ]
    scored = {
        t.case: (mean, count) for t, mean, count in suite.score(rows) if t.peer == "_scaled_mm"
    }
    assert scored["GEMM rowwise grad_weight"] == (pytest.approx(0.5), 2)
    assert scored["GEMM rowwise grad_weight, fp32"] == (pytest.approx(0.25), 1)
    assert scored["GEMM rowwise forward"] == (pytest.approx(3.0), 1)
    assert scored["GEMM rowwise grad_input"] == (None, 0)


def test_launch_counts_even_beside_a_real_driver(real_driver):
    rows = list(suite.run(None, "host", 500))
    assert [row.get("value") for row in rows] == [9, 1, 1, None, None], rows
    assert set(rows[-1]["seconds"]) == {"ours", "nn.Linear"}


def test_without_a_c_compiler_only_the_host_rows_are_lost(monkeypatch):
    monkeypatch.setattr(suite.stub_library, "folder", suite.stub_library.folder.__wrapped__)
    monkeypatch.setenv("CC", "/no/such/compiler")
    monkeypatch.setattr(
        suite, "run_jobs", lambda jobs, **_: [(j, [{"case": j.name}], None) for j in jobs]
    )
    rows = list(suite.run(None, None, 1))
    assert [row["case"] for row in rows if "error" in row] == ["host", "experts launches"]
    assert len(rows) > 20


def test_only_takes_the_kinds_of_scales_too(monkeypatch):
    monkeypatch.setattr(suite, "run_jobs", lambda jobs, **_: [(job, None, "x") for job in jobs])
    for only, expected in [("GEMM tensor", "GEMM delayed"), ("gemm row fast", "GEMM rowwise")]:
        assert {row["case"] for row in suite.run(None, only, 1)} == {expected}


def test_torchs_own_launches_are_counted_too():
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
