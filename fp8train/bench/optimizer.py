"""A step of `Fp8AdamW`, beside torch's fused AdamW on fp32 and a copy of as many bytes."""

import torch
from torch import nn

from fp8train.bench.timing import Row, compare
from fp8train.optim import Fp8AdamW


def _block(width: int, device: torch.device, dtype: torch.dtype) -> list[nn.Parameter]:
    """The parameters of a block with Llama 3's proportions, and their gradients."""
    rows = [width, width // 4, width // 4, width, width * 7 // 2, width * 7 // 2]
    shapes = [*((size, width) for size in rows), (width, width * 7 // 2), (width,), (width,)]
    parameters = [nn.Parameter(torch.randn(shape, device=device, dtype=dtype)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def step(device_name: str, width: int, blocks: int) -> list[Row]:
    """Whole calls of `step()`, so the host's time counts."""
    device = torch.device(device_name)
    narrow, wide = (
        [parameter for _ in range(blocks) for parameter in _block(width, device, dtype)]
        for dtype in (torch.bfloat16, torch.float32)
    )
    ours, theirs = Fp8AdamW(narrow), torch.optim.AdamW(wide, fused=True)
    ours.step()
    # Gradients are read. Weights and state are read and written.
    state = sum(tensor.nbytes for own in ours.state.values() for tensor in own.values())
    moved = 3 * sum(parameter.nbytes for parameter in narrow) + 2 * state
    source = torch.zeros(moved // 2, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    calls = {"ours": ours.step, "fused fp32 AdamW": theirs.step}
    seconds = compare({**calls, "copy": lambda: target.copy_(source)}, device)
    count = sum(parameter.numel() for parameter in narrow)
    note = f"{count / 1e6:,.0f} million parameters, {moved / seconds['ours'] / 1e9:.4g} GB/s"
    return [{"case": "optimizer step", "seconds": seconds, "note": note}]
