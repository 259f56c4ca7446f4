"""Glob patterns on the names of layers."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable

from fp8train.conversion.architectures import is_adapter_name

_WILDCARD = re.compile(r"[*?\[]")


class Matcher:
    """A pattern covers the modules that it matches and, adapters apart, all layers beneath them.

    Names are indexed by their parts, so that a long list of patterns takes linear time.
    """

    def __init__(self, layers: Iterable[str]) -> None:
        self._layers = list(layers)
        self._beneath: dict[str, list[str]] = defaultdict(list)
        for name in self._layers:
            parts = name.split(".")
            first = next((i for i, part in enumerate(parts) if is_adapter_name(part)), 0)
            for end in range(first, len(parts)):
                self._beneath[".".join(parts[: end + 1])].append(name)
            # PEFT puts levels between experts and their weights.
            plain = re.sub(r"\.base_layer(?=\.)", "", name)
            if plain != name and not any(map(is_adapter_name, parts)):
                self._beneath[plain].append(name)
        self._with_part: dict[str, list[str]] = defaultdict(list)
        for module in self._beneath:
            for part in set(module.split(".")):
                self._with_part[part].append(module)

    def narrowest(self, option: str, patterns: Iterable[str]) -> dict[str, tuple[int, str]]:
        """For each covered layer: how many layers its narrowest pattern covers, and the pattern."""
        best: dict[str, tuple[int, str]] = {}
        for pattern in patterns:
            if not (names := self._covered(pattern)):
                wider = f"*.{pattern}"
                raise ValueError(
                    f"{option} pattern {pattern!r} matches no linear layer. Patterns match whole "
                    f"qualified names, such as {', '.join(map(repr, self._layers[:4]))}"
                    + (f"; did you mean {wider!r}?" if self._covered(wider) else "")
                )
            for name in names:
                if name not in best or len(names) <= best[name][0]:
                    best[name] = len(names), pattern
        return best

    def _covered(self, pattern: str) -> set[str]:
        if not _WILDCARD.search(pattern):
            return set(self._beneath.get(pattern, ()))
        # From the first "[" to the last "]", a dot may be no separator.
        parts = re.sub(r"(?s)\[.*\]", "*", pattern).split(".")
        literal = [self._with_part.get(part, []) for part in parts if not _WILDCARD.search(part)]
        modules = min(literal, key=len) if literal else self._beneath
        matched = (module for module in modules if fnmatch.fnmatchcase(module, pattern))
        return {name for module in matched for name in self._beneath[module]}
