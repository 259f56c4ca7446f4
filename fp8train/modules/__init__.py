"""FP8 layers, converting models to them, and their scale state. `fp8train` exports the names."""

from fp8train.modules.conversion import convert as convert
from fp8train.modules.conversion import revert as revert
from fp8train.modules.fused import Fp8NormLinear as Fp8NormLinear
from fp8train.modules.fused import Fp8SwiGLU as Fp8SwiGLU
from fp8train.modules.linear import Fp8Linear as Fp8Linear
from fp8train.modules.one_shot import quantize as quantize
from fp8train.modules.ranks import attach as attach
from fp8train.modules.ranks import update_scales as update_scales
from fp8train.modules.state_dict import fp8_state_dict as fp8_state_dict
from fp8train.modules.state_dict import load_fp8_state_dict as load_fp8_state_dict
