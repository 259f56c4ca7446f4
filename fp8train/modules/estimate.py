"""A roofline estimate of a layer's speed against bf16, for deciding before a run."""

from typing import NamedTuple

import torch

from fp8train.modules.linear import Fp8Linear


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
_HOST_SECONDS_BF16, _HOST_SECONDS_FP8 = 80e-6, 500e-6


def gpu_for(device: torch.device) -> Gpu:
    """The GPU that the model is on or will move to; an H100's rates if that one is unknown."""
    if not torch.cuda.is_available():
        return _GPUS[1]._replace(name="H100 (no GPU was found)")
    properties = torch.cuda.get_device_properties(device if device.type == "cuda" else None)
    unknown = Gpu(f"H100 (none are known for {properties.name})", *_GPUS[1][1:3])
    found = next((gpu for gpu in _GPUS if gpu.name in properties.name), unknown)
    return found._replace(block_scales=properties.major >= 10)


def gain(layer: Fp8Linear, tokens: int, gpu: Gpu) -> float:
    """bf16's time over this layer's, for forward plus backward on bf16 tensors."""
    recipe, inputs, outputs = layer.recipe, layer.in_features, layer.out_features
    scheme, bandwidth = recipe.scheme("input"), gpu.terabytes_per_second * 1e12 * _COPY_SHARE
    sizes = (tokens * inputs, inputs * outputs, tokens * outputs)

    def gemm_seconds(peaks: float, element_bytes: float) -> float:
        compute = 2 * tokens * inputs * outputs / (gpu.bf16_tflops * 1e12 * peaks)
        return max(compute, sum(sizes) * element_bytes / bandwidth)

    width = scheme.row_bytes(2) / 2
    # A cast reads two bytes and writes both copies; without a history or blocks it reads twice.
    second_read = recipe.delay is None and scheme.kind not in ("block", "mxfp8")
    cast_bytes = 2 + 2 * width + 2 * second_read
    plain = gemm_seconds(_BF16_SHARE, 2)
    if scheme.swizzled and not gpu.block_scales:
        quantized, cast_bytes = plain, cast_bytes + 2 * (width + 2)  # decoded to bf16 first
    else:
        share = _BLOCKWISE_SHARE if scheme.kind == "block" else _FP8_SHARE
        quantized = gemm_seconds(2 / width * share, (2 * width + 2) / 3)
    kept = len(recipe.high_precision)
    cast_elements = sizes[0] / layer._casters["input"].members + sizes[1] + sizes[2]
    ours = kept * plain + (3 - kept) * quantized + cast_elements * cast_bytes / bandwidth
    return max(3 * plain, _HOST_SECONDS_BF16) / max(ours, _HOST_SECONDS_FP8)
