"""Reading text files as editors save them."""

import codecs
import math
import os
import warnings
from pathlib import Path

import charset_normalizer

# In order of preference. Latin-1 takes the five bytes that Windows-1252 leaves undefined.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_GUESSES = {"cp1252": "Windows-1252", "latin_1": "Latin-1"}


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """The file's text, with no byte-order mark and with "\\n" line ends. `what` names its role."""
    label = f"{what} {os.fspath(path)!r}"
    try:
        data = Path(path).expanduser().read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise type(error)(f"cannot read {label}: {error.strerror}") from None
    # The library scores code and tables as noise, so take the first encoding that decodes.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding))
    if match.encoding not in ("utf_16", "utf_32") and b"\0" in data:
        raise ValueError(
            f"{label} holds zero bytes, so it is binary, or UTF-16 that is damaged or has no "
            "byte-order mark; save it as UTF-8 text"
        )
    if guess := _GUESSES.get(match.encoding):
        warnings.warn(
            f"{label} is not valid UTF-8, so all of it is read as {guess}. "
            "If that is wrong, save the file as UTF-8.",
            stacklevel=2,
        )
    return str(match).replace("\r\n", "\n").replace("\r", "\n")
