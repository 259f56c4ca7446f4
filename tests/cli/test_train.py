"""`fp8train train` from end to end, on a tiny model."""

import csv
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from safetensors.torch import load_file

from fp8train import checkpoint, quantize
from fp8train.cli import main
from tests.support import RECIPES, assert_same_bits, assert_same_state, relative_error

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TINY = [
    *("model.width=32", "model.depth=1", "model.heads=2", "model.hidden=64", "model.context=16"),
    *("batch_size=4", "val_batches=2", "sample_bytes=2", "steps=6", "lr=1e-2", "accelerator=cpu"),
]
WEIGHT = "model.blocks.0.mlp.down_proj.weight"


@pytest.fixture(autouse=True)
def _in_a_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(capsys):
    def run(*words):
        assert main(["train", *TINY, "--traceback", *map(str, words)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(capsys):
    def run(*words):
        assert main(["train", *TINY, *words]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    return run


def losses(printed):
    trained, reloaded = re.findall(r"^Validation loss .*: +([\d.]+)$", printed, re.MULTILINE)
    return float(trained), float(reloaded)


def metric(out, name):
    rows = csv.DictReader(Path(out, "metrics.csv").read_text().splitlines())
    pairs = [(int(row["step"]), float(row[name])) for row in rows if row[name]]
    assert len(dict(pairs)) == len(pairs), f"{name} repeats a step"
    return dict(pairs)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def saved(out):
    return torch.load(Path(out, "last.ckpt"), weights_only=True)


def run_process(*command, **environment):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=400, env={**os.environ, **environment}
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_config_trains_saves_and_reloads(recipe, train):
    printed = train(ROOT / "configs" / f"{recipe}.yaml")
    trained, reloaded = losses(printed)
    assert trained < 0.85 * math.log(256) and reloaded == pytest.approx(trained, abs=1e-4)
    out = Path("runs", f"{recipe}-1")
    assert f"Reloaded from {out / 'last.fp8.safetensors'}\n\nSample:\n" in printed
    expected = quantize(saved(out)["state_dict"][WEIGHT], recipe)
    stored = load_file(out / "last.fp8.safetensors")[f"{WEIGHT}_scale"]
    assert stored.numel() == expected.compact_scales().numel()
    reread = checkpoint.load_dequantized(out / "last.fp8.safetensors")[WEIGHT]
    assert_same_bits(reread, expected.dequantize())


def test_the_mixture_trains_in_fp8_and_reloads(train, refusal):
    trained, reloaded = losses(train(ROOT / "configs" / "moe.yaml", "out=moe"))
    assert trained < 0.85 * math.log(256) and reloaded == pytest.approx(trained, abs=1e-4)
    stored = load_file("moe/last.fp8.safetensors")[WEIGHT]
    assert (stored.dtype, stored.shape) == (torch.float8_e4m3fn, (8, 32, 64))
    assert "model.top_k must be at most model.experts = 1" in refusal("model.experts=1")


def test_the_baseline_and_fusion_track_the_default(train):
    baseline = losses(train("recipe=none", "out=none"))
    assert sorted(os.listdir("none")) == ["config.yaml", "last.ckpt", "metrics.csv"]
    printed = train("fuse=true", "health_every=3", "out=fused", "val_every=4")
    assert "SwiGLU fused" in printed and "100%" in printed
    assert losses(printed) == pytest.approx(baseline, rel=0.02) and losses(printed) != baseline
    assert list(metric("fused", "train_loss")) == list(range(6))
    assert list(metric("fused", "val_loss")) == [3, 5]
    assert list(metric("fused", "fp8/recast_rate")) == [2, 5]
    assert Path("fused", "fp8_health.jsonl").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off beside a GPU")
def test_the_triton_backend_tracks_the_reference(train, launches, monkeypatch):
    monkeypatch.delenv("FP8TRAIN_SELF_CHECK")
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    # 272 tokens, which the weight gradient sums in two chunks.
    few = (
        "steps=3",
        "val_batches=1",
        "sample_bytes=1",
        "batch_size=17",
        "recipe.promote_every=256",
    )
    reference = losses(train(*few, "backend=reference", "out=reference"))
    assert losses(train(*few, "backend=triton", "out=triton")) == pytest.approx(reference, rel=1e-3)
    assert metric("triton", "train_loss") == pytest.approx(metric("reference", "train_loss"), 1e-3)
    assert "gemm_chunked" in launches and any(Path("cache").rglob("gemm_chunked-*"))


@pytest.mark.parametrize(
    ("hook", "step"),
    [("on_train_batch_start", 4), ("on_train_batch_start", 5), ("on_save_checkpoint", 6)],
)
def test_an_interrupted_run_resumes_exactly_from_its_own_config(
    hook, step, train, monkeypatch, capsys
):
    from fp8train.demo.module import LanguageModel

    settings = ("recipe=nvfp4", "val_every=4")
    whole = train(*settings, "out=whole")

    def crash(module, *_):
        if module.global_step == step:
            raise RuntimeError("the machine has gone")

    with monkeypatch.context() as patch:
        patch.setattr(LanguageModel, hook, crash)
        assert main(["train", *TINY, *settings, "out=cut"]) == 1
    assert main(["train", "out=cut", "resume=true"]) == 0
    assert losses(capsys.readouterr().out) == losses(whole)
    assert_same_state(saved("cut")["state_dict"], saved("whole")["state_dict"])
    assert Path("cut/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()


def test_the_one_byte_optimizer_tracks_adamw_and_keeps_its_run(train, refusal):
    wide = "model.hidden=128"
    plain, coded = (losses(train(wide, f"optimizer={k}", f"out={k}"))[0] for k in ("adamw", "fp8"))
    assert plain != coded == pytest.approx(plain, rel=0.01)
    assert any(
        "exp_avg_codes" in own for own in saved("fp8")["optimizer_states"][0]["state"].values()
    )
    before, more = contents("fp8"), (wide, "out=fp8", "resume=true", "steps=8")
    assert "optimizer=fp8, so it must resume" in refusal(*more, "optimizer=adamw")
    assert contents("fp8") == before and losses(train(*more))[0] < coded


def test_resuming_drops_repeated_and_unfinished_rows(train):
    train("out=run", "health_every=2")
    file = Path("run/metrics.csv")
    before = file.read_bytes()
    file.write_bytes(before + b"".join(before.splitlines(keepends=True)[-3:]) + b"0,,,")
    train("out=run", "resume=true", "steps=8")
    assert file.read_bytes().startswith(before)
    assert list(metric("run", "train_loss")) == list(range(8))
    assert list(metric("run", "val_loss")) == [5, 7]
    assert list(metric("run", "fp8/recast_rate")) == [1, 3, 5, 7]


@pytest.mark.parametrize("force", [[], ["--force"]])
@pytest.mark.parametrize(
    "name",
    [
        *("config.yaml", "metrics.csv", "last.ckpt", "last.ckpt/notes.txt", "fp8_health.jsonl"),
        *("fp8_health.rank1.jsonl", "last.fp8.safetensors", "last.fp8.safetensors.index.json"),
        "last.fp8-00001-of-00002.safetensors",
    ],
)
def test_a_file_of_ones_own_is_never_replaced(name, force, refusal):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("step\n")
    message = refusal("out=.", *force)
    assert f"{Path(name).parts[0]} is not as `fp8train train` wrote it" in message
    assert contents(".") == {Path(name): b"step\n"}


def test_a_resume_on_a_full_disk_keeps_the_runs_files(train, refusal, monkeypatch):
    train("out=run")
    before = contents("run")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in refusal("out=run", "resume=true", "steps=8")
    assert contents("run") == before


def test_ones_own_files_within_a_run_are_kept(train, refusal):
    train("out=run", "health_every=3")
    for name, text in (("config.yaml", "# mine\nlr: 0.1\n"), ("metrics.csv", "step,price\n1,2\n")):
        file = Path("run", name)
        file.rename("theirs")
        for make in (partial(file.write_text, text), partial(file.symlink_to, "../theirs")):
            make()
            before = contents(".")
            for words in (["--force"], ["resume=true", "steps=7"]):
                assert f"{file} is not as `fp8train train` wrote it" in refusal("out=run", *words)
            assert contents(".") == before
            file.unlink()
        Path("theirs").rename(file)

    config = Path("run/config.yaml")
    config.write_text("# edited\n" + config.read_text().replace("steps: 6", "steps: 7"))
    assert "config.yaml is not as `fp8train train` wrote it" in refusal("out=run", "--force")
    edited = config.read_text()
    assert main(["train", "out=run", "resume=true"]) == 0 and saved("run")["global_step"] == 7
    assert Path("run/config.edited-1.yaml").read_text() == edited
    Path("run/config.edited-1.yaml").unlink()

    mine = ["fp8_health.best.jsonl", "hparams.yaml", "last.fp8.safetensors.bak", "report.html"]
    for name in mine:
        Path("run", name).write_text("mine")
    train("out=run", "--force", "recipe=none")
    assert set(os.listdir("run")) == {"config.yaml", "last.ckpt", "metrics.csv", *mine}
    assert {Path("run", name).read_text() for name in mine} == {"mine"}


def test_a_directory_that_another_run_takes_first_is_left_to_it(train, refusal, monkeypatch):
    from fp8train.demo.module import LanguageModel

    train("out=other")

    def overtake(*_):
        shutil.copytree("other", "runs/delayed-1", dirs_exist_ok=True)

    monkeypatch.setattr(LanguageModel, "on_fit_start", overtake)
    assert "already holds a run" in refusal("seed=1")
    assert contents("runs/delayed-1") == contents("other")


def test_a_finished_run_is_kept_unless_forced(train, refusal):
    train("out=run")
    Path("run/notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "already holds a run; give another directory, resume=true" in refusal("out=run")
    assert "has already done 6 steps" in refusal("out=run", "resume=true")
    assert "size mismatch" in refusal("out=run", "resume=true", "steps=9", "model.hidden=32")
    assert "matches no linear layer" in refusal("out=run", "--force", "exclude=typo")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before

    train("out=run", "resume=true", "steps=9")
    assert list(metric("run", "train_loss")) == list(range(9))
    train("out=run", "resume=true", "steps=10", "recipe=none")
    assert not Path("run/last.fp8.safetensors").exists()
    train("out=run", "--force", "recipe=none", "steps=2")
    assert sorted(os.listdir("run")) == ["config.yaml", "last.ckpt", "metrics.csv", "notes.txt"]
    assert list(metric("run", "train_loss")) == [0, 1]


def test_ones_own_text_however_it_was_saved(train):
    text = "Ünï [bold]code[/]\n" * 20
    Path("plain.txt").write_bytes(text.encode())
    Path("notepad.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    plain, notepad = (train(f"data.path={name}.txt") for name in ("plain", "notepad"))
    assert losses(plain) == losses(notepad) and "Sample:\nÜnï [bold]code[" in notepad
    assert sorted(os.listdir("runs")) == ["delayed-1", "delayed-2"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.path=no.txt", "cannot read data.path 'no.txt': No such file"),
        ("data.path=.", "cannot read data.path '.'"),
        (f"out={__file__}/run", "test_train.py' is a file"),
        ("out=gone resume=true", "cannot resume: there is no gone"),
        ("accelerator=cuda devices=4 nodes=1000 batch_size=4000", "asks for 4 CUDA device(s)"),
        ("overrides.model.lm_head=int8", "unknown recipe 'int8'"),
        ("exclude=typo", "exclude pattern 'typo' matches no linear layer"),
    ],
)
def test_refusals_leave_nothing_behind(words, message, refusal):
    if "cuda" in words and torch.cuda.device_count() >= 4:
        pytest.skip("this machine has the GPUs")
    assert message in refusal(*words.split())
    assert os.listdir() == []


def test_a_recipe_that_leaves_forward_unquantized_reloads_too(train):
    trained, reloaded = losses(train("recipe.high_precision=[forward]"))
    assert reloaded == pytest.approx(trained, abs=1e-4)


def test_divergence_is_an_error(refusal):
    assert "training diverged: the validation loss is nan" in refusal("lr=1e30")


def on_two_devices(*command):
    return run_process(*command, "devices=2")


def on_two_nodes(*command):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    with ThreadPoolExecutor() as pool:
        nodes = [
            pool.submit(run_process, *command, "nodes=2", NODE_RANK=rank, **rendezvous)
            for rank in "01"
        ]
    return "".join(node.result() for node in nodes)


@pytest.mark.parametrize(("strategy", "launch"), [("ddp", on_two_devices), ("fsdp2", on_two_nodes)])
def test_two_ranks_track_one(strategy, launch, train):
    alone = losses(train("out=alone"))
    command = ("-m", "fp8train", "train", *TINY, f"strategy={strategy}", "health_every=3")
    printed = launch(sys.executable, *command, "out=two")
    trained, reloaded = losses(printed)
    assert (trained, reloaded) == pytest.approx(alone, rel=0.01)
    assert reloaded == pytest.approx(trained, abs=1e-4)
    assert printed.count("linear layers converted") == 1
    assert Path("two/last.ckpt").is_dir() == (strategy == "fsdp2")
    got, expected = (
        checkpoint.load_dequantized(f"{o}/last.fp8.safetensors") for o in ("two", "alone")
    )
    assert relative_error(got[WEIGHT], expected[WEIGHT]) < 0.2
    for name in ("last.ckpt", "last.fp8.safetensors"):
        assert main(["export", f"two/{name}", name]) == 0
    assert contents("last.ckpt") == contents("last.fp8.safetensors")
    exported = checkpoint.load_dequantized("last.ckpt")
    assert_same_bits(exported["model.layers.0.mlp.down_proj.weight"], got[WEIGHT])


def test_a_wheel_and_a_git_install_train_outside_the_checkout(tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "fp8train", copy / "fp8train")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in ("init", "add .", "commit --no-gpg-sign --message copy"):
        run_process(*git, *words.split())
    uv = (sys.executable, "-m", "uv", "--no-cache")
    here = ("--python", sys.executable, "--no-build-isolation")
    run_process(*uv, "build", *here, "--wheel", "--out-dir", "dist", copy)
    [wheel] = Path("dist").glob("*.whl")
    for site, requirement in (("wheel", wheel), ("git", f"git+{copy.as_uri()}")):
        run_process(*uv, "pip", "install", *here, "--no-deps", "--target", site, requirement)
    shutil.rmtree(copy)

    # The two are the same program, so one run serves both.
    def program(site):
        files = [Path(site, "bin", "fp8train"), *Path(site, "fp8train").rglob("*.*")]
        return {file.relative_to(site): file.read_bytes() for file in files}

    assert program("git") == program("wheel")
    # With -S, Python skips the path file that makes the checkout importable.
    command = (sys.executable, "-S", "wheel/bin/fp8train", "train", *TINY, "data.path=text")
    path = os.pathsep.join(["wheel", sysconfig.get_path("purelib")])
    Path("text").write_text("né " * 60, encoding="utf-8")
    printed = run_process(*command, PYTHONPATH=path, PYTHONIOENCODING="ascii")
    trained, reloaded = losses(printed)
    assert trained < 0.85 * math.log(256) and reloaded == pytest.approx(trained, abs=1e-4)
    assert "Sample:\nn\\xe9 n" in printed
