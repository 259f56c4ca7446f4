"""Matching saved keys of scale state to a model's, when the two were wrapped differently."""

import re
from collections import defaultdict
from collections.abc import Iterable

# Fabric's level, and that of DDP or DeepSpeed, which is known only at the top or within Fabric's.
_ENGINES = r"_(forward|original)_module\.(module\.)?|^module\."
_ADAPTERS = rf"{_ENGINES}|base_model\.model\.|base_layer\."
# The levels that are left out of both sides' keys, in one attempt after another.
_ATTEMPTS = [
    re.compile(rf"(?<![^.])({levels})")
    for levels in (
        "",
        _ENGINES,
        _ADAPTERS,
        rf"{_ENGINES}|base_model\.",  # PEFT's learned prompts
        rf"{_ADAPTERS}|modules_to_save\.[^.]+\.",  # PEFT's trained copy of a module
        rf"{_ADAPTERS}|original_module\.",  # and the module that it copied
    )
]


def match_keys(saved: Iterable[str], live: Iterable[str]) -> dict[str, list[str]]:
    """The live keys for each saved key. Equal keys come first, and none is matched by a guess.

    A saved key that has no place, or shares it with another, is left out. That of a module which
    gives way to PEFT's trained copy has an empty list.
    """
    unmatched, free, matches = list(saved), list(live), {}
    for levels in _ATTEMPTS:
        places = _by_short_key(free, levels)
        for short, keys in _by_short_key(unmatched, levels).items():
            if len(keys) == 1 and short in places:
                matches[keys[0]] = places.pop(short)
        unmatched = [key for key in unmatched if key not in matches]
        free = [key for keys in places.values() for key in keys]
    copies = _by_short_key((key for key in matches if "modules_to_save." in key), _ATTEMPTS[-2])
    return matches | {key: [] for key in unmatched if _ATTEMPTS[-1].sub("", key) in copies}


def _by_short_key(keys: Iterable[str], levels: re.Pattern[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[levels.sub("", key)].append(key)
    return groups
