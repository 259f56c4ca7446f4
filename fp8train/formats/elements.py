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
    """The fp32 value of each of the 256 bytes; a pair of values for E2M1."""
    with torch.inference_mode(False):
        codes = torch.arange(256, dtype=torch.int32, device="cpu")
        if element == "e2m1":
            half = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device="cpu")
            values = torch.cat([half, -half])
            table = torch.stack([values[codes & 15], values[codes >> 4]], dim=1)
        else:
            dtype = torch.float8_e8m0fnu if element == "e8m0" else STORAGE[element]
            table = codes.to(torch.uint8).view(dtype).float()
        return table.to(device)


def decode(data: Tensor, element: str) -> Tensor:
    """Decode a matrix of "e4m3", "e5m2", "e8m0" or packed "e2m1" bytes to contiguous fp32.

    A table look-up is several times faster than torch's own conversion on a CPU.
    """
    codes = data.view(torch.uint8).to(torch.int32, memory_format=torch.contiguous_format)
    values = _table(element, data.device).index_select(0, codes.view(-1))
    rows, cols = data.shape
    return values.view(rows, 2 * cols if element == "e2m1" else cols)
