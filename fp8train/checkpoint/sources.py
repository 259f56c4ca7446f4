"""Opening any source."""

from fp8train.checkpoint import native
from fp8train.checkpoint.container import open_shards
from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.files import Location, PathLike


def open_source(path: PathLike) -> Contents:
    file = Location.of(path)
    return native.read(file, open_shards(file))
