"""The optimizer: its options, its step, and loading its state."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim.optimizer import Optimizer, ParamsT

from fp8train.dtensors import local_part
from fp8train.kernels import backends
from fp8train.kernels.adamw_tensors import AdamWTensors
from fp8train.kernels.interface import Backend
from fp8train.optim import refusals, state
from fp8train.optim.layout import CODES, MOMENTS, WEIGHT_PARTS, Layout, layout_of
from fp8train.optim.rates import rates_for
from fp8train.pickling import pickled_as

Group = dict[str, Any]

_OWN_OPTIONS = ("correction", "seed")
# These choose among torch's implementations. They are kept for the AdamW that takes the state back.
_PASSED_ON = ("foreach", "fused", "capturable")
# `refusals` leaves these no effect.
_RULED_OUT = ("amsgrad", "differentiable", "decoupled_weight_decay")


@pickled_as("Fp8AdamW")
class Fp8AdamW(Optimizer):
    """`torch.optim.AdamW` with one byte for each moment, and one more for a bf16 weight.

    It takes any model, converted or not, and AdamW's arguments. `foreach`, `fused` and `capturable`
    change nothing: a step is always fused, and never waits for the GPU.

    Args:
        correction: Keep eight more bits of each bf16 weight, in place of an fp32 master copy.
            Without them the weight itself is rounded stochastically. A group may set its own.
        seed: Keys the stochastic rounding, which uses none of torch's generators. Replicas must
            have the same one. A group may set its own.
        backend: As for `convert`.

    Raises:
        ValueError: For AMSGrad, `differentiable`, or an option that is out of range.
        TypeError: For a complex parameter; in `step`, for a sparse gradient.

    Example:
        >>> model = torch.nn.Linear(256, 256, dtype=torch.bfloat16)
        >>> optimizer = fp8train.optim.Fp8AdamW(model.parameters(), lr=3e-4)
        >>> model(torch.randn(8, 256, dtype=torch.bfloat16)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        correction: bool = True,
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"maximize": maximize, "correction": correction, "seed": seed}
        defaults |= {"foreach": foreach, "fused": fused, "capturable": capturable}
        refusals.check_options({**defaults, "amsgrad": amsgrad, "differentiable": differentiable})
        self._backend = backends.check_name(backend)
        self._layouts: dict[Tensor, tuple[object, Layout]] = {}
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_backend": self._backend, "_layouts": {}}

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            refusals.check_options(param_group)
            refusals.check_parameters(param_group["params"])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Bad input leaves all of them as they were."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch._disable_dynamo
    @torch.no_grad()
    def _step(self) -> None:
        calls: dict[object, list[tuple[Tensor, Group, AdamWTensors]]] = defaultdict(list)
        idle = []
        for index, group, parameter in _numbered(self.param_groups):
            if parameter.grad is not None:
                tensors = self._tensors(index, group, parameter)
                if _has_values(tensors.weight):
                    calls[tensors.kind()].append((parameter, group, tensors))
                else:
                    idle.append(self.state[parameter]["step"])
        chosen = [self._backend_for(batch[0][2].weight) for batch in calls.values()]
        for batch, backend in zip(calls.values(), chosen, strict=True):
            parameters, groups, updated = zip(*batch, strict=True)
            counts = [self.state[parameter]["step"] for parameter in parameters]
            steps = torch.stack(counts) + 1
            wide = torch.promote_types(parameters[0].dtype, torch.float32)
            backend.adamw(updated, steps, rates_for(groups, steps).to(wide))
            torch._foreach_add_(counts, 1)
            for weight, tensors in zip(map(local_part, parameters), updated, strict=True):
                if not weight.is_contiguous():
                    weight.copy_(tensors.weight)
            torch.autograd.graph.increment_version(parameters)
        for count in idle:
            count.add_(1)

    def _backend_for(self, weight: Tensor) -> Backend:
        name = "reference" if weight.dtype == torch.float64 else self._backend
        return backends.resolve(name, weight.device)

    def _tensors(self, index: int, group: Group, parameter: Tensor) -> AdamWTensors:
        grad = refusals.local_gradient(parameter)
        layout, own = self._layout(parameter, group), self.state[parameter]
        if not state.fits(own, parameter, layout):
            own = self.state[parameter] = self._fitted(own, index, parameter, group)
        names = CODES if layout.coded else (*MOMENTS, "", "")
        parts: list[Any] = [
            local_part(own[name]) if name in layout.parts else None
            for name in (*names, *WEIGHT_PARTS)
        ]
        weight, rest = local_part(parameter), (layout.cols, _salt(group, index), layout.positions)
        return AdamWTensors._make((weight.contiguous(), grad.contiguous(), *parts, *rest))

    def _layout(self, parameter: Tensor, group: Group) -> Layout:
        sharding = getattr(parameter, "placements", None), local_part(parameter).shape
        key = parameter.shape, parameter.dtype, sharding, group["correction"]
        known = self._layouts.get(parameter)
        if known is None or known[0] != key:
            refusals.check_parameters([parameter])
            known = self._layouts[parameter] = key, layout_of(parameter, group["correction"])
            if obstacle := known[1].obstacle:
                message = f"Fp8AdamW keeps fp32 state for some large parameters: {obstacle}."
                warnings.warn(message, stacklevel=1)
        return known[1]

    def _fitted(self, saved: Any, index: int, parameter: Tensor, group: Group) -> state.State:
        layout = self._layout(parameter, group)
        try:
            return state.fitted(saved, parameter, layout, _salt(group, index))
        except ValueError as error:
            raise ValueError(f"the state of parameter {index} does not fit: {error}") from None

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this class's state, or `torch.optim.AdamW`'s. Tensors keep their dtypes.

        Raises:
            ValueError: If it is another optimizer's or another model's. Nothing is then loaded.
        """
        loaded: dict[Tensor, state.State] = {}

        # Torch would cast the tensors to their parameter's dtype, so they go round it. The user's
        # hooks run before the first of these, and after the second.
        def take(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            refusals.check_sizes(saved["param_groups"], self.param_groups)
            groups = []
            for group, own in zip(saved["param_groups"], self.param_groups, strict=True):
                groups.append({name: own[name] for name in (*_OWN_OPTIONS, *_PASSED_ON)} | group)
                refusals.check_options(groups[-1])
                # A distributed checkpoint is read by key, so a load must not change the keys.
                groups[-1] = _without(groups[-1], [name for name in _RULED_OUT if name not in own])
            pairs = zip(_numbered(groups), _numbered(self.param_groups), strict=True)
            for (index, group, key), (*_rest, parameter) in pairs:
                if one := saved["state"].get(key):
                    refusals.check_delivery(one)
                    loaded[parameter] = self._fitted(one, index, parameter, group)
            return {**saved, "state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def master_weight(self, parameter: Tensor) -> Tensor:
        """A copy of `parameter` in fp32, with the further bits that the optimizer holds for it.

        Raises:
            ValueError: If it is not one of this optimizer's parameters.
        """
        for index, group, member in _numbered(self.param_groups):
            if member is parameter:
                own = self.state.get(parameter, {})
                own = own and self._fitted(own, index, parameter, group)
                return state.master_weight(own, parameter, self._layout(parameter, group))
        raise ValueError("this tensor is not one of the optimizer's parameters")

    def adamw_state_dict(self) -> dict[str, Any]:
        """The state as `torch.optim.AdamW` loads it: fp32 moments, and no corrections."""
        saved = self.state_dict()
        states = {
            key: {"step": own["step"].to("cpu", torch.float32), **state.decoded(own)}
            for key, own in saved["state"].items()
            if own
        }
        groups = [_without(group, _OWN_OPTIONS) for group in saved["param_groups"]]
        return {**saved, "state": states, "param_groups": groups}


def _without(group: Group, names: Sequence[str]) -> Group:
    return {name: value for name, value in group.items() if name not in names}


def _numbered(groups: Sequence[Group]) -> Iterator[tuple[int, Group, Any]]:
    """Each parameter, after its place among all of them and its group."""
    members = ((group, member) for group in groups for member in group["params"])
    return ((index, group, member) for index, (group, member) in enumerate(members))


def _has_values(weight: Tensor) -> bool:
    return weight.numel() > 0 and not weight.is_meta and not isinstance(weight, FakeTensor)


def _salt(group: Group, index: int) -> int:
    return zlib.crc32(b"%d %d" % (group["seed"], index)) >> 1
