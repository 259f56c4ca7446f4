"""The contract: a module that is no `Fp8Linear` gets conversion, state, steps, health and files."""

import copy

import pytest
import torch
from torch import nn

import fp8train
from fp8train.conversion import converters
from fp8train.modules.base import Fp8Module, Weight
from fp8train.modules.function import Call, LinearFunction
from fp8train.modules.operands import stored
from tests.layer_support import train
from tests.support import assert_close, assert_same_state


class Stack(nn.Module):
    """Three matrices in one parameter, and then one that is stored transposed."""

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 16, 32) / 6)
        self.down = nn.Parameter(torch.randn(48, 32) / 6)

    def forward(self, x):
        return x @ self.up.flatten(0, 1).t() @ self.down


class Fp8Stack(Fp8Module, Stack):
    @staticmethod
    def _weights_of(module):
        return [Weight(module, "up", (3, 16, 32)), Weight(module, "down", (32, 48), True)]

    def _label(self):
        return f"Stack {self._name!r}"

    def forward(self, x):
        self._begin_call(x, self._casters["up.grad"])
        for weight, w in zip(self._weights(), (self.up.flatten(0, 1), self.down.t()), strict=True):
            casts = (
                weight.caster(role).cast(one.detach(), True, True, self.training)
                for role, one in (("input", x), ("weight", w))
            )
            operands = (stored(cast.rowwise, cast.columnwise) for cast in casts)
            call = Call(self._gemms, weight.caster("grad"), self.training, x.dtype)
            x = LinearFunction.apply(x, w, None, *operands, call)
        return x


@pytest.fixture
def model(monkeypatch):
    own = converters.Converter(lambda cls: cls is Stack, Fp8Stack)
    monkeypatch.setattr(converters, "CONVERTERS", [*converters.CONVERTERS, own])
    return nn.Sequential(Stack(), nn.Linear(32, 32))


def test_it_converts_is_reported_and_reverts(model):
    plain, x = copy.deepcopy(model), torch.randn(64, 32)
    report = fp8train.convert(model, exclude="1", tokens=64)
    assert report.converted == {"0.up": "delayed", "0.down": "delayed"}
    # A token counts as going to one of a stack's matrices.
    assert "3 x 32 -> 16" in str(report) and report.fp8_share == 2 / 3
    assert_close(model(x), plain(x), "delayed")
    fp8train.revert(model)
    assert type(model[0]) is Stack and vars(model[0]).keys() == vars(plain[0]).keys()


@pytest.mark.parametrize("attached", [False, True])
def test_its_state_advances_and_is_saved_by_weight(model, attached):
    resumed = copy.deepcopy(model)
    fp8train.convert(model), fp8train.convert(resumed)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if attached:
        fp8train.attach(model, optimizer)
    train(model, range(2), optimizer)
    state = fp8train.fp8_state_dict(model)
    for key in ("0.up.input.e4m3", "0.down.weight.e4m3", "0.down.grad.e5m2"):
        assert state[f"{key}.history"].count_nonzero() == 2
    fp8train.load_fp8_state_dict(resumed, state)
    for one in (resumed, copy.deepcopy(model)):
        assert_same_state(fp8train.fp8_state_dict(one), state)


def test_health_watches_each_weight(model):
    fp8train.convert(model)
    with fp8train.health.monitor(model, every=1) as monitor:
        train(model, [0])
        monitor.step()
    assert {row["layer"] for row in monitor.operands} == {"0.up", "0.down", "1"}


def test_a_file_says_what_it_cannot_quantize_and_loses_nothing(model, tmp_path):
    fp8train.convert(model)
    with pytest.warns(UserWarning, match="Stack '0' is not one matrix named weight"):
        fp8train.checkpoint.save(model, tmp_path / "model.safetensors")
    loaded = fp8train.checkpoint.load_dequantized(tmp_path / "model.safetensors")
    assert torch.equal(loaded["0.up"], model[0].up) and torch.equal(loaded["0.down"], model[0].down)
