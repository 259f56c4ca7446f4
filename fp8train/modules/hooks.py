"""Whether anything expects to see a module called, so that it may not be skipped or repeated."""

from torch import nn
from torch.nn.modules import module as all_modules


def is_hooked(module: nn.Module) -> bool:
    """By sharding, offloading or a probe, for instance."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
    )


def all_are_hooked() -> bool:
    return bool(
        all_modules._global_forward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_backward_pre_hooks
        or all_modules._global_backward_hooks
    )
