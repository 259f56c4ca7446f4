"""`fp8train export` of a run of `fp8train train`, loaded by transformers."""

import contextlib
import csv
import functools
import io
import os
import pickle
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from fp8train import checkpoint
from fp8train.cli import main
from fp8train.demo import config, data
from tests.support import assert_same_bits

pytestmark = pytest.mark.slow

# Written by the first release.
RELEASED = Path(__file__).parents[1] / "version_1" / "run"
SMALL = [
    *("model.width=128", "model.depth=1", "model.heads=2", "model.hidden=128", "model.context=16"),
    *("batch_size=8", "val_batches=4", "sample_bytes=0", "steps=8", "lr=1e-2", "accelerator=cpu"),
]
MIXTURE = "model.experts=3"
FP8_FILE = "last.fp8.safetensors"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Trains once for each line of settings. Gives the directory, and what was printed."""

    @functools.cache
    def train(settings):
        out = tmp_path_factory.mktemp("runs") / "my run"
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main(["train", *SMALL, *settings.split(), f"out={out}"]) == 0
        return out, printed.getvalue()

    return train


@pytest.fixture(scope="module")
def served(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("served")
    assert main(["export", str(trained("")[0]), str(out)]) == 0
    return out


@pytest.fixture(autouse=True)
def _in_a_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained("")[0], "run"))


@pytest.fixture
def refusal(capsys):
    def export(*words):
        before = files(".")
        assert main(["export", *map(str, words)]) == 1
        assert files(".") == before
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return export


def files(folder):
    paths = Path(folder).rglob("*")
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in paths}


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def flip(file, at):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


def logged_loss(run):
    rows = csv.DictReader((run / "metrics.csv").read_text().splitlines())
    return [float(row["val_loss"]) for row in rows if row["val_loss"]][-1]


@torch.no_grad()
def assert_loads_at_the_runs_loss(folder, run):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    # transformers dequantizes experts, and has no use for the input scales that servers read.
    unused = info.pop("unexpected_keys")
    assert all(".experts." in key and key.endswith(".input_scale") for key in unused)
    assert not any(info.values())
    settings = config.load(str(run / "config.yaml"))
    context = settings.model.context
    _, held_out = data.load_text(None, context)
    batches = data.validation_batches(held_out, context, settings.batch_size, settings.val_batches)
    windows = torch.cat(batches)
    loss = F.cross_entropy(model(windows[:, :-1]).logits.float().mT, windows[:, 1:])
    assert float(loss) == pytest.approx(logged_loss(run), rel=0.01)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("", ""),
        ("", "--format bf16"),
        ("", "--format deepseek --recipe blockwise"),
        ("recipe=current fuse=true", ""),
        ("recipe=blockwise", ""),
        ("recipe=blockwise", "--format deepseek"),
        ("recipe=mxfp8", ""),
        ("recipe=nvfp4", ""),
        ("recipe=none", ""),
        ("recipe=none", "--format bf16"),
        ("recipe=rowwise overrides.*.down_proj=mxfp8 exclude=*.up_proj include=*.lm_head", ""),
        (MIXTURE, "--format bf16"),
    ],
)
def test_transformers_reaches_the_runs_loss(settings, options, trained):
    run, _ = trained(settings)
    assert main(["export", str(run), "out", "--traceback", *options.split()]) == 0
    assert_loads_at_the_runs_loss("out", run)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [("", ""), ("", "--format deepseek --recipe blockwise"), ("recipe=none ", "")],
)
def test_a_mixture_exports_in_fp8(recipe, options, trained):
    run, _ = trained(recipe + MIXTURE)
    assert main(["export", str(run), "out", "--traceback", *options.split()]) == 0
    expert = load_file("out/model.safetensors")["model.layers.0.mlp.experts.2.down_proj.weight"]
    assert expert.dtype == torch.float8_e4m3fn
    assert_loads_at_the_runs_loss("out", run)


@pytest.mark.parametrize("recipe", ["blockwise", "nvfp4"])
def test_a_mixture_keeps_block_scales_only_on_request(recipe, trained, capsys):
    run, _ = trained(f"recipe={recipe} model.experts=2 model.hidden=256 steps=4")
    assert main(["export", str(run), "out"]) == 0
    assert f"--recipe {recipe} keeps it for servers" in capsys.readouterr().out
    assert_loads_at_the_runs_loss("out", run)
    assert main(["export", str(run), "servers", "--recipe", recipe]) == 0
    ours = checkpoint.load_dequantized(run / FP8_FILE)["model.blocks.0.mlp.down_proj.weight"]
    theirs = checkpoint.load_dequantized("servers")["model.layers.0.mlp.experts.1.down_proj.weight"]
    assert_same_bits(theirs, ours[1])


@pytest.mark.parametrize(("width", "crosses"), [(48, True), (64, False)])
def test_blocks_that_do_not_fit_the_width(width, crosses, trained, capsys):
    run, _ = trained(f"recipe=blockwise model.width={width}")
    assert main(["export", str(run), "out", "--recipe", "rowwise"]) == 0
    noted = "note: q_proj, k_proj and v_proj are written in high" in capsys.readouterr().out
    tensors = load_file("out/model.safetensors")
    scaled = {f"model.layers.0.self_attn.{name}_proj.weight_scale" in tensors for name in "qkv"}
    assert noted == crosses and scaled == {not crosses}
    assert_loads_at_the_runs_loss("out", run)


def test_the_trained_bytes_and_input_scales_are_kept(run, served):
    ours, theirs = load_file(run / FP8_FILE), load_file(served / "model.safetensors")
    qkv = "model.blocks.0.attention.qkv.1"
    for name, rows in zip("qkv", ours[f"{qkv}.weight"].chunk(3), strict=True):
        layer = f"model.layers.0.self_attn.{name}_proj"
        assert_same_bits(theirs[f"{layer}.weight"], rows)
        for scale in ("weight_scale", "input_scale"):
            assert theirs[f"{layer}.{scale}"].unique().item() == ours[f"{qkv}.{scale}"].item()


def test_the_printed_command_and_each_file_give_the_same_folder(trained, run, served):
    original, printed = trained("")
    program, *words = shlex.split(printed.splitlines()[-1])
    assert program == "fp8train" and main(words) == 0
    shutil.move(original / "served", "printed")
    assert main(["export", "run/last.ckpt", "checkpoint"]) == 0
    assert main(["export", f"run/{FP8_FILE}", "fp8"]) == 0
    (run / "last.ckpt").unlink()
    (run / "metrics.csv").unlink()
    assert main(["export", "run/", "rest"]) == 0
    for folder in ("printed", "checkpoint", "fp8", "rest"):
        assert files(folder) == files(served)


@pytest.mark.parametrize("name", ["", FP8_FILE])
def test_a_run_of_the_first_release(name):
    assert main(["export", str(RELEASED / name), "out"]) == 0
    # Its own loss is on the help text of one Python version, so compare on other bytes.
    ours = config.load(str(RELEASED / "config.yaml")).model.build()
    state = torch.load(RELEASED / "last.ckpt", weights_only=True)["state_dict"]
    ours.load_state_dict({key.removeprefix("model."): value for key, value in state.items()})
    tokens = torch.tensor([list(b"the value of an object is")])
    logits = AutoModelForCausalLM.from_pretrained("out")(tokens[:, :-1]).logits.float()
    got, expected = (F.cross_entropy(x.mT, tokens[:, 1:]) for x in (logits, ours(tokens[:, :-1])))
    assert got.item() == pytest.approx(expected.item(), rel=0.01) and got < 4


@pytest.mark.parametrize("settings", ["", MIXTURE])
def test_each_byte_is_its_own_id(settings, trained):
    assert main(["export", str(trained(settings)[0]), "out", "--format", "bf16"]) == 0
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert sorted(tokenizer.get_vocab().values()) == list(range(256))

    @given(st.text())
    # Every byte that UTF-8 uses.
    @example("".join(map(chr, [*range(0x801), *range(0x1000, 0x110000, 0x1000)])))
    @example(" <s></s><unk><|endoftext|> e\u0301 , n't \r\n ")
    def round_trip(text):
        ids = tokenizer(text).input_ids
        assert ids == list(text.encode())
        assert tokenizer.decode(ids, skip_special_tokens=True) == text

    round_trip()
    assert tokenizer.decode(list(b"a\xffb\xc3")) == "a\ufffdb\ufffd"


def test_the_pipeline_generates_to_the_end_of_the_context(served):
    generate = pipeline("text-generation", str(served))
    [result] = generate("né", do_sample=False)
    tokens = torch.tensor([list("né".encode())])
    while tokens.shape[1] < 16:
        tokens = torch.cat([tokens, generate.model(tokens).logits[:, -1:].argmax(2)], 1)
    assert result["generated_text"] == bytes(tokens[0].tolist()).decode(errors="replace")
    assert generate.model.config.eos_token_id is None


def test_the_output_never_takes_a_place_of_the_run(run, refusal):
    (run / FP8_FILE).unlink()
    os.symlink("run", "link")
    taken = ("run/last.ckpt", "run/last.ckpt/a", f"link/{FP8_FILE}", "run/fp8_health.jsonl/a")
    for out in ("run", "link/", "run/a/..", f"file://{run.resolve()}", *taken):
        assert "belongs to the run" in refusal("run", out, "--force")
    assert "drop --base" in refusal("run", "out", "--base", "run")
    before = files("run")
    assert main(["export", "run", "run/served"]) == 0
    assert "is not empty; pass --force" in refusal("run", "run/served")
    assert main(["export", "run", "run/served", "--force", "--format", "bf16"]) == 0
    assert before.items() < files("run").items()


@pytest.mark.parametrize("source", ["run", f"run/{FP8_FILE}"])
def test_an_unfinished_run_exports_with_a_note(source, run, capsys):
    assert main(["export", source, "finished"]) == 0
    assert "unfinished" not in capsys.readouterr().out
    edit(run / "config.yaml", "steps: 8", "steps: 20")
    assert main(["export", source, "out"]) == 0
    assert "unfinished, so this is its model after 8 of 20 steps" in capsys.readouterr().out


def test_a_run_with_nothing_to_export(run, refusal):
    edit(run / "metrics.csv", str(logged_loss(run)), "nan")
    assert "diverged: its validation loss after 8 steps is nan" in refusal("run", "out")
    (run / FP8_FILE).unlink()
    assert f"{FP8_FILE} does not exist; export" in refusal(run / FP8_FILE, "out")
    (run / "last.ckpt").unlink()
    assert "has no last.ckpt: it saves first at a validation" in refusal("run", "out")


def test_damaged_weights(run, refusal):
    file = run / "last.ckpt"
    flip(file, file.stat().st_size // 2)
    assert "last.ckpt is truncated or damaged" in refusal("run", "out")
    for size in (1000, 0):
        os.truncate(file, size)
        assert f"{FP8_FILE} instead" in refusal("run", "out")
    flip(run / FP8_FILE, -1)
    assert "is damaged" in refusal(run / FP8_FILE, "out")


def test_a_config_that_is_not_the_runs(run, refusal):
    file = run / "config.yaml"
    edit(file, "heads: 2", "heads: 4")
    assert "model.heads=4, but last.ckpt was trained with 2" in refusal("run", "out")
    edit(file, "depth: 1", "depth: 2")
    assert "does not fit" in refusal(run / FP8_FILE, "out")
    for damage in (lambda: file.write_text("steps: 8"), lambda: file.write_text("["), file.unlink):
        damage()
        for source in (run, run / "last.ckpt", run / FP8_FILE):
            assert "which gives the model's shape, is missing or damaged" in refusal(source, "out")


class _MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_a_folder_of_shards(run, served, refusal):
    """In the layout of Lightning's `ModelParallelStrategy`, which `test_train.py` exports too."""
    folder = run / "last.ckpt"
    state = torch.load(folder, weights_only=True)
    folder.unlink()
    weights = state.pop("state_dict")
    dcp.save({"state_dict": weights}, checkpoint_id=folder, no_dist=True)
    torch.save(state, folder / "meta.pt")
    assert main(["export", "run", "whole"]) == 0
    assert files("whole") == files(served)

    [shard] = folder.glob("*.distcp")
    flip(shard, shard.read_bytes().index(weights["model.norm.weight"].numpy().tobytes()))
    assert "'model.norm.weight' fails its checksum" in refusal("run", "out")
    shard.unlink()
    assert "last.ckpt is incomplete or damaged" in refusal("run", "out")
    (folder / ".metadata").write_bytes(pickle.dumps(_MakesAFolder()))
    assert "runs no pickled code" in refusal("run", "out")
