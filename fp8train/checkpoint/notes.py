"""What had to change on the way, gathered by cause and reported as warnings."""

import warnings
from collections import defaultdict
from collections.abc import Iterator


class Notes:
    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = defaultdict(dict)

    def __call__(self, text: str, name: str) -> None:
        """`text` happened to the tensor, or the file, `name`."""
        self._names[text][name.removesuffix(".weight")] = None

    def __iter__(self) -> Iterator[str]:
        for text, names in self._names.items():
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            yield f"{', '.join(list(names)[:3])}{more}: {text}"

    def warn(self, stacklevel: int = 2, prefix: str = "") -> None:
        """`stacklevel` counts from the caller."""
        for line in self:
            warnings.warn(prefix + line, stacklevel=stacklevel + 1)
