"""Saves beside other saves and beside loads, and saves through links.

No test depends on timing: the other party acts from within a call that the first one makes.
"""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from fp8train import checkpoint
from fp8train.callback.lightning import fp8_files
from fp8train.checkpoint import loading
from fp8train.checkpoint.huggingface import folder
from fp8train.checkpoint.importing import import_checkpoint
from fp8train.checkpoint.sources import open_source
from fp8train.checkpoint.storage import paths, safetensors_io
from fp8train.checkpoint.storage.paths import Location
from fp8train.checkpoint.training import training_state
from tests.checkpoint.helpers import mlp, snapshot, trained, trained_llama
from tests.support import assert_same_bits, assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")

WHOLE, SHARDED = 10**6, 6000
SIZES = [(first, second) for first in (WHOLE, SHARDED) for second in (WHOLE, SHARDED)]


@pytest.fixture(params=["local", "remote"])
def path(request, tmp_path):
    return f"{'memory:/' if request.param == 'remote' else ''}{tmp_path}/m.safetensors"


@pytest.fixture
def models():
    return trained("rowwise"), trained("rowwise")


def stored(model):
    checkpoint.save(model, "memory://stored/m.safetensors")
    return checkpoint.load_dequantized("memory://stored/m.safetensors")


def before_call(monkeypatch, owner, name, action, number=1):
    """Run `action` once, before that call of `owner.name`. Returns a list that notes it."""
    original, calls, done = getattr(owner, name), [], []

    def wrapper(*args, **kwargs):
        calls.append(args)
        if len(calls) == number:
            done.append(action())
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)
    return done


@contextlib.contextmanager
def overtaking(monkeypatch, job, number):
    """Before that rename, run `job` in a thread until it ends or has to wait for its turn."""
    stopped, locked = threading.Event(), paths._locked

    def noting(path, wait=True):
        if path.endswith(".fp8train.lock"):
            try:
                with filelock.FileLock(path, blocking=False):
                    pass
            except filelock.Timeout:
                stopped.set()
        return locked(path, wait)

    def start():
        future = pool.submit(job)
        future.add_done_callback(lambda _: stopped.set())
        stopped.wait()
        return future

    monkeypatch.setattr(paths, "_locked", noting)
    with ThreadPoolExecutor(1) as pool:
        yield before_call(monkeypatch, os, "replace", start, number)


@pytest.mark.parametrize(("first", "second"), SIZES)
def test_of_two_savers_the_later_leaves_its_whole_file(
    first, second, models, tmp_path, monkeypatch
):
    path, alone = tmp_path / "m.safetensors", tmp_path / "alone" / "m.safetensors"
    checkpoint.save(models[1], alone, shard_size=second)

    def other():
        checkpoint.save(models[1], path, shard_size=second)

    with overtaking(monkeypatch, other, 1 if first == WHOLE else 3) as started:
        checkpoint.save(models[0], path, shard_size=first)
    started[0].result()
    assert sorted(os.listdir(tmp_path)) == ["alone", *sorted(os.listdir(alone.parent))]
    assert_same_state(checkpoint.load_dequantized(path), checkpoint.load_dequantized(alone))


@pytest.mark.parametrize(("first", "second"), SIZES)
def test_a_save_within_another_shares_no_transaction(first, second, models, path, monkeypatch):
    expected = stored(models[0])

    def other():
        checkpoint.save(models[1], path, shard_size=second)

    done = before_call(monkeypatch, safetensors_io, "canonical", other, 1 if first == WHOLE else 2)
    checkpoint.save(models[0], path, shard_size=first)
    assert done
    assert_same_state(checkpoint.load_dequantized(path), expected)


def test_a_remote_save_spares_shards_that_await_their_index(models, tmp_path, monkeypatch):
    """Another process has uploaded its shards, and uploads its index after our save."""
    checkpoint.save(models[1], tmp_path / "m.safetensors", shard_size=SHARDED)
    fs, path = MemoryFileSystem(), f"memory:/{tmp_path}/m.safetensors"

    def upload(pattern):
        fs.pipe({str(file): file.read_bytes() for file in tmp_path.glob(pattern)})

    before_call(monkeypatch, safetensors_io, "canonical", lambda: upload("m-*"))
    checkpoint.save(models[0], path, shard_size=SHARDED)
    upload("*.json")
    assert_same_state(checkpoint.load_dequantized(path), stored(models[1]))


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize("other", ["export", "load"])
def test_an_export_is_never_seen_or_replaced_in_part(other, number, tmp_path, monkeypatch):
    first, second = trained_llama("rowwise"), trained_llama("mxfp8")
    out, options = tmp_path / "out", {"force": True, "shard_size": 10**5}
    checkpoint.export(second if other == "export" else first, tmp_path / "expected")
    checkpoint.export(second, out, **options)

    def job():
        if other == "export":
            checkpoint.export(second, out, **options)
        return checkpoint.load_dequantized(out)

    with overtaking(monkeypatch, job, number) as started:
        checkpoint.export(first, out, **options)
    for found in (started[0].result(), checkpoint.load_dequantized(out)):
        assert_same_state(found, checkpoint.load_dequantized(tmp_path / "expected"))


@pytest.mark.parametrize(("old", "new"), SIZES)
def test_a_load_that_has_opened_the_file_reads_the_old_one(old, new, models, path, monkeypatch):
    expected = stored(models[0])
    checkpoint.save(models[0], path, shard_size=old)
    contents = open_source(path)
    done = before_call(
        monkeypatch, loading, "_values", lambda: checkpoint.save(models[1], path, shard_size=new), 2
    )
    checkpoint.load(target := mlp(), path)
    assert done and contents.verify() == 8
    assert_same_state(snapshot(target), expected)


