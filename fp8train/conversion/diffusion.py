"""What we know of diffusers' models. No rule here applies outside a module of that library."""

import re
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

TIMESTEP = "timestep embedding, which sees one row per sample"
MODULATION = "modulation, which sees one row per sample"
FINAL = "final projection, whose error goes straight into the prediction"
REASONS = (TIMESTEP, MODULATION, FINAL)

SIBLINGS = (("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj"))
# Each of these tables is matched against the modules above a layer, and the layer itself.
_TIMESTEP_CLASSES = re.compile(r"Timestep(Embedding|Embedder)$")
_TIMESTEP_NAMES = {"time_text_embed", "time_proj", "time_emb_proj", "t_embedder"}
_MODULATION_NAMES = {"img_mod", "txt_mod", "adaLN_modulation", "proj_out_1"}
# The `linear` or `linear_1` of such a class makes shifts, scales or gates.
_MODULATION_CLASSES = re.compile(r"Ada\w*Norm|Norm(Zero|Continuous)|Modulation$|PreFinalBlock$")
_FINAL_NAMES = {"proj_out", "proj_out_2"}


def default_skips(names: Iterable[str], modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """The reason, for each of these layers that is better left in high precision."""
    paths = {name: list(_path(name, modules)) for name in names}
    skips = {name: reason for name, path in paths.items() if (reason := _per_sample(path))}
    # The outermost modules of diffusers that take a timestep. A U-Net has further models within.
    denoisers = {paths[name][0][1] for name in skips}
    for name, path in paths.items():
        if len(path) == 2 and path[1][0] in _FINAL_NAMES:
            owner = path[0][1]
            if owner in denoisers and "ModelMixin" in _classes(owner):
                skips[name] = FINAL
    return skips


def is_from_diffusers(module: nn.Module) -> bool:
    return bool(_classes(module))


def is_cross_attention(name: str, module: nn.Module) -> bool:
    """Most attention classes say so. For the others, go by diffusers' names."""
    own = name.rpartition(".")[2]
    return bool(getattr(module, "is_cross_attention", own.endswith("attn2") or "_to_" in own))


def _classes(module: nn.Module) -> list[str]:
    """The names of the module's classes that diffusers defines, less mixins such as its loaders."""
    own = (cls for cls in type(module).__mro__ if issubclass(cls, nn.Module))
    return [cls.__name__ for cls in own if cls.__module__.startswith("diffusers.")]


def _path(name: str, modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each name and module, from the outermost one of diffusers, if any, down to the layer."""
    parts, inside = name.removesuffix(".base_layer").split("."), False
    for depth in range(len(parts) + 1):
        module = modules[".".join(parts[:depth])]
        if inside := inside or is_from_diffusers(module):
            yield parts[depth - 1] if depth else "", module


def _per_sample(path: list[tuple[str, nn.Module]]) -> str:
    if len(path) < 2:
        return ""
    names = [name for name, _ in path[1:]]
    if names[-1] in ("linear", "linear_1") and any(
        map(_MODULATION_CLASSES.search, _classes(path[-2][1]))
    ):
        return MODULATION
    classes = (cls for _, module in path for cls in _classes(module))
    if not _TIMESTEP_NAMES.isdisjoint(names) or any(map(_TIMESTEP_CLASSES.search, classes)):
        return TIMESTEP
    return "" if _MODULATION_NAMES.isdisjoint(names) else MODULATION
