"""Local and remote paths; replacing a checkpoint's files, and opening them, as one."""

import contextlib
import os
import posixpath
import re
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import filelock
import fsspec
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]
Put = Callable[[str, "Iterable[Any] | Location"], None]  # a name; its bytes, or a file to link to
Result = TypeVar("Result")

SUFFIX = ".safetensors"
INDEX = ".index.json"

_SCRATCH = re.compile(r"(\.fp8train-[0-9a-f]{32})\.(?:lock|tmp)")
_LOCK = ".fp8train.lock"
_REMOTE_LOCK = threading.RLock()  # object stores have no locks, so only threads take turns there
# The fields of `fs.info` that change when a file is replaced, on one file system or another.
_IDENTITY = ("size", "ino", "mtime", "created", "ETag", "etag", "generation")
_ATTEMPTS = 100
_CHUNK = 1 << 24


@dataclass(frozen=True)
class Location:
    """A path on any file system that fsspec knows."""

    fs: fsspec.AbstractFileSystem
    path: str
    follow: bool = field(default=True, compare=False)  # whether a save writes through a link

    @staticmethod
    def of(path: PathLike) -> "Location":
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

    __fspath__ = __str__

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

    @property
    def target(self) -> "Location":
        """Where this link leads, even if nothing is there. Any other path is its own target."""
        linked = self.follow and self.is_local and os.path.islink(self.path)
        return Location.of(os.path.realpath(self.path)) if linked else self

    def as_alias(self) -> "Location":
        """This path, where a link to a file beside it is replaced and not written through."""
        beside = self.target != self and not os.path.dirname(os.readlink(self.path))
        return Location(self.fs, self.path, follow=not beside)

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

    def chunks(self) -> Iterator[bytes]:
        size = self.fs.size(self.path)
        for start in range(0, size, _CHUNK):
            yield self.fs.cat_file(self.path, start=start, end=min(start + _CHUNK, size))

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


def parts(path: PathLike) -> list[Location]:
    """Whatever exists of a file: itself, its index and its shards, in that order."""
    file = Location.of(path)
    stem, suffix = map(re.escape, _split(file.name))
    shard = re.compile(rf"{stem}-\d{{5}}-of-\d{{5}}(-[0-9a-f]{{16}})?{suffix}")
    names = file.parent.names()
    found = [name for name in (file.name, file.index.name) if name in names]
    return [file.parent / name for name in (*found, *filter(shard.fullmatch, names))]


def remove(path: PathLike) -> None:
    """Delete a file with its index and shards, and a link but not its target. None need exist."""
    file = Location.of(path)
    if file.parent.is_dir():
        with _turn(file.parent):
            _delete(parts(file))


def _delete(files: Iterable[Location]) -> None:
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            file.fs.rm_file(file.path)


@contextlib.contextmanager
def staged(folder: Location, replaces: Collection[str], clear_first: bool = False) -> Iterator[Put]:
    """Write files that appear in `folder`, in the order written, only once all are whole.

    Writers take turns to put their files in place and to delete the other `parts` of the names in
    `replaces`. With `clear_first`, the old parts go before any new file appears. A link within the
    folder is replaced, and its target left alone.
    """
    folder, written = folder.target, list[str]()

    def old_parts() -> list[Location]:
        return [part for name in replaces for part in parts(folder / name)]

    @contextlib.contextmanager
    def swapping() -> Iterator[None]:
        with _turn(folder):
            old = old_parts()
            if clear_first:
                _delete(old)
            yield
            if earlier is not None:
                old = [part for part in old if part.name.removesuffix(INDEX) in replaces] + earlier
            _delete(part for part in old if part.name not in written)

    # With no lock, delete only the shards that exist now: later ones may be another saver's.
    earlier = None if folder.is_local else old_parts()
    existed = folder.is_dir()
    folder.fs.makedirs(folder.path, exist_ok=True)
    stage = _staged_locally if folder.is_local else _staged_remotely
    try:
        yield from stage(folder, written, swapping())
    except BaseException:
        if not existed and folder.is_local:
            with contextlib.suppress(OSError):
                os.rmdir(folder.path)
        raise


