"""Health of grouped layers. The oracle is one expert's rows through a dense layer."""

import copy
import functools
import math
import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fp8train import Fp8GroupedLinear, Fp8Linear, convert, update_scales
from fp8train.health import HealthWarning, compare_recipes, grouped_measure, measure, monitor
from fp8train.health.diagnosis import Examiner, worst_figure
from fp8train.health.report import write_report
from fp8train.health.report.runs import load_runs
from fp8train.recipes import NVFP4, DelayedScaling
from tests.experts_support import EXPERTS, by_loop, experts_of, mixture, results, routed
from tests.health.helpers import by_key, read_records
from tests.health.test_monitoring import Calls
from tests.support import DEVICE, RECIPES, assert_same_state

strict = pytest.mark.filterwarnings("error::fp8train.health.HealthWarning")
quiet = pytest.mark.filterwarnings("ignore::fp8train.health.HealthWarning")

# Stochastic rounding depends on a row's position, which padding moves.
REPEATABLE = [NVFP4(stochastic_rounding=False) if name == "nvfp4" else name for name in RECIPES]
COUNTS = [40, 0, 150, 2, 21]  # expert 1 is idle, and expert 3 has too few rows to be judged
INPUTS, OUTPUTS = 40, 24


def heavy_tailed(*shape):
    return torch.randn(shape) * torch.randn(shape).mul(3).exp()


def rows_of(expert, counts=COUNTS):
    return slice(sum(counts[:expert]), sum(counts[: expert + 1]))


def step(layer, watcher, batches, *arguments):
    for x, grad in batches:
        layer(x.detach().requires_grad_(), *arguments).backward(grad)
    update_scales(layer)
    return watcher.step()


def run(layer, steps, every=None, **options):
    """`steps` has `(x, counts)` for each. Returns the monitor and its last summary."""
    with monitor(layer, every=every or len(steps), **options) as watcher:
        for x, counts in steps:
            batch = (x, torch.ones(len(x), layer.out_features))
            summary = step(layer, watcher, [batch], torch.tensor(counts))
    return watcher, summary


def assert_is_the_worst(row, dense):
    """`dense` has the same row of each judged expert, from a dense layer."""
    severities = {expert: worst_figure(own).severity for expert, own in dense.items()}
    assert severities[row["expert"]] == pytest.approx(max(severities.values()), rel=1e-4)
    expected = {name: dense[row["expert"]][name] for name in (*measure.FIGURES, "casts")}
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=0)


@quiet
@pytest.mark.parametrize("chunk", [1, 1 << 23])
@pytest.mark.parametrize("recipe", [*REPEATABLE, DelayedScaling(guard=False, margin=0)])
def test_a_row_is_the_worst_experts_as_a_dense_layer_gives_it(recipe, chunk, monkeypatch):
    monkeypatch.setattr(measure, "_CHUNK", chunk)
    layer, spare = Fp8GroupedLinear(5, INPUTS, 136, recipe=recipe), 7
    layer.weight.data = heavy_tailed(*layer.weight.shape)
    layer.weight.data[1, 0, 0] = 1e30
    steps = [
        [[heavy_tailed(sum(COUNTS) + spare, n) for n in (INPUTS, 136)] for _ in range(2)]
        for _ in range(2)
    ]
    for tensor in steps[-1][0]:
        tensor[-spare:], tensor[rows_of(3).start, 0] = math.nan, 1e30
    watcher = monitor(layer, every=2)
    summary = [step(layer, watcher, batches, torch.tensor(COUNTS)) for batches in steps][-1]

    dense = {}
    for expert in (0, 2, 3, 4):
        one = Fp8Linear(INPUTS, 136, bias=False, recipe=recipe)
        one.weight.data = layer.weight.data[expert]
        with monitor(one, every=2) as own:
            for batches in steps:
                step(one, own, [[t[rows_of(expert)] for t in batch] for batch in batches])
        dense[expert] = by_key(own)
    assert list(by_key(watcher)) == list(dense[0]) and watcher.first_nonfinite is None
    judged = {
        key: {e: rows[key] for e, rows in dense.items() if e != 3 or key[1] == "weight"}
        for key in dense[0]
    }
    for key, row in by_key(watcher).items():
        assert_is_the_worst(row, judged[key])
        assert row["recasts"] == max(own["recasts"] for own in judged[key].values())
    inputs = [row for key in judged if key[1] == "input" for row in judged[key].values()]
    for name, worst in (("amax", max), ("clipped", max), ("flushed", max), ("snr_db", min)):
        expected = worst(row[name] for row in inputs)
        assert summary[f"fp8/input/{name}"] == pytest.approx(expected, rel=1e-4)


