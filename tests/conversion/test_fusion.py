"""`convert(fuse=True)` changes no behaviour but rounding."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from fp8train import convert, revert
from fp8train.conversion import fusion
from fp8train.demo.model import MLP, ByteModel
from tests.support import assert_same_bits, relative_error


def test_convert_fuses_the_demo_model_and_keeps_its_keys():
    model, tokens = ByteModel(32, 2, 2, 48), torch.randint(256, (2, 16))
    original, unfused = copy.deepcopy(model), copy.deepcopy(model)
    report = str(convert(model, fuse=True))
    convert(unfused)
    assert "qkv (2): norm fused" in report and "mlp (2): SwiGLU fused" in report
    assert list(model.state_dict()) == list(original.state_dict())
    assert relative_error(model(tokens), unfused(tokens)) < 0.01
    assert_same_bits(pickle.loads(pickle.dumps(model))(tokens), model(tokens))
    assert str(convert(model, fuse=True)) == report
    revert(model)
    assert [type(m) for m in model.modules()] == [type(m) for m in original.modules()]
    assert_same_bits(model(tokens), original(tokens))


@pytest.mark.parametrize(("activation", "fused"), [("silu", True), ("gelu", False)])
def test_llamas_mlp_is_fused_and_the_report_explains_its_norms(activation, fused):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 9}
    model = LlamaModel(LlamaConfig(num_hidden_layers=1, hidden_act=activation, **sizes))
    unfused, tokens = copy.deepcopy(model), torch.randint(9, (2, 8))
    report = str(convert(model, fuse=True))
    convert(unfused)
    assert ("SwiGLU fused" in report) == fused
    assert ("is not exactly down(silu(gate(x)) * up(x))" in report) != fused
    assert "norms not fused into q/k/v" in report
    assert relative_error(model(tokens)[0], unfused(tokens)[0]) < 0.01


class Swapped(MLP):
    def forward(self, x):
        return self.down_proj(self.gate_proj(x) * functional.silu(self.up_proj(x)))


class Residual(MLP):
    def forward(self, x):
        return x + super().forward(x)


class DroppingInTraining(MLP):
    def forward(self, x):
        out = super().forward(x)
        return out * 0 if self.training else out


@pytest.mark.parametrize(
    ("kind", "fused"), [(Swapped, True), (Residual, False), (DroppingInTraining, False)]
)
def test_the_forward_decides_and_not_the_names(kind, fused):
    model, x = kind(32, 48).eval(), torch.randn(16, 32)
    unfused = copy.deepcopy(model)
    assert ("SwiGLU fused" in str(convert(model, fuse=True))) == fused
    convert(unfused)
    assert (model.train()(x) - unfused.train()(x)).norm() <= 0.01 * unfused(x).norm()


class Gated(MLP):
    def __init__(self):
        super().__init__(32, 48)
        self.act_fn = nn.SiLU()

    def forward(self, hidden):
        return self.down_proj(self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden))


class UpFirst(Gated):
    def forward(self, hidden):
        up = self.up_proj(hidden)
        return self.down_proj(up * self.act_fn(self.gate_proj(hidden)))


class SiLU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(2 * x)


def with_dropout(model):
    for layer in (model.gate_proj, model.up_proj):
        layer.register_forward_hook(lambda _, __, out: functional.dropout(out, 0.5))


def with_a_watched_gate(model):
    kept, model.act_fn.inplace = [], True
    model.gate_proj.register_forward_hook(lambda _, __, out: kept.append(out))
    model.register_forward_hook(lambda _, __, out: out + kept.pop()[:, :32])


CHANGES = {
    "a hook on the activation": lambda m: m.act_fn.register_forward_hook(lambda _, i, o: o * 3),
    "a backward hook on it": lambda m: m.act_fn.register_full_backward_hook(
        lambda _, grads, __: (grads[0] * 3,)
    ),
    "another activation": lambda m: setattr(m, "act_fn", nn.Tanh()),
    "a class that is only named SiLU": lambda m: setattr(m, "act_fn", SiLU()),
    "a replaced activation forward": lambda m: setattr(m.act_fn, "forward", torch.tanh),
    "a wrapped layer": lambda m: setattr(m, "down_proj", nn.Sequential(nn.Tanh(), m.down_proj)),
    "random hooks": with_dropout,
    "an activation in place": with_a_watched_gate,
}


def assert_alike(fused, unfused, call=lambda model, x: model(x)):
    x, found = 3 * torch.randn(16, 32), []
    for model in (fused, unfused):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        (out := call(model, leaf)).sum().backward()
        found.append((out, leaf.grad))
    for got, expected in zip(*found, strict=True):
        assert got.dtype == expected.dtype and relative_error(got, expected) < 0.01


def fused_and_unfused(model, before=lambda model: None):
    models = model, copy.deepcopy(model)
    for one, fuse in zip(models, (True, False), strict=True):
        before(one)
        convert(one, fuse=fuse)
    return models


@pytest.mark.parametrize("kind", [Gated, UpFirst])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_hooks_and_changes_have_their_effect(change, when, kind):
    models = fused_and_unfused(kind(), change if when == "before" else lambda model: None)
    for model in models if when == "after" else ():
        change(model)
    assert_alike(*models)


@pytest.mark.parametrize("call", [lambda m, x: m(x), lambda m, x: m(hidden=x)])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_call_by_position_or_by_name_is_fused(call, compiled, monkeypatch):
    fused, unfused = fused_and_unfused(Gated())
    if compiled:
        torch.compiler.reset()
        fused.compile(backend="aot_eager", fullgraph=True)
    assert_alike(fused, unfused, call)
    monkeypatch.delattr(nn.SiLU, "forward")
    call(fused, torch.randn(4, 32))


def test_a_wrong_call_gets_the_error_of_the_users_forward():
    with pytest.raises(
        TypeError, match=r"Gated.forward\(\) got an unexpected keyword argument 'x'"
    ):
        fused_and_unfused(Gated())[0](x=torch.randn(4, 32))


def test_a_later_patch_of_the_class_has_its_effect(monkeypatch):
    models = fused_and_unfused(Gated())
    monkeypatch.setattr(Gated, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    assert_alike(*models)


def test_global_hooks_see_every_module():
    model = nn.Sequential(nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 32)), Gated())
    convert(model, fuse=True)
    seen = set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        model(torch.randn(4, 32))
    assert seen == set(model.modules())


class Counting(Gated):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden)


class WithProperty(Gated):
    calls = 0

    @property
    def activation(self):
        self.calls += 1
        return self.act_fn

    def forward(self, hidden):
        return self.down_proj(self.activation(self.gate_proj(hidden)) * self.up_proj(hidden))


@pytest.mark.parametrize("kind", [Counting, WithProperty])
def test_converting_runs_none_of_the_users_code(kind):
    model = kind()
    assert "not fused" in str(convert(model, fuse=True)) and model.calls == 0
    model(torch.randn(4, 32))
    assert model.calls == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export_knows_the_argument_by_its_name(strict):
    model, x = Gated(), torch.randn(16, 32)
    convert(model, "current", fuse=True)
    shapes = {"hidden": {0: torch.export.Dim.AUTO}}
    exported = torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict)
    assert_same_bits(exported.module()(x), model(x))


def test_the_fused_class_hides_no_method_but_forward():
    hidden = vars(fusion.SwiGLUForward).keys() | fusion.SwiGLUForward.__annotations__.keys()
    assert {name for name in hidden if "fp8" not in name and "__" not in name} <= {"_unfused_class"}
