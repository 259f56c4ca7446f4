"""Reading text files as editors save them."""

import codecs
import os
import warnings
from pathlib import Path

# UTF-32's marks come first: one of them starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# From the stand-ins that "surrogateescape" leaves for stray bytes.
_WINDOWS_1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)
}


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """The file's text, with no byte-order mark and with "\\n" line ends. `what` names its role."""
    label = f"{what} {os.fspath(path)!r}"
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise type(error)(f"cannot read {label}: {error.strerror}") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data:
        raise ValueError(
            f"{label} holds zero bytes, so it is binary, or UTF-16 with no byte-order mark; "
            "save it as UTF-8 text"
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8-sig":
            raise ValueError(f"{label} is damaged {encoding.upper()}: {error.reason}") from None
        line = error.object.count(b"\n", 0, error.start) + 1
        warnings.warn(
            f"{label} is not UTF-8 at line {line}; such bytes are read as Windows-1252. "
            "If that is wrong, save the file as UTF-8.",
            stacklevel=2,
        )
        text = data.decode(encoding, "surrogateescape").translate(_WINDOWS_1252)
    return text.replace("\r\n", "\n").replace("\r", "\n")
