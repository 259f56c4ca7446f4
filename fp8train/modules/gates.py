"""What lies between the two projections of transformers' experts, and how it may be run."""

from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fp8train.modules.hooks import all_are_hooked, is_hooked

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


def is_plain_swiglu(experts: Any) -> bool:
    """Whether a cast may compute the gate: transformers' own, with a SiLU that nobody watches."""
    from transformers.activations import SiLUActivation
    from transformers.integrations.moe import _default_apply_gate

    own = "_apply_gate" in experts.__dict__ or type(experts)._apply_gate is not _default_apply_gate
    if own or not experts.has_gate:
        return False
    act = experts.act_fn
    if type(act) is not SiLUActivation and type(act) is not nn.SiLU:
        return act is nn.functional.silu
    return not (is_hooked(act) or all_are_hooked())


def apply_gate(experts: Any, h: Tensor) -> Tensor:
    """Running the gate again in backward spares what each of its steps would save."""
    gate = experts._apply_gate if experts.has_gate else experts.act_fn
    if h.requires_grad and _can_repeat(experts):
        return checkpoint(gate, h, use_reentrant=False)
    return gate(h)


def _can_repeat(experts: Any) -> bool:
    """Hooks, tensors and a replaced method may all be others by the time of backward."""
    if all_are_hooked() or "_apply_gate" in experts.__dict__:
        return False
    for name in (*experts._parameters, *experts._buffers):
        # A frozen module's own buffers are named after its weights, or are private.
        if not name.startswith((*_PROJECTIONS, "_")):
            return False
    for name, child in experts._modules.items():
        if name not in ("post_expert_norm", "parametrizations") and child is not None:
            for part in child.modules():
                stateful = len(part._parameters) + len(part._buffers) > 0
                if stateful or is_hooked(part) or getattr(part, "inplace", False):
                    return False
    return True
