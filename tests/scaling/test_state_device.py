"""Scale state that is on another device than its layer."""

import io

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from fp8train import attach, convert, fp8_state_dict
from tests.layer_support import train
from tests.second_device import leave_state_behind, second_device, state_devices
from tests.support import assert_same_state

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self, checkpointing):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(32, 32), nn.Linear(32, 32)
        self.checkpointing = checkpointing

    def body(self, x):
        return self.gate_proj(x).tanh() + self.up_proj(x)

    def forward(self, x):
        if self.checkpointing is None:
            return self.body(x)
        return checkpoint(self.body, x, **self.checkpointing)


def build(recipe="delayed", blocks=2, checkpointing=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(32), *(Block(checkpointing) for _ in range(blocks)))
    convert(model, recipe)
    return model


def with_history(**options):
    train(model := build(**options), [0])
    return model


def everything(model):
    return {**model.state_dict(), **fp8_state_dict(model)}


def reloaded(model, map_location):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location=map_location, weights_only=False)


@pytest.mark.parametrize(
    ("recipe", "checkpointing"),
    [
        ("delayed", None),
        ("nvfp4", None),
        ("rowwise", None),
        ("delayed", {"use_reentrant": False}),
        ("delayed", {"use_reentrant": True}),
    ],
)
def test_a_whole_graph_finds_its_state_moved_and_compiles_once(recipe, checkpointing):
    model, expected = (with_history(recipe=recipe, checkpointing=checkpointing) for _ in range(2))
    counter = CompileCounterWithBackend("aot_eager")
    train(torch.compile(leave_state_behind(model), backend=counter, fullgraph=True), [1, 2])
    train(expected, [1, 2])
    assert counter.frame_count == 1 and state_devices(model) == {"cpu"}
    assert_same_state(everything(model), everything(expected))


def test_many_blocks_share_one_graph_and_survive_a_later_move():
    model, expected = build(blocks=12), build(blocks=12)
    counter = CompileCounterWithBackend("aot_eager")
    for block in model[1:]:
        block.compile(backend=counter, fullgraph=True)
    for step in (1, 2):
        train(leave_state_behind(model), [step])
        assert counter.frame_count <= step
    train(expected, [1, 2])
    assert_same_state(everything(model), everything(expected))


def test_assigned_weights_take_the_state_along_but_other_models_keep_theirs():
    model, other, expected = build().to(second_device()), build().to(second_device()), build()
    model.load_state_dict(build().state_dict(), assign=True)
    train(torch.compile(model, backend="aot_eager", fullgraph=True), [0])
    train(expected, [0])
    assert_same_state(everything(model), everything(expected))
    assert state_devices(other) == {"lazy"}


def test_weights_that_arrive_within_the_trace_move_the_state_outside_the_graph():
    model, expected, x = build(blocks=1).to(second_device()), build(blocks=1), torch.randn(8, 32)
    layer, weights = model[1].up_proj, dict(expected[1].up_proj.named_parameters())

    @torch.compile(backend="aot_eager")
    def forward(x):
        layer.weight, layer.bias = weights["weight"], weights["bias"]
        return layer(x)

    assert torch.equal(forward(x), expected[1].up_proj(x))
    assert_same_state(fp8_state_dict(layer), fp8_state_dict(expected[1].up_proj))


def test_a_call_on_fake_tensors_leaves_real_state():
    model = with_history()
    before = fp8_state_dict(model)
    leave_state_behind(model).eval()
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        model(torch.empty(8, 32))
    after = fp8_state_dict(model)
    assert {type(tensor) for tensor in after.values()} == {torch.Tensor}
    assert_same_state(after, before)


def test_attach_moves_the_state():
    model = leave_state_behind(build())
    attach(model, torch.optim.SGD(model.parameters()))
    assert state_devices(model) == {"cpu"}


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_a_pickle_knows_where_map_location_put_its_state(recipe):
    model = with_history(recipe=recipe)
    for caster in model[1].up_proj._casters.values():
        caster.device = torch.device("cuda", 0)  # what a pickle from a GPU says
    loaded = reloaded(model, "cpu")
    assert state_devices(loaded) == {"cpu"}
    assert_same_state(everything(loaded), everything(model))


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
@pytest.mark.parametrize("knows_its_stream", [True, False])
def test_state_loaded_onto_meta_restarts_with_no_history(recipe, knows_its_stream):
    model = with_history(recipe=recipe)
    for caster in () if knows_its_stream else model[1].up_proj._casters.values():
        del caster.stream
    assert_same_state(fp8_state_dict(reloaded(model, "meta")), fp8_state_dict(build(recipe)))
