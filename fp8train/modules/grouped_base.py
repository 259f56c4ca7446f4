"""What FP8 modules with stacked weights share: state for each group, and one projection."""

import torch
from torch import Tensor

from fp8train.kernels.routing import Rows
from fp8train.modules.base import Fp8Module, Weight
from fp8train.modules.grouped_function import GroupedCall, GroupedFunction
from fp8train.modules.grouped_operands import input_operand, weight_operand
from fp8train.modules.inputs import output_dtype
from fp8train.scaling.grouped_caster import GroupedCaster
from fp8train.scaling.scaled_module import join


class GroupedModule(Fp8Module):
    """An `Fp8Module` whose weights are `[groups, out, in]`, or their transposes."""

    # The parameters whose outputs are weighted, or whose inputs pass a gate.
    _weighted: tuple[str, ...] = ()

    def _new_caster(self, weight: Weight, role: str, device: torch.device) -> GroupedCaster:
        weighted = role == "input" and weight.parameter in self._weighted
        stream, number = self._stream(weight), weight.shape[0]
        return GroupedCaster(self._recipe, role, self._backend, device, stream, number, weighted)

    def _project(
        self,
        parameter: str,
        weight: Tensor,
        bias: Tensor | None,
        x: Tensor,
        source: Rows,
        result: Rows,
        gated: bool = False,
        factors: Tensor | None = None,
    ) -> Tensor:
        """`GroupedFunction`, with `weight` as this rank's `[groups, out, in]` of `parameter`."""
        name = "" if parameter == "weight" else parameter
        x_caster, w_caster, grad_caster = (
            self._grouped_caster(join(name, role)) for role in ("input", "weight", "grad")
        )
        dtype = output_dtype(self, x[:, : x.shape[1] // 2] if gated else x, weight, bias)
        self._begin_call(x, grad_caster)
        gemms, training, differentiable = self._gemms, self.training, torch.is_grad_enabled()
        if training and weight.shape[0] != w_caster.number:
            self._check_placed(weight.shape[0], w_caster)
        through = x.requires_grad or (factors is not None and factors.requires_grad)
        need_x, need_w = differentiable and through, differentiable and weight.requires_grad

        transposed = need_w and gemms.grad_weight.quantized and parameter not in self._weighted
        qx = input_operand(x_caster, gemms, x, source.groups, gated, transposed, training)
        caches = self._recipe.cache_weight and training
        cached = self._parameters.get(parameter) if caches else None
        recompute = need_x and self._recomputes_weight()
        qw = weight_operand(
            w_caster, gemms, weight, source.groups, need_x, training, recompute, cached
        )
        call = GroupedCall(gemms, x_caster, grad_caster, training, dtype, weight.shape[1], gated)
        return GroupedFunction.apply(x, weight, bias, factors, qx, qw, source, result, call)

    def _grouped_caster(self, name: str) -> GroupedCaster:
        caster = self._casters[name]
        assert isinstance(caster, GroupedCaster)
        return caster

    def _place(self, first: int, held: int) -> None:
        """This rank holds `held` groups, from `first` on."""
        for caster in map(self._grouped_caster, self._casters):
            # A compiled call that is checkpointed may not write, even the same values.
            if (caster.first, caster.held) != (first, held):
                caster.first, caster.held = first, held

    def _check_placed(self, held: int, caster: GroupedCaster) -> None:
        if caster.slot is not None and held != caster.held:
            raise ValueError(
                f"{self._label()} has scales for {caster.number} experts, but weights for {held}. "
                "After sharding it, call attach(model, optimizer) or convert again; after resizing "
                "it, call revert and convert again"
            )
