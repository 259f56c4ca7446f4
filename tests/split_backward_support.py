"""Pipeline stages of every kind of layer, and a count of the work that their passes do."""

import contextlib
from collections import Counter
from unittest import mock

import torch
from torch import nn

import fp8train
from fp8train.kernels import dispatch, grouped_dispatch

WIDTH, ROWS = 48, 16


class Stage(nn.Module):
    LAYERS = 6

    def __init__(self, recipe, **options):
        super().__init__()
        self.linear = fp8train.Fp8Linear(WIDTH, WIDTH, recipe=recipe, **options)
        self.normed = fp8train.Fp8NormLinear(WIDTH, WIDTH, norm="layer", recipe=recipe, **options)
        self.mlp = fp8train.Fp8SwiGLU(WIDTH, 32, recipe=recipe, **options)
        self.grouped = fp8train.Fp8GroupedLinear(3, WIDTH, WIDTH, True, recipe=recipe, **options)

    def forward(self, x):
        x = self.normed(self.linear(x))
        return x + self.grouped(self.mlp(x), torch.tensor([5, 0, ROWS - 5], device=x.device))


@contextlib.contextmanager
def counted():
    """Counts quantized GEMMs, and the copies that casts make of gradients."""
    counts = Counter()

    def gemm(run):
        return lambda *arguments: counts.update(["gemms"]) or run(*arguments)

    def cast(run, first):
        def call(*arguments, **options):
            for copy, scheme in zip(("rowwise", "columnwise"), arguments[first:], strict=False):
                if scheme is not None and (scheme.element == "e5m2" or scheme.stochastic):
                    counts[copy] += 1
            return run(*arguments, **options)

        return call

    dense = {"matmul": gemm(dispatch.matmul), "cast": cast(dispatch.cast, 1)}
    grouped = {name: gemm(getattr(grouped_dispatch, name)) for name in ("matmul", "outer")}
    with (
        mock.patch.multiple(dispatch, **dense),
        mock.patch.multiple(grouped_dispatch, cast=cast(grouped_dispatch.cast, 2), **grouped),
    ):
        yield counts


def keep_graphs(model):
    """torch 2.11 frees the node of any Python autograd function between the two passes."""
    if torch.__version__ < "2.16":
        kept = []
        model.register_forward_hook(lambda _, __, out: kept.append(out.view_as(out).grad_fn))
    return model


def outcome(model):
    gradients = {name: one.grad for name, one in model.named_parameters()}
    return gradients | fp8train.fp8_state_dict(model)