@pytest.mark.parametrize(("old", "new"), SIZES)
def test_a_load_that_is_opening_the_file_reads_the_new_one(old, new, models, path, monkeypatch):
    expected = stored(models[1])
    checkpoint.save(models[0], path, shard_size=old)

    def save():
        checkpoint.save(models[1], path, shard_size=new)

    before_call(monkeypatch, safetensors_io, "open_shard", save, 1 if old == WHOLE else 2)
    assert_same_state(checkpoint.load_dequantized(path), expected)


def test_a_training_file_is_read_whole_during_a_save(path, monkeypatch):
    def write(value):
        training_state.write({key: torch.full((3,), value) for key in "ab"}, Location.of(path))

    write(1)
    done = before_call(monkeypatch, safetensors_io.Stored, "read", lambda: write(2), 2)
    assert [v.tolist() for v in training_state.read(Location.of(path)).values()] == [[1] * 3] * 2
    assert done


def test_a_folders_config_belongs_to_the_weights_that_are_read(tmp_path, monkeypatch):
    source, newer = tmp_path / "in", trained_llama("rowwise")
    checkpoint.export(trained_llama("rowwise"), source)
    newer.config.rms_norm_eps = 0.5
    before_call(
        monkeypatch, folder, "base_in", lambda: checkpoint.export(newer, source, force=True)
    )
    checkpoint.export(source, tmp_path / "out")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()


def test_a_file_that_never_stands_still_is_given_up(tmp_path):
    def grow():
        with open(tmp_path / "m", "ab") as file:
            file.write(b"x")

    with pytest.raises(OSError, match="m was replaced during each of 100 attempts"):
        paths.between_saves(Location.of(tmp_path / "m"), grow)


@pytest.mark.parametrize(("first", "second"), SIZES)
def test_a_save_through_a_link_writes_its_target(first, second, models, tmp_path):
    link, target = tmp_path / "link.safetensors", tmp_path / "disk" / "m.safetensors"
    link.symlink_to("disk/m.safetensors")
    for model, size in zip(models, (first, second), strict=True):
        checkpoint.save(model, link, shard_size=size)
        assert link.is_symlink() and sorted(os.listdir(tmp_path)) == ["disk", link.name]
        assert len(os.listdir(target.parent)) == (1 if size == WHOLE else 4)
        for path in (link, target):
            assert_same_state(checkpoint.load_dequantized(path), stored(model))


def test_training_files_imports_and_exports_write_through_links(tmp_path):
    for name in ("state", "folder", "file", "config"):
        (tmp_path / name).symlink_to(
            "real-folder/config.json" if name == "config" else f"real-{name}"
        )
    training_state.write({"step": 3}, Location.of(tmp_path / "state"))
    assert training_state.read(Location.of(tmp_path / "real-state")) == {"step": 3}
    checkpoint.export(trained_llama("rowwise"), tmp_path / "folder")
    import_checkpoint(tmp_path / "real-folder", tmp_path / "file", shard_size=10**5)
    assert (tmp_path / "real-file.index.json").exists()
    with pytest.raises(FileExistsError):
        import_checkpoint(tmp_path / "real-folder", tmp_path / "file")
    with pytest.raises(ValueError, match="is the source, or part of it"):
        import_checkpoint(tmp_path / "real-folder", tmp_path / "config", force=True)


def test_an_export_over_a_hub_snapshot_leaves_its_blobs(tmp_path):
    blobs, out = tmp_path / "blobs", tmp_path / "snapshot"
    checkpoint.export(trained_llama("rowwise"), blobs, shard_size=10**5)
    before = {file: file.read_bytes() for file in blobs.iterdir()}
    out.mkdir()
    for file in before:
        (out / file.name).symlink_to(file)
    assert_same_state(checkpoint.load_dequantized(out), checkpoint.load_dequantized(blobs))
    checkpoint.export(trained_llama("mxfp8"), out, force=True)
    assert {file: file.read_bytes() for file in blobs.iterdir()} == before
    assert not any(file.is_symlink() for file in out.iterdir())


@pytest.mark.parametrize("symlinks", [True, False])
@pytest.mark.parametrize(("first", "second"), SIZES)
def test_a_link_moves_in_one_step(first, second, symlinks, models, tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError

    def bias():
        return checkpoint.load_dequantized(tmp_path / "last.fp8.safetensors")["0.bias"]

    if not symlinks:
        monkeypatch.setattr(os, "symlink", refuse)
    for name, model, size in zip("ab", models, (first, second), strict=True):
        checkpoint.save(model, tmp_path / f"{name}.fp8.safetensors", shard_size=size)
    fp8_files.link(f"{tmp_path}/a.ckpt", f"{tmp_path}/last.ckpt")
    seen = before_call(monkeypatch, os, "replace", bias)
    fp8_files.link(f"{tmp_path}/b.ckpt", f"{tmp_path}/last.ckpt")
    assert_same_bits(seen[0], models[0][0].bias)
    assert_same_bits(bias(), models[1][0].bias)
    assert len(list(tmp_path.glob("last*"))) == 1


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_caching_url_gives_what_was_saved_last(cache, tmp_path):
    url = f"{cache}::memory://{tmp_path.name}/m.safetensors"
    for value in range(3):
        layer = torch.nn.Linear(2, 2)
        torch.nn.init.constant_(layer.bias, value)
        checkpoint.save(layer, url)
        assert checkpoint.load_dequantized(url)["bias"].tolist() == [value] * 2


def test_other_users_may_take_a_folders_lock(tmp_path):
    with paths._turn(paths.Location.of(tmp_path)):
        assert [lock.stat().st_mode & 0o666 for lock in tmp_path.iterdir()] == [0o666]
