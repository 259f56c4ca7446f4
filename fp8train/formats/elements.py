"""The narrow number types, and their exact decoding to fp32."""

import functools

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
FP8_DTYPES = (E4M3, E5M2)
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# E2M1 is stored two to a byte, the even element in the low nibble.
STORAGE = {"e4m3": E4M3, "e5m2": E5M2, "e2m1": torch.uint8}
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0}
ELEMENT_OF = {E4M3: "e4m3", E5M2: "e5m2"}

# The cap keeps both a gain and its reciprocal normal fp32 numbers.
MAX_GAIN = 2.0**126

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@functools.cache
def _table(element: str, device: torch.device) -> Tensor:
    """Two fp32 values as one int64: for each E2M1 byte, or for each pair of other bytes."""
    with torch.inference_mode(False):
        if element == "e2m1":
            half = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device="cpu")
            values = torch.cat([half, -half])
        else:
            dtype = torch.float8_e8m0fnu if element == "e8m0" else STORAGE[element]
            values = torch.arange(256, device="cpu").to(torch.uint8).view(dtype).float()
        high, low = torch.meshgrid(values, values, indexing="ij")
        return torch.stack([low, high], dim=2).view(torch.int64).flatten().to(device)


def decode(data: Tensor, element: str, into: Tensor | None = None) -> Tensor:
    """Decode a matrix of "e4m3", "e5m2", "e8m0" or packed "e2m1" bytes to contiguous fp32.

    Looking up two values at a time is several times faster than torch's conversion on a CPU.
    `into` is an int64 buffer that the result may live in, if it is long enough.
    """
    (rows, cols), codes = data.shape, data.view(torch.uint8).flatten()
    if element == "e2m1":
        cols *= 2
    else:
        if len(codes) % 2 or codes.storage_offset() % 2 or codes.stride() != (1,):
            codes = torch.cat([codes, codes.new_zeros(len(codes) % 2)])
        codes = codes.view(torch.uint16)
    out = into[: len(codes)] if into is not None and len(codes) <= len(into) else None
    pairs = torch.index_select(_table(element, data.device), 0, codes.int(), out=out)
    return pairs.view(torch.float32)[: rows * cols].view(rows, cols)
