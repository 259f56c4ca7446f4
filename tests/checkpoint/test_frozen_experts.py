"""Experts and grouped layers that keep only their quantized weights."""

import copy
import pickle

import pytest
import torch
from torch import nn
from transformers.integrations.moe import ExpertsInterface

from fp8train import Fp8GroupedLinear, checkpoint, convert, revert
from tests.checkpoint.helpers import largest_allocation, snapshot, step, trained_experts
from tests.experts_support import KINDS, experts_of, results, routed
from tests.support import RECIPES, assert_same_bits, assert_same_state, relative_error
from tests.test_pickles import our_names

pytestmark = pytest.mark.slow

# Frozen layers round gradients to nearest.
NEAREST = {"name": "nvfp4", "stochastic_rounding": False}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.safetensors"


def frozen_copy(experts, kind, path, **options):
    checkpoint.save(experts, path)
    checkpoint.load(frozen := experts_of(kind).to("meta"), path, frozen=True, **options)
    return frozen


def evaluating(module):
    """In eval mode, with gradients for all but the stacked weights."""
    for parameter in module.parameters():
        parameter.requires_grad_(parameter.dim() < 3)
    return module.eval()


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [(kind, recipe) for kind in ("swiglu", "gpt_oss") for recipe in (*RECIPES[:-1], NEAREST)]
    + [(kind, "delayed") for kind in KINDS if kind not in ("swiglu", "gpt_oss")],
    ids=str,
)
def test_frozen_experts_equal_eval_mode_and_save_the_same_bytes(kind, recipe, path, tmp_path):
    experts = evaluating(trained_experts(kind, recipe))
    frozen = frozen_copy(experts, kind, path)
    assert all(parameter.dim() < 3 for parameter in frozen.parameters())
    got, expected = results(frozen, *routed(40)), results(experts, *routed(40))
    assert_same_bits(got["output"], expected["output"])
    if recipe in ("rowwise", "mxfp8"):
        # Their backward multiplies the dequantized weights, in high precision.
        convert(experts, {"name": recipe, "high_precision": ["grad_input"]})
        checkpoint.load(experts, path)
        expected = results(experts, *routed(40))
    assert_same_state(got, expected)
    with torch.autocast("cpu"):
        assert_same_bits(frozen(*routed(9)[:3]), experts(*routed(9)[:3]))
    checkpoint.save(frozen, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("recipe", [*RECIPES[:-1], NEAREST], ids=str)
@pytest.mark.parametrize("plain", [False, True])
def test_a_frozen_grouped_layer_equals_frozen_dense_layers(recipe, plain, path):
    """Nine groups, so that they are dequantized in uneven runs, and ragged in every scheme."""
    layer = Fp8GroupedLinear(9, 141, 131, bias=True, dtype=torch.bfloat16, recipe=recipe).eval()
    checkpoint.save(layer, path)
    frozen = copy.deepcopy(layer)
    if plain:
        revert(frozen.to("meta"))
    checkpoint.load(frozen, path, frozen=True)
    counts = torch.tensor([5, 0, 0, 1, 0, 0, 0, 0, 4])
    x = torch.randn(11, 141, dtype=torch.bfloat16, requires_grad=True)
    out, grad = frozen(x, counts), torch.randn(11, 131, dtype=torch.bfloat16)
    out.backward(grad)
    assert_same_bits(out, layer(x, counts))
    convert(dense := nn.Linear(141, 131, dtype=torch.bfloat16), recipe)
    dense.load_state_dict({"weight": layer.weight[8], "bias": layer.bias[8]})
    checkpoint.save(dense, path)
    checkpoint.load(dense, path, frozen=True)
    dense(rows := x[6:10].detach().requires_grad_()).backward(grad[6:10])
    torch.testing.assert_close(x.grad[6:10], rows.grad)
    torch.testing.assert_close(frozen.bias.grad[8], dense.bias.grad)
    assert frozen(x[:0], counts * 0).shape == (0, 131)
    assert repr(frozen).startswith("FrozenGroupedLinear(num_groups=9, in_features=141")


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8", "nvfp4"])
def test_only_the_quantized_weight_is_ever_in_memory(recipe, path):
    checkpoint.save(Fp8GroupedLinear(6, 256, 128, recipe=recipe), path)
    layer = Fp8GroupedLinear(6, 256, 128, device="meta")
    largest = largest_allocation(lambda: checkpoint.load(layer, path, frozen=True))
    held = sum(tensor.nbytes for tensor in (*layer.parameters(), *layer.buffers()))
    assert 0 < largest <= held <= (0.29 if recipe == "nvfp4" else 0.52) * 2 * 6 * 256 * 128


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_static_inputs_are_scaled_as_by_dense_layers(recipe, path, tmp_path):
    layer, counts = Fp8GroupedLinear(2, 32, 16, recipe=recipe), torch.tensor([4, 4])
    x = torch.randn(8, 32) * torch.tensor([1, 0.01]).repeat_interleave(4)[:, None]
    convert(dense := nn.Linear(32, 16, bias=False), recipe)
    step(layer, layer(x, counts).sum())
    step(dense, dense(x[4:]).sum())
    dense.weight.data = layer.weight[1].detach().clone()
    unclipped = layer.eval()(x[:4].repeat(2, 1), counts)[4:]
    for module in (layer, dense):
        checkpoint.save(module, path)
        checkpoint.load(module, path, frozen=True, static_inputs=True)
    clipped = layer(x[:4].repeat(2, 1), counts)[4:]
    torch.testing.assert_close(clipped, dense(x[:4]))
    assert relative_error(clipped, unclipped) > 0.5


@pytest.mark.parametrize(("kind", "recipe"), [("swiglu", "delayed"), ("gpt_oss", "mxfp8")])
def test_frozen_experts_compile_whole(kind, recipe, path):
    frozen = frozen_copy(trained_experts(kind, recipe), kind, path)
    compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    assert_same_state(results(frozen, *routed(9), compiled), results(frozen, *routed(9)))


@pytest.mark.parametrize("recipe", ["blockwise", "nvfp4"])
def test_frozen_experts_survive_copies_and_casts(recipe, path, monkeypatch):
    frozen = frozen_copy(trained_experts("gpt_oss", recipe), "gpt_oss", path)
    expected, state = results(frozen, *routed(9)), snapshot(frozen)
    assert our_names(frozen) == {"fp8train _unpickle"}
    monkeypatch.delitem(ExpertsInterface._global_mapping, "fp8train")  # as in a new process
    for twin in (pickle.loads(pickle.dumps(frozen)), copy.deepcopy(frozen)):
        assert_same_state(results(twin, *routed(9)), expected)
    for tensor in twin.state_dict().values():
        tensor.zero_()
    twin.load_state_dict(state)
    assert_same_state(results(twin, *routed(9)), expected)
    frozen.to(torch.bfloat16)
    assert_same_state(
        dict(frozen.named_buffers()) | {"_like": twin._like}, dict(twin.named_buffers())
    )
    x, ids, weights, _ = routed(9)
    assert frozen(x.bfloat16(), ids, weights).dtype == frozen.down_proj.dtype == torch.bfloat16
    on_meta = (tensor.to("meta") for tensor in (x, ids, weights))
    assert frozen.to("meta")(*on_meta).shape == x.shape


def test_frozen_experts_refuse_edits_and_bad_input(path):
    frozen = frozen_copy(trained_experts("gpt_oss", "delayed"), "gpt_oss", path)
    assert frozen.gate_up_proj.shape == (5, 48, 80) and not hasattr(frozen, "up_proj")
    with pytest.raises(RuntimeError, match="no high-precision weight"):
        nn.init.normal_(frozen.gate_up_proj)
    with pytest.raises(ValueError, match=r"frozen experts .* last dimension is 48"):
        frozen(*routed(9, hidden=40)[:3])
    with pytest.raises(ValueError, match="cannot be written into a frozen layer"):
        checkpoint.load(frozen, path)
    report = convert(nn.ModuleList([frozen, nn.Linear(8, 8)]))
    assert report.skipped == dict.fromkeys(["0.gate_up_proj", "0.down_proj"], "a frozen layer")


def test_experts_that_do_not_fit_are_left_as_they_were(path):
    checkpoint.save(trained_experts("swiglu", "delayed"), path)
    replaced = experts_of("swiglu")
    replaced.forward = print
    for target, message in (
        (experts_of("swiglu", experts=4), r"shape \[5, .*the model's has \[4, "),
        (experts_of("ungated"), "'gate_up_proj' has no place|not quantized alike"),
        (replaced, "with a forward of its own"),
    ):
        before = snapshot(target)
        with pytest.raises(ValueError, match=message):
            checkpoint.load(target, path, frozen=True)
        assert_same_state(snapshot(target), before)
