"""The Triton kernels, as a backend's functions. `gpu_backend` adds the self-check.

With `TRITON_INTERPRET=1` the same kernels run on CPU tensors.
"""

from fp8train.kernels.triton.casts import cast as cast
from fp8train.kernels.triton.casts import grouped_cast as grouped_cast
from fp8train.kernels.triton.gemms import matmul as matmul
from fp8train.kernels.triton.grouped_gemms import grouped_matmul as grouped_matmul
from fp8train.kernels.triton.grouped_gemms import grouped_outer as grouped_outer
from fp8train.kernels.triton.grouped_sums import sum_groups as sum_groups
from fp8train.kernels.triton.history import update as update
from fp8train.kernels.triton.norm import norm_backward as norm_backward
from fp8train.kernels.triton.norm import row_moments as row_moments
from fp8train.kernels.triton.optimizer import adamw as adamw
from fp8train.kernels.triton.swiglu import expert_backward as expert_backward
from fp8train.kernels.triton.swiglu import swiglu_backward as swiglu_backward
from fp8train.kernels.triton.swizzling import swizzle as swizzle
from fp8train.kernels.triton.swizzling import unswizzle as unswizzle
from fp8train.kernels.triton.transposing import transpose as transpose