def dense_rows(recipe, weight, x, grad):
    layer = Fp8Linear(x.shape[1], grad.shape[1], bias=False, recipe=recipe)
    layer.weight.data = weight.detach().contiguous()
    with monitor(layer, every=1) as watcher:
        step(layer, watcher, [(x, grad)])
    return {key[1:]: row for key, row in by_key(watcher).items()}


@quiet
@pytest.mark.parametrize(
    ("kind", "recipe"),
    [("swiglu", "delayed"), ("swiglu", REPEATABLE[-1]), ("gpt_oss", "rowwise"), ("geglu", "mxfp8")],
)
def test_down_proj_is_set_against_the_gated_and_weighted_rows(kind, recipe):
    module, (x, ids, weights, grad), seen = experts_of(kind), routed(), []
    ids[::7, 0] = EXPERTS  # sentinels
    convert(module, recipe)
    project = module._project
    module._project = lambda *arguments: seen.append(project(*arguments)) or seen[-1]
    with monitor(module, every=1) as watcher:
        results(module, x, ids, weights, grad)
        watcher.step()

    dense = {}
    for start, expert in enumerate((0, 2, 3, 4)):
        token, choice = torch.where(ids == expert)
        h = module._apply_gate(seen[0][128 * start :][: len(token)]).detach()
        weight = module.down_proj[expert].t() if module.is_transposed else module.down_proj[expert]
        weighted = dense_rows(recipe, weight, h * weights[token, choice, None], grad[token])
        dense[expert] = dense_rows(recipe, weight, h, grad[token])
        copy = "columnwise" if ("input", "columnwise") in weighted else "rowwise"
        dense[expert]["input", "columnwise"] = weighted["input", copy]
    rows = {key[1:]: row for key, row in by_key(watcher).items() if key[0] == "down_proj"}
    assert rows.keys() == dense[0].keys()
    for key, row in rows.items():
        assert_is_the_worst(row, {expert: own[key] for expert, own in dense.items()})


def with_outlier(expert, counts=COUNTS):
    x = torch.randn(sum(counts), INPUTS)
    x[rows_of(expert, counts).start] *= 1e7
    return x, counts


def test_one_bad_expert_among_128_is_named_in_the_warning_the_file_and_the_report(tmp_path):
    model = nn.ModuleDict({"moe": Fp8GroupedLinear(128, INPUTS, OUTPUTS, recipe="current")})
    x, counts = with_outlier(77, [16] * 128)
    text = r"input \(expert 77\) has 93.\d+% of its non-zero values flushed"
    with monitor(model, every=1, out=tmp_path) as watcher:
        model["moe"](x, torch.tensor(counts)).sum().backward()
        with pytest.warns(HealthWarning, match=f"'moe' at step 1: its {text}"):
            assert watcher.step()["fp8/degraded_layers"] == 1
    start, sample, _ = read_records(tmp_path / "fp8_health.jsonl")
    assert start["version"] == 1 and len(sample["operands"]) == 3
    write_report([tmp_path], tmp_path / "report.html")
    assert re.search(text, (tmp_path / "report.html").read_text("utf-8"))

    path = tmp_path / "fp8_health.jsonl"
    path.write_text(path.read_text().replace('"recast_expert":null', '"recast_expert":[]', 1))
    with pytest.raises(ValueError, match="no health sample can be read"):
        load_runs([tmp_path])


def test_a_file_of_the_first_release_still_reads():
    (loaded,) = load_runs([Path(__file__).parents[1] / "version_1"])
    finding, at = loaded.worst["0"]
    assert finding.text.startswith("input has 9") and finding.degraded and at == 2
    assert loaded.first_nonfinite["layers"] == ["0"] and loaded.samples == 1


