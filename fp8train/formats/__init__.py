"""Element types, scaling schemes and the two containers of quantized values.

Throughout the code a *scale* multiplies to dequantize and a *gain* multiplies to quantize.
"""

from fp8train.formats.scheme import Scheme as Scheme
from fp8train.formats.tensor import CompactTensor as CompactTensor
from fp8train.formats.tensor import QuantizedTensor

__all__ = ["QuantizedTensor"]
