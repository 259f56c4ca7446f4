"""Giving each caster of a model its probe, and taking it away again."""

from collections.abc import Iterable, Mapping

from torch import nn

from fp8train.health.grouped_journal import GroupedJournal
from fp8train.health.grouped_probe import GroupedProbe
from fp8train.health.journal import Journal, Track
from fp8train.health.probe import DenseProbe, Probe, new_token
from fp8train.health.worst_expert import Load
from fp8train.modules.base import Weight
from fp8train.recipes.base import ROLES
from fp8train.scaling.caster import Caster
from fp8train.scaling.grouped_caster import GroupedCaster


def attach_probes(weights: Mapping[str, Weight], journal: GroupedJournal) -> list[Track]:
    """Returns what the probes keep track of, in the model's order."""
    users: dict[Caster, tuple[str, list[str]]] = {}
    for name, weight in weights.items():
        for role in ROLES:
            users.setdefault(weight.caster(role), (role, []))[1].append(name)

    # Probes that share a token stay in order under a compiler. Forward and backward must not
    # share one, so each weight, which may be cast in either pass, has a token of its own.
    chains = {"input": new_token(), "grad": new_token()}
    loads: dict[str, Load] = {}
    tracks: list[Track] = []
    for caster, (role, names) in users.items():
        chain = chains[role] if role in chains else new_token()
        probe: DenseProbe | GroupedProbe
        if isinstance(caster, GroupedCaster):
            (name,) = names
            load, own = loads.setdefault(name, Load()), (chain, chains["grad"])
            probe = GroupedProbe(caster, name, weights[name], role, load, journal, own)
        else:
            probe = DenseProbe(caster, names, role, journal, chain)
        caster.observer = probe
        tracks += sorted(probe.tracks, key=lambda track: track.copy != "rowwise")
    return list(dict.fromkeys(tracks))


def detach_probes(layers: Iterable[nn.Module], journal: Journal) -> None:
    for layer in layers:
        for caster in getattr(layer, "_casters", {}).values():
            if isinstance(caster.observer, Probe) and caster.observer.journal is journal:
                caster.observer = None
