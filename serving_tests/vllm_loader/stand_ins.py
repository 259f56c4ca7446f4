"""What vLLM's wheel lacks on a CPU, in plain torch. Importing this module patches vLLM."""

import torch
import torch.nn.functional as F
import vllm._custom_ops
import vllm.model_executor.layers.utils
import vllm.model_executor.models.registry
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4,
    compressed_tensors_moe_w8a8_fp8,
    compressed_tensors_moe_w8a8_mxfp8,
)
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4
from vllm.model_executor.layers.quantization.utils.mxfp8_utils import dequant_mxfp8_to_bf16
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.platforms import PlatformEnum

from serving_tests.vllm_loader.oracle import spread


def dequantize(data, scales, block=None, global_scale=None):
    """A matrix `[out, in]` as vLLM holds it, in fp32."""
    if data.dtype == torch.uint8:
        return nvfp4.dequantize_to_dtype(data, scales, global_scale, torch.float32, swizzle=False)
    if scales is None:
        return data.float()
    if scales.dtype == torch.uint8:
        return dequant_mxfp8_to_bf16(data, scales).float()
    return data.float() * (spread(scales, block, data.shape) if block else scales.reshape(-1, 1))


class BlockGemm(linear.Fp8BlockScaledMMLinearKernel):
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def apply_block_scaled_mm(self, A, B, As, Bs):
        return dequantize(A, As, (1, 128)) @ dequantize(B, Bs, (128, 128)).T


class RowGemm(linear.ChannelWiseTorchFP8ScaledMMLinearKernel):
    """vLLM's fallback kernel, which on its own fails on a static input scale."""

    def apply_scaled_mm(self, *, A, As, **rest):
        return super().apply_scaled_mm(A=A, As=As.expand(len(A), 1), **rest)


class Experts(CPUUnquantizedExperts):
    """An expert kernel for every scheme, which knows only what vLLM tells its own kernels."""

    def process_weights_after_loading(self, layer):
        pass

    def matrix(self, stacked, expert, second):
        config = self.quant_config
        scales = config.w2_scale if second else config.w1_scale
        alphas = config.g2_alphas if second else config.g1_alphas
        scale, alpha = (None if t is None else t[expert] for t in (scales, alphas))
        return dequantize(stacked[expert], scale, config.block_shape, alpha)

    def _round(self, x, second):
        config = self.quant_config
        if config.quant_dtype == "nvfp4":
            gain = config.a2_gscale if second else config.a1_gscale
            return nvfp4.ref_nvfp4_quant_dequant(x, gain, block_size=16)
        if config.quant_dtype != torch.float8_e4m3fn:
            return x
        static = config.a2_scale if second else config.a1_scale
        block = config.block_shape and GroupShape(1, config.block_shape[1])
        group = block or (GroupShape.PER_TOKEN if config.per_act_token_quant else None)
        quantizer = QuantFP8(static is not None, group or GroupShape.PER_TENSOR, use_ue8m0=False)
        return dequantize(*quantizer.forward_native(x, static), block)

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
        x, total = self._round(hidden_states.float(), False), 0
        for expert in range(len(w1)):
            gate, up = (x @ self.matrix(w1, expert, False).T).chunk(2, -1)
            out = self._round(F.silu(gate) * up, True) @ self.matrix(w2, expert, True).T
            total += out * (topk_weights * (topk_ids == expert)).sum(1, keepdim=True)
        output.copy_(total)


def _experts_as(backend):
    return lambda *_, **__: (backend, Experts)


def _plain_gemm(layer, remove_weight):
    layer.cpu_linear = F.linear


def _static_cast(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


CPU = PlatformEnum.CPU
linear._POSSIBLE_FP8_KERNELS[CPU] = [linear.PerTensorTorchFP8ScaledMMLinearKernel, RowGemm]
linear._POSSIBLE_FP8_BLOCK_KERNELS[CPU] = [BlockGemm]
linear._POSSIBLE_MXFP8_KERNELS[CPU] = [linear.EmulationMxfp8LinearKernel]
linear._POSSIBLE_NVFP4_KERNELS[CPU] = [linear.EmulationNvFp4LinearKernel]
vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm = _plain_gemm
vllm._custom_ops.scaled_fp8_quant = _static_cast

# These backends take weights as they are stored, with no shuffle.
fp8.select_fp8_moe_backend = _experts_as(Fp8MoeBackend.TRITON)
compressed_tensors_moe_w8a8_fp8.select_fp8_moe_backend = _experts_as(Fp8MoeBackend.TRITON)
compressed_tensors_moe_w8a8_mxfp8.select_mxfp8_moe_backend = _experts_as(Fp8MoeBackend.EMULATION)
compressed_tensors_moe_w4a4_nvfp4.select_nvfp4_moe_backend = _experts_as(NvFp4MoeBackend.EMULATION)
unquantized_fused_moe_method.select_unquantized_moe_backend = _experts_as(UnquantizedMoeBackend.CPU)

# vLLM would start a process to inspect each architecture.
vllm.model_executor.models.registry._run_in_subprocess = lambda inspect: inspect()
