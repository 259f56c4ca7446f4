"""Helpers that several test packages use."""

import torch

RECIPES = ["delayed", "current", "rowwise", "blockwise", "mxfp8", "nvfp4"]
# Where the Triton kernels run: on the GPU, or on the CPU in the interpreter.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def relative_error(got, expected):
    got, expected = got.detach().double(), expected.detach().double()
    return float((got - expected).norm() / expected.norm())


def assert_close(got, expected, recipe):
    """Within 8% relative L2 error, or 25% for NVFP4: what quantization costs on Gaussian data."""
    assert got.shape == expected.shape
    assert relative_error(got, expected) < (0.25 if recipe == "nvfp4" else 0.08)


def raw(tensor):
    return (
        tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
    )


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert torch.equal(raw(got).cpu(), raw(expected).cpu())


def assert_same_state(got, expected):
    assert got.keys() == expected.keys()
    for key in got:
        assert_same_bits(got[key], expected[key])


# The device that each backend's tests use.
BACKENDS = {"reference": "cpu", "triton": DEVICE}
