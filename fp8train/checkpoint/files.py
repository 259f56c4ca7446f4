"""Local and remote paths, and putting files in place all at once or not at all."""

import contextlib
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import filelock
import fsspec
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]
Put = Callable[[str, Iterable[Any]], None]  # a file's name, and its bytes in pieces

SUFFIX = ".safetensors"
INDEX = ".index.json"

_SCRATCH = re.compile(r"(\.fp8train-[0-9a-f]{32})\.(?:lock|tmp)")


@dataclass(frozen=True)
class Location:
    """A path on any file system that fsspec knows."""

    fs: fsspec.AbstractFileSystem
    path: str

    @staticmethod
    def of(path: "PathLike | Location") -> "Location":
        if isinstance(path, Location):
            return path
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"expected a path, got {type(path).__name__}")
        text = os.fspath(path)
        if not text:
            raise ValueError("expected a path, got an empty string")
        if "://" not in text:  # fsspec would read "a::b" as a chain of file systems
            local = LocalFileSystem()
            return Location(local, local._strip_protocol(text))
        return Location(*fsspec.core.url_to_fs(text))

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(self.fs, posixpath.dirname(self.path))

    @property
    def index(self) -> "Location":
        """Where the index lies if this file is sharded."""
        return Location(self.fs, self.path + INDEX)

    def is_file(self) -> bool:
        return self.fs.isfile(self.path)

    def is_dir(self) -> bool:
        return self.fs.isdir(self.path)

    def names(self) -> list[str]:
        """The names in this folder; none if it does not exist."""
        self.fs.invalidate_cache(self.path)
        if not self.is_dir():
            return []
        if self.is_local:
            return sorted(os.listdir(self.path))
        return sorted(posixpath.basename(p.rstrip("/")) for p in self.fs.ls(self.path, False))

    def read(self) -> bytes:
        return self.fs.cat_file(self.path)

    def is_same(self, other: "Location") -> bool:
        if self.is_local and other.is_local:
            try:
                return os.path.samefile(self.path, other.path)
            except OSError:
                return os.path.realpath(self.path) == os.path.realpath(other.path)
        return str(self).rstrip("/") == str(other).rstrip("/")


def shard_name(file: Location, number: int, count: int, tag: str = "") -> str:
    stem, suffix = _split(file.name)
    return f"{stem}-{number:05d}-of-{count:05d}{'-' if tag else ''}{tag}{suffix}"


def _split(name: str) -> tuple[str, str]:
    """A shard has the suffix only if its file does, or "m" would own those of "m.safetensors"."""
    return name.removesuffix(SUFFIX), SUFFIX if name.endswith(SUFFIX) else ""


def parts(path: PathLike | Location) -> list[Location]:
    """Whatever exists of a file: itself, its index and its shards, in that order."""
    file = Location.of(path)
    stem, suffix = map(re.escape, _split(file.name))
    shard = re.compile(rf"{stem}-\d{{5}}-of-\d{{5}}(-[0-9a-f]{{16}})?{suffix}")
    names = file.parent.names()
    found = [name for name in (file.name, file.index.name) if name in names]
    return [file.parent / name for name in (*found, *filter(shard.fullmatch, names))]


def remove(path: PathLike | Location, keep: Collection[str] = ()) -> None:
    """Delete a file with its index and shards, but for the names in `keep`. None need exist."""
    for part in parts(path):
        if part.name not in keep:
            with contextlib.suppress(FileNotFoundError):
                part.fs.rm_file(part.path)


@contextlib.contextmanager
def staged(folder: Location) -> Iterator[Put]:
    """Write files that appear in `folder`, in the order written, only once all are whole."""
    existed = folder.is_dir()
    folder.fs.makedirs(folder.path, exist_ok=True)
    try:
        with (_staged_locally if folder.is_local else _staged_remotely)(folder) as put:
            yield put
    except BaseException:
        if not existed and folder.is_local:
            with contextlib.suppress(OSError):
                os.rmdir(folder.path)
        raise


@contextlib.contextmanager
def _staged_remotely(folder: Location) -> Iterator[Put]:
    def put(name: str, pieces: Iterable[Any]) -> None:
        with folder.fs.open((folder / name).path, "wb") as file:
            for piece in pieces:
                file.write(piece)

    with folder.fs.transaction:
        yield put


@contextlib.contextmanager
def _staged_locally(folder: Location) -> Iterator[Put]:
    """The scratch folder is locked while its writer lives, so any later save can sweep it up."""
    for stem in {match[1] for name in folder.names() if (match := _SCRATCH.fullmatch(name))}:
        with contextlib.suppress(OSError), _scratch((folder / stem).path, wait=False):
            pass
    names: list[str] = []
    with _scratch((folder / f".fp8train-{uuid.uuid4().hex}").path, wait=True) as scratch:
        os.mkdir(scratch)

        def put(name: str, pieces: Iterable[Any]) -> None:
            try:
                with open(os.path.join(scratch, name), "wb") as file:
                    for piece in pieces:
                        file.write(piece)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                error.filename = error.filename or str(folder / name)
                raise
            names.append(name)

        yield put
        for name in names:
            os.replace(os.path.join(scratch, name), (folder / name).path)
            _sync_folder(folder.path)


@contextlib.contextmanager
def _scratch(stem: str, wait: bool) -> Iterator[str]:
    lock = filelock.FileLock(f"{stem}.lock", blocking=wait)
    try:
        lock.acquire()
    except NotImplementedError as error:  # a file system without locks
        if not wait:
            raise OSError(f"cannot tell whether {stem}.tmp is in use") from error
    try:
        yield f"{stem}.tmp"
    finally:
        shutil.rmtree(f"{stem}.tmp", ignore_errors=True)
        lock.release()
        with contextlib.suppress(OSError):
            os.unlink(f"{stem}.lock")


def _sync_folder(path: str) -> None:
    """Make a rename durable. Windows and some network file systems cannot sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
