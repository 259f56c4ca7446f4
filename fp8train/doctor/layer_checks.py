"""Whole training steps on the Triton backend."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from fp8train.kernels import trust
from fp8train.kernels.compare import Mismatch, same_bits, within
from fp8train.modules.linear import Fp8Linear
from fp8train.scaling.state_dict import fp8_state_dict


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, grad: Tensor) -> Tensor:
    optimizer.zero_grad()
    x.grad = None
    out = model(x)
    out.backward(grad)
    optimizer.step()
    return out.detach()


def _set_up(
    device: torch.device, recipe: str, backend: str, kind: Any = Fp8Linear
) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    layer = kind(144, 50, bias=True, device=device, recipe=recipe, backend=backend)
    x, grad = torch.randn(65, 144, device=device), torch.randn(65, 50, device=device)
    return layer, x.requires_grad_(), grad


def tracks_reference(device: torch.device, recipe: str, kind: Any = Fp8Linear) -> None:
    """Equal casts give equal state. The products differ only by accumulation, within 1%."""
    results = []
    for backend in ("triton", "reference"):
        layer, x, grad = _set_up(device, recipe, backend, kind)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
        out = [_step(layer, optimizer, x, grad) for _ in range(2)][-1]
        gradients = {name: parameter.grad for name, parameter in layer.named_parameters()}
        results.append(({"output": out, "input": x.grad, **gradients}, fp8_state_dict(layer)))
    (got, got_state), (expected, expected_state) = results
    for name, tensor in expected.items():
        ours = got[name]
        assert ours is not None and tensor is not None
        within(f"{recipe} {name}", ours, tensor, 0.01 * float(tensor.abs().max()))
    for key, tensor in expected_state.items():
        same_bits(f"{recipe} state {key}", got_state[key], tensor)


def self_check(device: torch.device) -> None:
    """A step of the default recipe passes the self-check, with nothing remembered beforehand."""
    from fp8train.kernels.triton import launching

    with tempfile.TemporaryDirectory() as cache:
        with mock.patch.dict(os.environ, FP8TRAIN_SELF_CHECK="1", XDG_CACHE_HOME=cache):
            launching.forget()
            trust.forget()
            layer, x, grad = _set_up(device, "delayed", "triton")
            _step(layer, torch.optim.SGD(layer.parameters(), lr=0.0), x, grad)
        if not any(Path(cache).rglob("gemm_*")):
            raise Mismatch("no pass was recorded")


@contextlib.contextmanager
def no_host_sync() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def cuda_graph(device: torch.device, recipe: str, kind: Any = Fp8Linear) -> str | None:
    """A step needs no host sync, and replaying it equals running it, even as the guard fires."""
    if device.type != "cuda":
        return "needs a GPU"
    eager, x, grad = _set_up(device, recipe, "triton", kind)
    graphed, static = copy.deepcopy(eager), x.detach().clone().requires_grad_()
    first, second = (torch.optim.SGD(layer.parameters(), lr=0.01) for layer in (eager, graphed))
    _step(eager, first, x, grad)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        _step(graphed, second, static, grad)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = _step(graphed, second, static, grad)
    for growth in (1.0, 100.0, 0.01):
        with torch.no_grad():
            static.copy_(x.mul_(growth))
        with no_host_sync():
            out = _step(eager, first, x, grad)
        graph.replay()
        same_bits(f"{recipe} replayed output", replayed, out)
        for got, expected in zip(graphed.parameters(), eager.parameters(), strict=True):
            same_bits(f"{recipe} replayed parameter", got.detach(), expected.detach())
    return None
