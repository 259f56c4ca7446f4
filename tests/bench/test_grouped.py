"""That the benchmarks of experts run and add up. No test here judges a time."""

import json
import math

import pytest
import torch

from fp8train.bench import grouped, layers, memory, mixtures, suite
from fp8train.bench.gemms import own_backend
from fp8train.bench.mixtures import MODELS, Mixture
from fp8train.cli import bench, main
from fp8train.kernels import backends
from tests.support import DEVICE, RECIPES, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

pytest.importorskip("triton")

SMALL = Mixture(tokens=64, experts=4, choices=2, hidden=48, width=16)


@pytest.fixture
def once(monkeypatch):
    """In place of timing, each contender runs once. The list gains their results."""
    results = []

    def compare(contenders, device, graphed=False):
        results.append({name: call() for name, call in contenders.items()})
        return dict.fromkeys(contenders, 1.0)

    for module in ("grouped", "kernels", "layers"):
        monkeypatch.setattr(f"fp8train.bench.{module}.compare", compare)
    return results


@pytest.mark.parametrize("name", MODELS)
def test_routing_is_uneven_and_the_same_in_every_run(name):
    mixture, cpu = MODELS[name], torch.device("cpu")
    ids, _ = mixtures.route(mixture, cpu)
    counts = ids.flatten().bincount().float()
    assert len(counts) == mixture.experts and counts.max() > 2 * counts.mean()
    assert torch.equal(ids, mixtures.route(mixture, cpu)[0])


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_grouped_gemm_meets_a_dense_one_of_its_work_types_and_interval(
    recipe, once, monkeypatch
):
    backend, seen = own_backend(torch.device(DEVICE)), []
    for name in ("matmul", "grouped_matmul", "grouped_outer"):

        def multiply(a, b, interval, last, run=getattr(backend, name)):  # noqa: B008
            kinds = [(q.scheme.kind, q.scheme.element, q.scheme.block_rows) for q in (a, b)]
            seen.append((kinds, interval, (a.shape[0], a.shape[1], b.shape[0])))
            return run(a, b, interval, last)

        monkeypatch.setattr(backend, name, multiply)
    rows = grouped.gemms(DEVICE, SMALL, recipe)
    work = [128 * 48 * 32] * 3 + [128 * 16 * 48] * 3
    assert [math.prod(shape) for *_, shape in seen[1::2]] == work
    assert [math.prod(row["shape"]) for row in rows] == work
    assert [ours[:2] for ours in seen[::2]] == [dense[:2] for dense in seen[1::2]]
    shapes = [tuple(result["ours"].shape[1:]) for result in once]
    assert shapes == [(32,), (48,), (32, 48), (48,), (16,), (48, 16)]


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_the_timed_casts_leave_the_guard_nothing_to_do(recipe, once, monkeypatch):
    backend, frozen = backends.resolve("auto", torch.device(DEVICE)), []

    def cast(*arguments, run=backend.grouped_cast):
        frozen.append((arguments[4].gain.clone(), run(*arguments)))
        return frozen[-1][1]

    monkeypatch.setattr(backend, "grouped_cast", cast)
    rows = grouped.casts(DEVICE, SMALL, recipe)
    assert len(rows) == 5 and all("GB/s" in row["note"] for row in rows)
    for gains, result in frozen[2::3]:
        q = result.rowwise or result.columnwise
        used = q.scales.reciprocal() if q.global_gain is None else q.global_gain
        torch.testing.assert_close(used, gains[int(q.scheme.hadamard)])


def test_the_block_and_its_peer_compute_the_same_gradients(once, monkeypatch):
    from transformers.integrations import moe

    calls, grouped_mm = [], moe._grouped_mm
    monkeypatch.setattr(moe, "_grouped_mm", lambda *a, **k: calls.append(1) or grouped_mm(*a, **k))
    layers.experts(DEVICE, SMALL, "delayed")
    ours, theirs = once[0].values()
    assert len(calls) == 2 and len(ours) == 4
    assert all(0.01 < relative_error(a, b) < 0.15 for a, b in zip(ours, theirs, strict=True))


def test_saved_bytes_on_meta_are_those_of_real_tensors(monkeypatch):
    counted = [memory.experts_activations(SMALL, recipe) for recipe in (None, "delayed")]
    monkeypatch.setattr(memory, "_META", torch.device("cpu"))
    assert counted == [memory.experts_activations(SMALL, recipe) for recipe in (None, "delayed")]


def test_experts_save_at_most_six_tenths_of_transformers_bytes():
    rows = memory.experts_costs()
    assert len(rows) == 12
    for row in rows:
        (tokens, _, choices, _, width), (ours, theirs) = row["shape"], row["bytes"].values()
        assert tokens * choices * 2 * width * 2 < ours <= 0.6 * theirs  # the gate's input stays


def test_without_transformers_the_rows_say_so(monkeypatch):
    from fp8train.bench import host

    monkeypatch.setattr(mixtures.importlib.util, "find_spec", lambda name: None)
    rows = layers.experts(DEVICE, SMALL, "delayed") + memory.experts_costs() + host.experts_costs()
    assert [row["note"] for row in rows] == ["transformers is not installed"] * 3


def test_a_gpu_run_judges_every_target_of_experts(once, monkeypatch, capsys, tmp_path):
    asked = set()

    def run_jobs(jobs, **_):
        """The GPU's jobs for experts, on small shapes."""
        runs = {"gemms": grouped.gemms, "experts": layers.experts}
        for job in jobs:
            if job.name == "experts memory":
                yield job, memory.experts_costs(), None
            elif run := runs.get(job.function.split(":")[1]):
                asked.add(job.arguments[:2])
                yield job, run(DEVICE, SMALL, job.arguments[2]), None

    monkeypatch.setattr(suite, "run_jobs", run_jobs)
    monkeypatch.setattr(suite.stub_library, "environment", dict)
    monkeypatch.setattr(bench.machine, "device", lambda: torch.device("cuda"))
    monkeypatch.setattr(bench.machine, "describe", dict)
    monkeypatch.setattr(layers, "baseline", lambda device: ("bf16", torch.bfloat16))
    assert main(["bench", "--json", str(tmp_path / "bench.json")]) == 0
    assert asked == {("cuda", mixture) for mixture in MODELS.values()}
    targets = json.loads((tmp_path / "bench.json").read_text("utf-8"))["targets"]
    ours = [t["rows"] for t in targets if t["peer"] in ("dense", "bf16 grouped_mm")]
    assert ours == [4] * 9 + [2, 1, 1]
    missed = [line for line in capsys.readouterr().out.splitlines() if "MISSED" in line]
    assert missed == ["  experts delayed ≥ 1.4× bf16 grouped_mm: 1.00× over 2 rows  MISSED"]


def test_launches_do_not_grow_with_the_number_of_experts():
    few, many, timed = suite.run(None, "experts launches", 500)
    assert few["value"] == many["value"] > 0 and set(timed["seconds"]) == {"ours", "grouped_mm"}