@strict
def test_idle_experts_and_two_tokens_raise_no_alarm():
    layer = Fp8GroupedLinear(5, INPUTS, OUTPUTS)
    layer.weight.data[1] = math.nan
    steps = [with_outlier(3) for _ in range(4)]
    for index, (x, _) in enumerate(steps):
        x[rows_of(3)] *= 1e4**index
    watcher, summary = run(layer, steps, every=2)
    assert summary["fp8/recast_rate"] == summary["fp8/nonfinite_casts"] == 0
    assert {row["recast_expert"] for row in watcher.operands} == {None}


def test_if_all_experts_have_few_rows_the_busier_are_judged():
    layer = Fp8GroupedLinear(3, INPUTS, OUTPUTS)
    with pytest.warns(HealthWarning, match=r"input \(expert 2\) has 8\d"):
        run(layer, [with_outlier(2, [3, 11, 8])])


@pytest.mark.parametrize("rows", [0, 5])
@strict
def test_a_step_without_routed_rows_has_no_figures(rows):
    layer = Fp8GroupedLinear(2, INPUTS, OUTPUTS)
    steps = [(torch.randn(9, INPUTS), [4, 5]), (torch.randn(rows, INPUTS), [0, 0])]
    watcher, summary = run(layer, steps, every=1)
    assert {(row["expert"], row["snr_db"], row["recasts"]) for row in watcher.operands} == {
        (None, None, 0)
    }
    assert math.isnan(summary["fp8/weight/amax"])


