"""Sibling layers that are fed the same tensor, and so can cast and save it once."""

from collections.abc import Iterator, Mapping

from fp8train.modules.linear import Fp8Linear

_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)
# There, keys and values come from another sequence than the queries.
_CROSS_ATTENTION = ("cross", "encoder_attn")


def share_input(layers: list[Fp8Linear]) -> None:
    """Give the layers one input caster. A member that is fed another tensor casts that one."""
    caster = layers[0]._casters["input"]
    caster.members = len(layers)
    for layer in layers:
        layer._casters["input"] = caster


def find_groups(layers: Mapping[str, Fp8Linear]) -> Iterator[list[str]]:
    """The names of siblings with a known role, and with equal width, recipe and backend."""
    found: dict[tuple[object, ...], list[str]] = {}
    for name, layer in layers.items():
        parent, _, child = name.removesuffix(".base_layer").rpartition(".")
        for siblings in _SIBLINGS:
            crossed = len(siblings) == 3 and any(word in parent for word in _CROSS_ATTENTION)
            if child in siblings[crossed:]:
                key = (parent, siblings, layer.in_features, layer.recipe, layer.backend)
                found.setdefault(key, []).append(name)
    return (names for names in found.values() if len(names) > 1)
