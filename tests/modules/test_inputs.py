"""Nested tensors and `torch.func`, through every kind of FP8 module."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from fp8train import Fp8Linear, Fp8NormLinear, Fp8SwiGLU, checkpoint, convert
from fp8train.demo.model import MLP
from tests.support import assert_same_bits, relative_error


def converted(model):
    convert(model, fuse=True)
    return model


def frozen():
    layer = Fp8Linear(32, 32)
    checkpoint.save(layer, "memory://inputs.safetensors")
    checkpoint.load(layer, "memory://inputs.safetensors", frozen=True)
    return layer


MODULES = {
    "linear": lambda: Fp8Linear(32, 32),
    "norm": lambda: Fp8NormLinear(32, 32, norm="layer"),
    "swiglu": lambda: Fp8SwiGLU(32, 48),
    "converted": lambda: converted(MLP(32, 48)),
    "frozen": frozen,
}
every_module = pytest.mark.parametrize("build", MODULES.values(), ids=MODULES)


@every_module
def test_a_jagged_tensor_keeps_its_offsets(build):
    module, values = build(), torch.randn(8, 32, requires_grad=True)
    twin, offsets = copy.deepcopy(module), torch.tensor([0, 3, 3, 8])
    x = torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=0, max_seqlen=5)
    out = module(x)
    assert out.offsets() is offsets and out._maybe_max_seqlen == 5
    got, expected = (x + out).values(), values + twin(values)
    assert relative_error(got, expected) < 0.01
    gradients = (torch.autograd.grad(one.square().sum(), values)[0] for one in (got, expected))
    assert relative_error(*gradients) < 0.01


def test_a_jagged_tensor_compiles_whole():
    layer = Fp8Linear(32, 32, recipe="rowwise")
    x = torch.nested.nested_tensor([torch.randn(3, 32), torch.randn(5, 32)], layout=torch.jagged)
    torch.compiler.reset()
    residual = torch.compile(lambda x: x + layer(x), backend="aot_eager", fullgraph=True)
    assert_same_bits(residual(x).values(), (x + layer(x)).values())


def dual(module, x):
    with forward_ad.dual_level():
        return module(forward_ad.make_dual(x, x))


TRANSFORMS = {
    "grad": lambda module, x: torch.func.grad(lambda x: module(x).sum())(x),
    "vmap": lambda module, x: torch.vmap(module)(x),
    "jvp": lambda module, x: torch.func.jvp(module, (x,), (x,)),
    "jacrev": lambda module, x: torch.func.jacrev(module)(x),
    "functionalize": lambda module, x: torch.func.functionalize(module)(x),
    "dual": dual,
    "vectorize": lambda module, x: torch.autograd.functional.jacobian(module, x, vectorize=True),
}


@every_module
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_gets_a_message_that_names_fp8(build, transform):
    with pytest.raises(RuntimeError, match=r"^FP8 layers"):
        transform(build(), torch.randn(2, 4, 32))


def test_what_is_no_transform_of_the_layer_works():
    layer, x = Fp8Linear(32, 32, recipe="rowwise"), torch.randn(4, 32)
    expected = layer(x)
    with forward_ad.dual_level():
        assert_same_bits(layer(x), expected)
    weights = {"weight": nn.Parameter(-layer.weight), "bias": -layer.bias}
    assert_same_bits(torch.func.functional_call(layer, weights, (x,)), -expected)
