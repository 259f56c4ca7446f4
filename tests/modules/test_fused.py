"""Norms and gated activations that emit FP8."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from fp8train import Fp8NormLinear, Fp8SwiGLU, checkpoint, convert, revert, update_scales
from fp8train.demo.model import MLP
from tests.layer_support import results, saved_tensors
from tests.support import BACKENDS, RECIPES, assert_same_bits, relative_error

KINDS = ["rms", "layer", "swiglu"]


def build(kind, **options):
    if kind == "swiglu":
        return Fp8SwiGLU(72, 100, **options)
    module = Fp8NormLinear(72, 72, norm=kind, **options)
    for parameter in module.norm.parameters():
        nn.init.normal_(parameter, 1.0, 0.3)
    return module


def composed(module):
    """The same children, called one after the other."""
    children = copy.deepcopy(dict(module.named_children()))
    if "norm" in children:
        return nn.Sequential(*children.values())
    mlp = MLP(1, 1)
    mlp._modules.update(children)
    return mlp


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_fused_is_close_to_unfused_as_the_input_moves(kind, backend):
    fused = build(kind, backend=backend, device=BACKENDS[backend])
    unfused, exact = composed(fused), composed(fused)
    revert(exact)
    for size in (1.0, 1.0, 30.0):
        x, grad = torch.randn(2, 3, 11, 72, device=BACKENDS[backend])
        runs = [results(module, x * size + 0.3, grad) for module in (fused, unfused, exact)]
        for got, near, true in zip(*runs, strict=True):
            assert got.shape == true.shape and relative_error(got, near) < 0.01
            assert relative_error(got, true) < 0.12
        update_scales(fused)
        update_scales(unfused)


@pytest.mark.parametrize("kind", KINDS)
def test_the_intermediate_is_neither_made_nor_saved(kind, monkeypatch):
    module, x = build(kind), torch.randn(512, 72, requires_grad=True)
    for name in ("rms_norm", "layer_norm"):
        monkeypatch.delattr(functional, name)
    _, saved = saved_tensors(lambda: module(x))
    large = {t.data_ptr(): t.nbytes for t in saved if t.numel() >= 512 * 72}
    if kind == "swiglu":
        assert sorted(large.values()) == [512 * 72, 512 * 100 * 4, 512 * 100 * 4]
    else:
        assert list(large) == [x.data_ptr()]


@pytest.mark.parametrize("kind", KINDS)
def test_dtypes_empty_batches_and_non_finite_inputs(kind):
    module, x = build(kind), torch.randn(8, 72)
    with torch.autocast("cpu", torch.bfloat16):
        out, *gradients = results(module, x, x.bfloat16())
    assert out.dtype == torch.bfloat16 and all(g.dtype == torch.float32 for g in gradients)
    out, *gradients = results(module, x[:0], x[:0])
    assert out.shape == (0, 72) and not any(gradient.any() for gradient in gradients)
    x[3, 3] = torch.inf
    assert module(x).isnan().any(1).nonzero().tolist() == [[3]]
    assert all(g.dtype == torch.float16 for g in results(module.half(), *x.half().expand(2, 8, 72)))


@pytest.mark.parametrize("recipe", [*RECIPES[2:], {"high_precision": "grad_weight"}])
@pytest.mark.parametrize("kind", ["rms", "swiglu"])
def test_other_recipes_compose_the_unfused_parts(kind, recipe):
    module, (x, grad) = build(kind, recipe=recipe), torch.randn(2, 20, 72)
    twin = composed(module)
    for got, expected in zip(results(module, x, grad), results(twin, x, grad), strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_eval_mode_gives_the_bits_of_the_frozen_file(kind, tmp_path):
    module, x = build(kind, dtype=torch.bfloat16).eval(), torch.randn(20, 72).bfloat16()
    checkpoint.save(module, tmp_path / "model.safetensors")
    frozen = build(kind, dtype=torch.bfloat16).eval()
    checkpoint.load(frozen, tmp_path / "model.safetensors", frozen=True)
    assert_same_bits(frozen(x), module(x))


def test_a_norm_of_the_wrong_width_raises_as_it_would_unfused():
    model = nn.Sequential(nn.RMSNorm(16), nn.Linear(32, 32))
    convert(model, fuse=True)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(torch.randn(4, 32))


def test_a_hook_still_sees_the_real_intermediate():
    module, x, seen = build("swiglu"), torch.randn(4, 72), []
    module.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    module(x)
    assert_same_bits(seen[0], functional.silu(module.gate_proj(x)) * module.up_proj(x))