def test_an_expert_that_is_always_recast_is_named_though_others_are_now_and_then():
    layer, counts = Fp8GroupedLinear(4, 16, 16, recipe=DelayedScaling(history_length=1)), [16] * 4
    x, steps = torch.randn(64, 16), []
    for index in range(101):
        own = x.clone()
        own[rows_of(3, counts)] *= 1e3 ** (index % 2)
        own[rows_of(index // 2 % 3, counts)] *= 1e3
        steps.append((own, counts))
    with pytest.warns(HealthWarning, match=r"input \(expert 3\) was recast by the guard in 9\d%"):
        run(layer, steps, every=1)


def test_recasts_that_move_from_expert_to_expert_do_not_add_up():
    row = {"layer": "", "operand": "grad", "copy": "rowwise", "element": "e5m2"}
    row |= {"casts": 1, "recasts": 1}
    for experts, degraded in ((1, True), (3, False)):
        examiner = Examiner()
        found = [examiner.examine({**row, "recast_expert": i % experts}, i) for i in range(101)]
        assert found[-1].degraded == degraded


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("only_columnwise", [False, True])
def test_the_first_non_finite_value_is_traced_to_its_expert(recipe, only_columnwise):
    recipe = {"name": recipe, "high_precision": ["forward"] * only_columnwise}
    layer = Fp8GroupedLinear(5, 136, OUTPUTS, recipe=recipe)
    steps = [(torch.randn(sum(COUNTS), 136), COUNTS) for _ in range(3)]
    steps[1][0][rows_of(3).stop - 1, 130] = -math.inf
    with pytest.warns(HealthWarning, match=r"input of layer '' \(expert 3\), at step 2"):
        watcher, summary = run(layer, steps)
    assert watcher.first_nonfinite == {"step": 2, "layers": [""], "operand": "input", "expert": 3}
    assert summary["fp8/nonfinite_casts"] == 1


def test_a_cached_weight_counts_once_a_later_call_routes_to_its_expert():
    layer = Fp8GroupedLinear(3, 16, 16, recipe=DelayedScaling(cache_weight=True))
    layer.weight.data[1, 2, 3] = math.nan
    text = r"weight of layer '' \(expert 1\), at step 1"
    with pytest.warns(HealthWarning, match=text), monitor(layer) as watcher:
        for counts in ([4, 0, 0], [2, 2, 0]):
            layer(torch.randn(4, 16), torch.tensor(counts))
        watcher.step()


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_the_triton_backend_leaves_the_same_traces(recipe):
    pytest.importorskip("triton")
    x, counts, found = torch.randn(24, 16, device=DEVICE), [3, 0, 17], []
    x[5, 1] = math.inf
    for backend in ("reference", "triton"):
        torch.manual_seed(0)
        layer = Fp8GroupedLinear(3, 16, 16, device=DEVICE, recipe=recipe, backend=backend)
        with pytest.warns(HealthWarning, match="expert 2"), monitor(layer, every=1) as watcher:
            layer(x, torch.tensor(counts, device=DEVICE))
            watcher.step()
        found.append(watcher.operands)
    assert all(ours == pytest.approx(theirs) for ours, theirs in zip(*found, strict=True))


def test_a_rank_names_its_experts_by_their_numbers_in_the_model():
    layer = Fp8GroupedLinear(8, INPUTS, OUTPUTS)
    layer.weight = nn.Parameter(layer.weight.detach()[3:])
    layer._place(3, 5)
    steps = [with_outlier(2) for _ in range(2)]
    steps[0][0][0, 0] = math.nan
    steps[1][0][rows_of(4)] *= 1e3
    with pytest.warns(HealthWarning):
        watcher, _ = run(layer, steps)
    row = by_key(watcher)["", "input", "rowwise"]
    assert (watcher.first_nonfinite["expert"], row["expert"], row["recast_expert"]) == (3, 5, 7)


def test_the_suggested_overrides_mend_the_experts(tmp_path):
    def train(**options):
        model = nn.ModuleDict({"experts": experts_of("swiglu")})
        convert(model, DelayedScaling(guard=False), **options)
        x, ids, weights, grad = routed()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with monitor(model, every=3, out=tmp_path) as watcher:
                for index in range(3):
                    results(model["experts"], x * 4.0 ** (index - 2), ids, weights, grad)
                    update_scales(model)
                    watcher.step()
        return [str(warning.message) for warning in caught]

    (message,) = train()
    line = re.search(r'overrides=\{"experts.down_proj".*\}', message)[0]
    assert train(**eval(f"dict({line})")) == []


def test_the_reports_line_gives_experts_the_remedy_for_accuracy(tmp_path, monkeypatch):
    from fp8train.health.diagnosis import Finding
    from fp8train.health.report import page

    model = nn.ModuleDict({"experts": experts_of("swiglu")})
    convert(model)
    with monitor(model, every=1, out=tmp_path) as watcher:
        results(model["experts"], *routed())
        watcher.step()
    (loaded,) = load_runs([tmp_path])
    loaded.worst["experts.gate_up_proj"] = Finding(3.0, "flushed", ""), 1
    loaded.worst["experts.down_proj"] = Finding(2.0, "recasts", ""), 1
    (line,) = page._section(loaded)["fixes"]
    convert(model, **eval(f"dict({line})"))
    assert model["experts"].recipe.name == "blockwise"


def train_experts(recipe, call=lambda module: module, watched=True):
    module = experts_of("swiglu")
    convert(module, recipe)
    watcher, call = monitor(module, every=2) if watched else None, call(module)
    for seed in range(2):
        x, ids, weights, grad = routed(seed=seed)
        module.zero_grad()
        call(x.requires_grad_(), ids, weights).backward(grad)
        update_scales(module)
        if watcher:
            watcher.step()
    grads = {name: parameter.grad for name, parameter in module.named_parameters()}
    return grads, watcher and watcher.operands


@pytest.mark.parametrize("reentrant", [False, True])
def test_monitoring_changes_no_bit_and_checkpointing_no_figure(reentrant):
    def checkpointed(module):
        return lambda *inputs: checkpoint(module, *inputs, use_reentrant=reentrant)

    recipe = REPEATABLE[-1]
    grads, rows = train_experts(recipe)
    assert_same_state(grads, train_experts(recipe, watched=False)[0])
    assert train_experts(recipe, checkpointed)[1] == rows and {r["casts"] for r in rows} == {2}


@pytest.mark.slow
def test_one_graph_sees_what_eager_sees():
    torch._dynamo.reset()
    compiler = CompileCounterWithBackend("aot_eager")
    _, rows = train_experts("nvfp4", lambda m: torch.compile(m, fullgraph=True, backend=compiler))
    assert compiler.frame_count == 1 and rows == train_experts("nvfp4")[1]


def test_between_samples_nothing_syncs_and_more_experts_cost_no_more_calls():
    def calls(number):
        layer, seen = Fp8GroupedLinear(number, 16, 16), []
        watcher = monitor(layer, every=2)
        probes = {caster: caster.observer for caster in layer._casters.values()}
        for caster, probe in probes.items():
            caster.observer = lambda *arguments, probe=probe: seen.append((probe, arguments))
        layer(torch.randn(20 * number, 16), torch.full((number,), 20)).sum().backward()
        with Calls() as counted:
            for probe, arguments in seen:
                probe(*arguments)
            assert watcher.step() is None
        return counted.names

    few = calls(2)
    syncs = {"cpu", "item", "tolist", "nonzero", "numpy", "__bool__", "__float__", "__int__"}
    assert few == calls(32) and few["amax"] and not syncs & set(few)


def test_a_sample_makes_no_temporary_larger_than_a_chunk(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            self.size = self.size if func.is_view else max(self.size, out.numel())
            return out

    layer, seen = Fp8GroupedLinear(1, 64, 16, recipe="nvfp4"), []
    layer._casters["input"].observer = lambda *arguments: seen.extend(arguments)
    layer(torch.randn(2048, 64), torch.tensor([2048]))
    monkeypatch.setattr(measure, "_CHUNK", 256 * 64)
    with Largest() as largest:
        for q in seen[2][:2]:
            grouped_measure.measure_groups(seen[0], None, q)
    assert largest.size == 256 * 64


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_a_comparison_gives_the_worst_experts_errors_as_a_dense_layer_does(recipe):
    layer = Fp8GroupedLinear(5, INPUTS, OUTPUTS, bias=True)
    x, grad = heavy_tailed(sum(COUNTS), INPUTS), torch.randn(sum(COUNTS), OUTPUTS)

    def compare(model, rows, *rest):
        def loss(model, batch):
            return (model(*batch) * grad[rows]).sum()

        return compare_recipes(model, (x[rows].requires_grad_(), *rest), loss=loss, recipes=recipe)

    dense = {}
    for expert in (0, 2, 4):
        one = nn.Linear(INPUTS, OUTPUTS)
        one.weight.data = layer.weight.data[expert]
        dense[expert] = compare(one, rows_of(expert)).errors[""][recipe]
    worst = max(dense, key=lambda expert: dense[expert].worst)
    comparison = compare(layer, slice(None), torch.tensor(COUNTS))
    assert comparison.experts == {"": {recipe: worst}} and f"#{worst} " in repr(comparison)
    assert comparison.errors[""][recipe] == pytest.approx(dense[worst], rel=1e-4)


@pytest.mark.parametrize("kind", ["swiglu", "gpt_oss", "normed"])
def test_a_comparison_of_experts_has_the_error_that_training_has(kind):
    module, (x, ids, weights, grad) = experts_of(kind), routed()
    recipe = {"name": "rowwise", "high_precision": ["forward", "grad_input"]}
    converted = copy.deepcopy(module)
    convert(converted, recipe)
    exact = results(module, x, ids, weights, grad, functools.partial(by_loop, module))
    got = results(converted, x, ids, weights, grad)
    comparison = compare_recipes(
        module, (x, ids, weights), loss=lambda m, batch: (m(*batch) * grad).sum(), recipes=[recipe]
    )
    for name in ("gate_up_proj", "down_proj"):
        errors = (got[name] - exact[name]).norm(dim=(1, 2)) / exact[name].norm(dim=(1, 2))
        (found,), (expert,) = comparison.errors[name].values(), comparison.experts[name].values()
        assert expert == errors.nan_to_num(0).argmax()
        assert found.grad_weight == pytest.approx(float(errors[expert]), rel=1e-3)


def test_a_proposal_gives_all_weights_of_a_module_one_recipe():
    model, tokens = mixture(num_hidden_layers=1), torch.randint(96, (2, 48))
    batch = {"input_ids": tokens, "labels": tokens}
    comparison = compare_recipes(model, batch, recipes=["nvfp4", "mxfp8"], exclude="*self_attn")
    up, down = (
        comparison.errors[f"model.layers.0.mlp.experts.{n}_proj"] for n in ("gate_up", "down")
    )
    between = (up["nvfp4"].worst + down["nvfp4"].worst) / 2
    options = comparison.propose(between)
    assert list(options["overrides"].values()) == ["mxfp8", "mxfp8"]
    assert set(convert(model, **options).converted.values()) == {"mxfp8"}
