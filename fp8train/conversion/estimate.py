"""A roofline estimate of a layer's speed against bf16, for deciding before a run."""

import math
from typing import NamedTuple

from fp8train.formats.grouped import GROUP_ROWS
from fp8train.kernels import gpus
from fp8train.modules.base import Weight


class Gpu(NamedTuple):
    name: str
    bf16_tflops: float  # dense peak with fp32 accumulation; FP8's is twice this, FP4's four times
    terabytes_per_second: float
    block_scales: bool = False  # has MXFP8 and NVFP4 instructions


# The makers' peak figures. The first entry whose name is within the device's name applies.
_GPUS = (
    Gpu("H100 PCIe", 756, 2.0),
    Gpu("H100", 989, 3.35),
    Gpu("H200", 989, 4.8),
    Gpu("B200", 2250, 8.0, True),
    Gpu("L40S", 362, 0.864),
    Gpu("RTX 4090", 165, 1.008),
    Gpu("RTX 5090", 210, 1.792, True),
)
# The share of those peaks that published H100 measurements reach.
_BF16_SHARE, _FP8_SHARE, _BLOCKWISE_SHARE, _COPY_SHARE = 0.80, 0.61, 0.46, 0.90
# Python and launches for one forward plus backward: no call is quicker, however small.
_HOST_SECONDS_BF16, _HOST_SECONDS_FP8 = 80e-6, 360e-6


def rates_of(gpu: gpus.Gpu | None) -> Gpu:
    """An H100's, if the GPU is absent or unknown."""
    if gpu is None:
        return _GPUS[1]._replace(name="H100 (no GPU was found)")
    unknown = Gpu(f"H100 (none are known for {gpu.name})", *_GPUS[1][1:3])
    found = next((rates for rates in _GPUS if rates.name in gpu.name), unknown)
    return found._replace(block_scales=gpu.arch >= 100)


def speedup(weight: Weight, tokens: int, gpu: Gpu, share: float = 1.0) -> float:
    """bf16's time over FP8's, for forward plus backward on bf16 tensors.

    Each matrix of a stacked weight sees `share` of the tokens. All are cast, however few those are.
    """
    recipe, (*groups, outputs, inputs) = weight.module.recipe, weight.shape
    scheme, bandwidth = recipe.scheme("input"), gpu.terabytes_per_second * 1e12 * _COPY_SHARE
    rows = padded = float(tokens)
    if groups:
        # Only FP8 pads. Uneven routing fills half of a group's last run, on average.
        each = tokens * share
        rows = groups[0] * each
        padded = groups[0] * max(each + GROUP_ROWS / 2, GROUP_ROWS)
    sizes = (padded * inputs, math.prod(weight.shape), padded * outputs)

    def gemm_seconds(rows: float, peaks: float, element_bytes: float) -> float:
        compute = 2 * rows * inputs * outputs / (gpu.bf16_tflops * 1e12 * peaks)
        return max(compute, (rows * (inputs + outputs) + sizes[1]) * element_bytes / bandwidth)

    width = scheme.row_bytes(2) / 2
    # A cast reads two bytes and writes both copies; without a history or blocks it reads twice.
    second_read = recipe.delay is None and scheme.kind not in ("block", "mxfp8")
    cast_bytes = 2 + 2 * width + 2 * second_read
    plain = gemm_seconds(rows, _BF16_SHARE, 2)
    if scheme.swizzled and not gpu.block_scales:
        quantized = gemm_seconds(padded, _BF16_SHARE, 2)
        cast_bytes += 2 * (width + 2)  # decoded to bf16 first
    else:
        peak = _BLOCKWISE_SHARE if scheme.kind == "block" else _FP8_SHARE
        quantized = gemm_seconds(padded, 2 / width * peak, (2 * width + 2) / 3)
    kept = len(recipe.high_precision)
    cast_elements = sizes[0] / weight.caster("input").members + sizes[1] + sizes[2]
    ours = kept * plain + (3 - kept) * quantized + cast_elements * cast_bytes / bandwidth
    absorbed = sum(inputs if role == "input" else outputs for role in weight.absorbs)
    theirs = 3 * plain + rows * absorbed * 4 / bandwidth
    return max(theirs, _HOST_SECONDS_BF16) / max(ours, _HOST_SECONDS_FP8)
