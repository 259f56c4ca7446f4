"""`Fp8AdamW` on the Triton backend against the reference, bit for bit."""

import copy
import math

import torch
from torch import Tensor, nn

from fp8train.doctor.layer_checks import no_host_sync
from fp8train.kernels.compare import same_bits
from fp8train.optim import Fp8AdamW

# By the name of a check: the weights' dtype, and whether they have a correction.
KINDS = {
    "bf16": (torch.bfloat16, True),
    "bf16 uncorrected": (torch.bfloat16, False),
    "fp32": (torch.float32, True),
    "fp16": (torch.float16, True),
}


def _weights(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Whole and ragged groups, stacked matrices, and two that are too small for codes."""
    large = [(4100, 2064), (1000, 1001), (2**20 + 8,)] if device.type == "cuda" else []
    shapes = [(32, 128), (2, 11, 200), (17, 255), (48,), (5, 3), *large]
    return [torch.randn(shape, device="cpu").to(dtype) for shape in shapes]


def _same_state(what: str, got: Fp8AdamW, expected: Fp8AdamW) -> None:
    for index, (ours, theirs) in enumerate(zip(got.state, expected.state, strict=True)):
        same_bits(f"{what}, weight {index}", ours.detach(), theirs.detach())
        for name, tensor in expected.state[theirs].items():
            same_bits(f"{what}, {name} {index}", got.state[ours][name], tensor)


def adamw(device: torch.device, kind: str) -> None:
    """Gradients span many binades, some are 0 or not finite, and some weights are overwritten."""
    dtype, correction = KINDS[kind]
    weights = _weights(device, dtype)
    sides = {
        backend: [nn.Parameter(weight.to(place, copy=True)) for weight in weights]
        for backend, place in (("triton", device), ("reference", torch.device("cpu")))
    }
    got, expected = (
        Fp8AdamW(parameters, 0.01, correction=correction, backend=backend)
        for backend, parameters in sides.items()
    )
    for step in range(3):
        for pair in zip(*sides.values(), strict=True):
            grad = torch.randn(pair[0].shape, device="cpu")
            grad *= 2.0 ** torch.randint(-30 * step, 1, grad.shape, device="cpu")
            grad.view(-1)[step::7], grad.view(-1)[5 + step] = 0, (1.0, math.inf, math.nan)[step]
            for parameter in pair:
                parameter.grad = grad.to(parameter)
                parameter.detach().view(-1)[step::500] = 0.5
        got.step()
        expected.step()
        _same_state(f"step {step}", got, expected)


def cuda_graph(device: torch.device) -> str | None:
    """A step needs no host sync, and replaying it equals running it, as a tensor rate changes."""
    if device.type != "cuda":
        return "needs a GPU"
    parameters = [nn.Parameter(w.to(device)) for w in _weights(device, torch.bfloat16)]
    twins, rate = copy.deepcopy(parameters), torch.tensor(0.01, device=device)
    for parameter, twin in zip(parameters, twins, strict=True):
        parameter.grad = twin.grad = torch.randn_like(parameter)
    eager, graphed = (Fp8AdamW(own, rate, backend="triton") for own in (parameters, twins))
    eager.step()
    graphed.step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.step()
    for step in range(3):
        rate *= 0.5
        with no_host_sync():
            eager.step()
        graph.replay()
        _same_state(f"replay {step}", graphed, eager)
    return None