def _staged_remotely(folder: Location, written: list[str], swapping: Any) -> Iterator[Put]:
    # A transaction belongs to an instance, and fsspec shares cached instances between threads.
    shared = folder.fs
    fs = type(shared)(*shared.storage_args, **shared.storage_options, skip_instance_cache=True)

    def put(name: str, pieces: Any) -> None:
        with fs.open((folder / name).path, "wb") as file:
            for piece in pieces:
                file.write(piece)
        written.append(name)

    with contextlib.ExitStack() as outer, fs.transaction:
        yield put
        outer.enter_context(swapping)  # it ends after the transaction has committed
    shared.invalidate_cache()
    if hasattr(shared, "clear_cache"):  # simplecache:: and filecache:: keep copies of the old files
        shared.clear_cache()


def _staged_locally(folder: Location, written: list[str], swapping: Any) -> Iterator[Put]:
    """Stage in a hidden folder, after deleting those that killed writers left behind."""
    for stem in {match[1] for name in folder.names() if (match := _SCRATCH.fullmatch(name))}:
        with contextlib.suppress(OSError), _scratch((folder / stem).path, wait=False):
            pass
    with _scratch((folder / f".fp8train-{uuid.uuid4().hex}").path, wait=True) as scratch:
        os.mkdir(scratch)

        def put(name: str, pieces: Iterable[Any] | Location) -> None:
            try:
                _write(os.path.join(scratch, name), pieces)
            except OSError as error:
                error.filename = error.filename or str(folder / name)
                raise
            written.append(name)

        yield put
        with swapping:
            for name in written:
                os.replace(os.path.join(scratch, name), (folder / name).path)
                _sync_folder(folder.path)


def _write(path: str, pieces: Iterable[Any] | Location) -> None:
    if isinstance(pieces, Location):
        try:
            return os.symlink(pieces.name, path)
        except OSError:  # Windows allows links only to administrators
            pieces = pieces.chunks()
    with open(path, "wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _scratch(stem: str, wait: bool) -> Iterator[str]:
    """A folder's path, locked while in use and deleted afterwards."""
    with _locked(f"{stem}.lock", wait):
        try:
            yield f"{stem}.tmp"
        finally:
            shutil.rmtree(f"{stem}.tmp", ignore_errors=True)


def _turn(folder: Location) -> contextlib.AbstractContextManager[Any]:
    return _locked((folder / _LOCK).path) if folder.is_local else _REMOTE_LOCK


@contextlib.contextmanager
def _locked(path: str, wait: bool = True) -> Iterator[None]:
    """Hold a lock that any user may take, and delete its file. Waiters then create a new one."""
    with filelock.FileLock(path, blocking=wait, mode=0o666):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _sync_folder(path: str) -> None:
    """Make a rename durable. Windows and some network file systems cannot sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def between_saves(file: Location, open_it: Callable[[], Result]) -> Result:
    """Call `open_it` again until no save has replaced `file` or its index during the call.

    It holds no lock meanwhile, so a reader needs no right to write and never holds up a save.
    """
    for _ in range(_ATTEMPTS):
        before = _identity(file)
        try:
            result = open_it()
        except Exception:
            if _identity(file) == before:
                raise
        else:
            if _identity(file) == before:
                return result
    raise OSError(f"{file} was replaced during each of {_ATTEMPTS} attempts to open it")


def _identity(file: Location) -> list[Any]:
    def present() -> Iterator[Any]:
        file.fs.invalidate_cache(file.parent.path)
        for part in (file, file.index, file.target.index):
            with contextlib.suppress(OSError):
                yield list(map(part.fs.info(part.path).get, _IDENTITY))

    found = list(present())
    if not found and (not file.is_local or (file.parent / _LOCK).is_file()):
        # An export has deleted the old weights, and is moving the new ones in.
        with contextlib.suppress(OSError), _turn(file.parent):
            return list(present())
    return found or list(present())  # the export may have ended since the first look


@contextlib.contextmanager
def local_path(file: Location) -> Iterator[str]:
    """The file's path, or a temporary copy's. What is opened within stays readable afterwards."""
    if file.is_local:
        yield file.path
        return
    with tempfile.TemporaryDirectory(prefix="fp8train-", ignore_cleanup_errors=True) as folder:
        with open(path := os.path.join(folder, "copy"), "wb") as copy:
            copy.writelines(file.chunks())
        yield path
