import ml_dtypes
import numpy as np
import pytest
import torch

from fp8train import quantize
from fp8train.formats import Scheme
from fp8train.formats.elements import decode
from fp8train.recipes import resolve
from tests.support import RECIPES, assert_close


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        ("e4m3", ml_dtypes.float8_e4m3fn),
        ("e5m2", ml_dtypes.float8_e5m2),
        ("e8m0", ml_dtypes.float8_e8m0fnu),
    ],
)
def test_every_byte_decodes_as_in_ml_dtypes(element, dtype):
    codes = np.arange(256, dtype=np.uint8)[None]
    got = decode(torch.from_numpy(codes), element).numpy()
    np.testing.assert_array_equal(got, codes.view(dtype).astype(np.float32))


def test_the_even_element_is_the_low_nibble():
    assert decode(torch.tensor([[0x71, 0x0F]], dtype=torch.uint8), "e2m1").tolist() == [
        [0.5, 6.0, -6.0, 0.0]
    ]


@pytest.mark.parametrize(
    ("recipe", "role", "compact", "stored"),
    [
        ("delayed", "weight", (1,), (1,)),
        ("rowwise", "input", (130, 1), (130, 1)),
        ("blockwise", "input", (130, 2), (130, 2)),
        ("blockwise", "weight", (2, 2), (2, 2)),
        ("mxfp8", "weight", (130, 7), (2 * 2 * 512,)),
        ("nvfp4", "weight", (130, 13), (2 * 4 * 512,)),
    ],
)
def test_scale_shapes(recipe, role, compact, stored):
    x = torch.randn(130, 201)
    q = quantize(x, recipe, role=role)
    assert q.scales.shape == stored
    assert q.compact_scales().shape == compact and q.compact_scales().is_contiguous()
    assert q.dequantize().dtype == torch.float32
    assert_close(q.dequantize(), x, recipe)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_scheme_survives_its_key(recipe):
    for role in ("input", "weight", "grad"):
        scheme = resolve(recipe).columnwise_scheme(role)
        assert Scheme.from_key(scheme.key) == scheme


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"matrix": torch.ones(3)}, r"2 dimensions, got shape \[3\]"),
        ({"matrix": torch.ones(3, 3).double()}, "float16 tensor, got torch.float64"),
        ({"role": "bias"}, "unknown role 'bias'; choose from input, weight, grad"),
        ({"backend": "cuda"}, "unknown backend 'cuda'; choose from auto, reference"),
    ],
)
def test_quantize_refuses(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize(**{"matrix": torch.ones(3, 3), "recipe": "current", **arguments})
