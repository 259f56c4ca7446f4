"""Forward plus backward of a layer and of experts, and the training step of a Llama block."""

import copy
import importlib.util
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fp8train.bench.mixtures import Mixture, Routed, has_transformers
from fp8train.bench.timing import Row, Shape, baseline, compare
from fp8train.conversion.convert import convert
from fp8train.demo.model import MLP
from fp8train.distributed.attach import update_scales
from fp8train.recipes import DelayedScaling, RecipeLike


def forward_backward(model: Callable[..., Tensor], x: Tensor, grad: Tensor) -> Callable[[], object]:
    warnings.filterwarnings("ignore", "FP8 scales have stood still")  # no step is timed
    leaves = [x, *model.parameters()]  # type: ignore[attr-defined]
    return lambda: torch.autograd.grad(model(x), leaves, grad)


def converted(
    plain: nn.Module, recipe: RecipeLike, x: Tensor, grad: Tensor, backend: str = "auto"
) -> nn.Module:
    """A converted copy with a history that suits these tensors, so that the guard stays quiet."""
    model = copy.deepcopy(plain)
    convert(model, recipe, backend=backend)
    forward_backward(model, x, grad)()
    update_scales(model)
    return model


def _operands(device: torch.device, shape: Shape) -> tuple[nn.Module, Tensor, Tensor]:
    (tokens, inputs, outputs), dtype = shape, baseline(device)[1]
    plain = nn.Sequential(nn.Linear(inputs, outputs, False, device, dtype))
    x, grad = (torch.randn(tokens, size, device=device, dtype=dtype) for size in (inputs, outputs))
    return plain, x.requires_grad_(), grad


def layer(device_name: str, shape: Shape, recipe: str) -> list[Row]:
    device = torch.device(device_name)
    plain, x, grad = _operands(device, shape)
    models = {"ours": converted(plain, recipe, x, grad), baseline(device)[0]: plain}
    if recipe == "delayed" and device.type == "cuda":
        models["unguarded"] = converted(plain, DelayedScaling(guard=False), x, grad)
    steps = {name: forward_backward(model, x, grad) for name, model in models.items()}
    return [{"case": f"layer {recipe}", "shape": shape, "seconds": compare(steps, device)}]


def beside_cublas(device_name: str, shape: Shape) -> list[Row]:
    """The same casts, with torch's GEMMs in place of ours."""
    device = torch.device(device_name)
    plain, x, grad = _operands(device, shape)
    steps = {
        name: forward_backward(converted(plain, "delayed", x, grad, backend), x, grad)
        for name, backend in (("ours", "auto"), ("cublas backend", "cublas"))
    }
    return [{"case": "layer delayed", "shape": shape, "seconds": compare(steps, device)}]


def beside_torchao(device_name: str, shape: Shape) -> list[Row]:
    """Our eager delayed layer beside torchao's tensorwise one: compiled, or on a CPU emulated."""
    row: Row = {"case": "layer delayed", "shape": shape}
    if importlib.util.find_spec("torchao") is None:
        return [{**row, "note": "torchao is not installed"}]
    if any(size % 16 for size in shape):
        return [{**row, "note": "torchao needs multiples of 16"}]
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    device = torch.device(device_name)
    plain, x, grad = _operands(device, shape)
    config = Float8LinearConfig(emulate=device.type != "cuda")
    peer = convert_to_float8_training(copy.deepcopy(plain), config=config)
    if device.type == "cuda":
        peer = torch.compile(peer, dynamic=False)
    models = {"ours": converted(plain, "delayed", x, grad), "torchao": peer}
    steps = {name: forward_backward(model, x, grad) for name, model in models.items()}
    return [{**row, "seconds": compare(steps, device)}]


def experts(device_name: str, mixture: Mixture, recipe: str) -> list[Row]:
    """Sorting, both projections and the weighted sum, eagerly, beside transformers' own."""
    row: Row = {"case": f"experts {recipe}", "shape": tuple(mixture)}
    if not has_transformers():
        return [{**row, "note": "transformers is not installed"}]
    device = torch.device(device_name)
    name, dtype = baseline(device)
    plain = Routed(mixture, device, dtype)
    x, grad = torch.randn(2, mixture.tokens, mixture.hidden, device=device, dtype=dtype)
    x = x.detach().requires_grad_()
    models = {"ours": converted(plain, recipe, x, grad), f"{name} grouped_mm": plain}
    steps = {name: forward_backward(model, x, grad) for name, model in models.items()}
    return [{**row, "seconds": compare(steps, device)}]


class LlamaBlock(nn.Module):
    """A decoder layer with Llama 3's proportions: heads of 128, and a quarter as many for keys."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k_proj, self.v_proj = (nn.Linear(width, width // 4, bias=False) for _ in range(2))
        self.mlp = MLP(width, width * 7 // 2)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            linear(normed).unflatten(2, (-1, 128)).transpose(1, 2)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = functional.scaled_dot_product_attention(
            _rotary(q), _rotary(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.o_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def _rotary(x: Tensor) -> Tensor:
    positions, pairs = (torch.arange(n, device=x.device).float() for n in (x.shape[2], 64))
    angles = positions[:, None] * 500_000 ** (-pairs / 64)
    (first, second), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)


def block(device_name: str, batch: int, length: int, width: int) -> list[Row]:
    """Forward, backward, a fused AdamW step and the scale update, compiled on a GPU."""
    device = torch.device(device_name)
    name, dtype = baseline(device)
    with device:
        plain = LlamaBlock(width).to(dtype)
        x, grad = torch.randn(2, batch, length, width, dtype=dtype)
    ours = copy.deepcopy(plain)
    convert(ours, fuse=True)

    def training(model: nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
        run = torch.compile(model, fullgraph=True, dynamic=False) if x.is_cuda else model

        def step() -> None:
            run(x.detach().requires_grad_()).backward(grad)
            optimizer.step()
            optimizer.zero_grad()

        return step

    seconds = compare({"ours": training(ours), name: training(plain)}, device)
    return [{"case": "Llama block step", "shape": (batch, length, width), "seconds": seconds}]
