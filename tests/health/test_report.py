"""`fp8train report`, on the files of real monitors: whole, resumed, cut off and from many ranks."""

import html
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fp8train import convert
from fp8train.cli import main
from fp8train.health import monitor
from fp8train.health.report import figures, runs
from fp8train.health.report.runs import load_runs
from tests.health.helpers import by_key, mlp, read_records, train

pytestmark = pytest.mark.filterwarnings("ignore::fp8train.health.HealthWarning")

METRICS = "epoch,step,train_loss,val_loss\r\n0,0,3.5,\r\n0,1,2.5,\r\n0,1,,2.75\r\n"


def write_run(directory, steps=4, every=2, model=None, **options):
    model = mlp() if model is None else model
    with monitor(model, every=every, out=directory) as watcher:
        train(model, watcher, steps, **options)
    return watcher


def report(*directories):
    assert main(["report", *map(str, directories)]) == 0
    page = (directories[0] / "report.html").read_text("utf-8")
    plots = re.search(r'<script type="application/json" id="plots">(.*?)</script>', page, re.S)
    return page.partition("<script>")[0], json.loads(plots[1])


def test_the_page_draws_what_the_runs_recorded(tmp_path, capsys):
    rows = by_key(write_run(tmp_path / "a" / "run", model=mlp("mxfp8")))
    (tmp_path / "a" / "run" / "metrics.csv").write_text(METRICS)
    write_run(tmp_path / "b" / "run")
    text, plots = report(tmp_path / "a" / "run", tmp_path / "b" / "run")
    assert capsys.readouterr().out == f"Wrote {tmp_path / 'a' / 'run' / 'report.html'}\n"
    logged = [x for r in read_records(tmp_path / "b/run/fp8_health.jsonl")[1:] for x in r["losses"]]
    assert {curve["name"]: (curve["x"], curve["y"]) for curve in plots["losses"]["data"]} == {
        "a/run: train_loss": ([0, 1], [3.5, 2.5]),
        "a/run: val_loss": ([1], [2.75]),
        "b/run: loss": ([1, 2, 3, 4], [loss for _, loss in logged]),
    }
    grad = plots["heat-0"]["data"][2]
    worse = min(rows["2", "grad", copy]["snr_db"] for copy in ("rowwise", "columnwise"))
    assert (grad["x"], grad["y"]) == ([2, 4], ["0", "2", "4"])
    assert grad["z"][1][1] == pytest.approx(worse, rel=1e-3)
    buttons = {b["label"]: b for b in plots["range-0"]["layout"]["updatemenus"][0]["buttons"]}
    expected = [rows["4", "input", "rowwise"][name] for name in ("smallest", "largest", "amax")]
    assert [y[1] for y in buttons["4"]["args"][0]["y"][:3]] == pytest.approx(expected, rel=1e-3)
    assert "mxfp8 (3)" in text and "No layer passed a limit" in text
    assert report(tmp_path)[1] == plots


def test_the_suggested_line_mends_the_run(tmp_path):
    def run(name, **options):
        model = mlp({"name": "delayed", "guard": False}, **options)
        write_run(tmp_path / name, 6, model=model, batch=lambda i: torch.randn(20, 24) * 4.0**i)
        return html.unescape(report(tmp_path / name)[0])

    text = run("before")
    assert re.search(r'class="bad">input has [\d.]+% of its values clipped', text)
    line = re.search(r'<p class="box"><code class="line">(.*?)</code>', text)[1]
    assert "No layer passed a limit" in run("after", **eval(f"dict({line})"))


NAMES = ["</script><img src=x id=injected>", '<a href="x">b</a> &amp; {{ 7*7 }} <!-- %{x} é']


@pytest.fixture
def odd_names(tmp_path):
    model = nn.Sequential()
    for name in NAMES:
        model.add_module(name, nn.Linear(24, 24))
    convert(model)
    write_run(tmp_path / "<b>run", 2, model=model)
    return report(tmp_path)


def test_names_stay_text(odd_names):
    text, plots = odd_names
    assert "<img" not in text and "<b>" not in text
    assert all(f'"name">{name}<' in html.unescape(text) for name in NAMES)
    assert plots["heat-0"]["data"][0]["y"] == [html.escape(name, quote=False) for name in NAMES]
    assert re.findall(r'<[^>]*(?:src|href)="([^"]*)"', text) == ["#run-0"]


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs Chromium")
def test_a_browser_draws_every_plot_with_the_names_as_text(odd_names, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--enable-logging=stderr"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = ["chromium", *flags, (tmp_path / "report.html").as_uri()]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=300)
    drawn = result.stdout.partition("<script>")[0]
    assert "CONSOLE" not in result.stderr
    assert drawn.count('js-plotly-plot"') == 3
    labels = {html.unescape(label) for label in re.findall(r">([^<>]+)</text>", drawn)}
    assert labels >= {*NAMES, "<b>run: loss"}


def test_a_resumed_run_replaces_what_it_redid(tmp_path):
    write_run(tmp_path, 7, batch=lambda step: torch.randn(20, 24) * (math.nan if step == 5 else 1))
    text = html.unescape(report(tmp_path)[0])
    assert "first non-finite value was in the input of layer '0', at step 5" in text
    assert "loss is not finite at 3 steps, first at 5" in text
    with (tmp_path / "fp8_health.jsonl").open("a") as file:
        file.write('{"type": "sam')
    with monitor(model := mlp(), every=2, out=tmp_path) as watcher:
        for step in (4, 5):
            model(torch.randn(20, 24))
            watcher.step(step, loss=9.0)
    (run,) = load_runs([tmp_path])
    assert (run.columns, run.first_nonfinite) == ([2, 5], None)
    assert [loss == 9 for loss in run.curves["loss"].values()] == [False] * 3 + [True] * 2
    assert run.notes == ["fp8_health.jsonl: 1 line is cut off or damaged, and left out."]


def test_ranks_write_their_own_files_and_the_report_takes_the_worst(tmp_path, monkeypatch):
    def as_rank(rank, ranks, **options):
        with monkeypatch.context() as patch:
            patch.setattr(dist, "is_initialized", lambda: True)
            patch.setattr(dist, "get_rank", lambda: rank)
            patch.setattr(dist, "get_world_size", lambda group=None: ranks)
            watcher = monitor(model := mlp(), every=2, out=tmp_path)
        with watcher:
            train(model, watcher, 4, **options)

    def spoiled(first):
        return lambda step: torch.randn(20, 24) * (math.nan if step >= first else 1)

    as_rank(0, 3, batch=spoiled(4))
    as_rank(2, 3, batch=lambda step: spoiled(3)(step).index_fill(1, torch.tensor(0), 1e9))
    assert (tmp_path / "fp8_health.rank2.jsonl").exists()
    (run,) = load_runs([tmp_path])
    assert run.cells["0"]["input", 0].flushed == pytest.approx(23 / 24)
    assert "Only 2 of 3 ranks have a health file here." in run.notes
    assert re.search("at step 3. .* Rank 2 met it first", report(tmp_path)[0])
    as_rank(0, 1)
    (run,) = load_runs([tmp_path])
    assert run.first_nonfinite is None and "earlier run with more ranks" in run.notes[0]


def test_long_runs_are_thinned_and_keep_their_spikes(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "MAX_COLUMNS", 2)
    monkeypatch.setattr(figures, "_MAX_POINTS", 20)

    def batch(step):
        return torch.randn(20, 24).index_fill(1, torch.tensor(0), 1e9 if step == 2 else 1)

    write_run(tmp_path, 5, every=1, batch=batch)
    rows = (f"{step},{99 if step == 417 else 1 / (1 + step)}\n" for step in range(1000))
    (tmp_path / "metrics.csv").write_text("step,train/loss\n" + "".join(rows))
    text, plots = report(tmp_path)
    curve, flushed = plots["losses"]["data"][0], plots["heat-0"]["data"][3]
    assert len(curve["x"]) <= 22 and curve["y"][curve["x"].index(417)] == 99
    assert (flushed["x"], flushed["z"][0]) == ([3, 5], [0.9583, 0])
    assert "Each column shows the worst of 3 samples." in text


@pytest.fixture(scope="module")
def health_bytes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    write_run(directory)
    return (directory / "fp8_health.jsonl").read_bytes()


@given(cut=st.floats(0, 1), rows=st.integers(0, len(METRICS)))
def test_files_cut_anywhere_give_their_whole_lines(health_bytes, cut, rows):
    kept = health_bytes[: int(cut * len(health_bytes))]
    samples, losses = (kept + b"\n").count(b"}]}\n"), METRICS[:rows].count("\r") - 1
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "fp8_health.jsonl").write_bytes(kept)
        (Path(name) / "metrics.csv").write_bytes(METRICS[:rows].encode())
        if not samples and losses < 1:
            with pytest.raises(ValueError, match="no loss and no health sample can be read yet"):
                load_runs([Path(name)])
            return
        (run,) = load_runs([Path(name)])
    assert run.samples == samples
    assert list(run.curves.get("train_loss", {}).values()) == [3.5, 2.5][: max(losses, 0)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"amax":', b'"amax":"1","x":'),
        (b'"e4m3"', b"[]"),
        (b'"step":2', b'"step":null'),
        (b"[1,", b"["),
    ],
)
def test_a_damaged_sample_is_left_out(health_bytes, tmp_path, old, new):
    (tmp_path / "fp8_health.jsonl").write_bytes(health_bytes.replace(old, new, 1) + b"\xff\n3\n")
    (run,) = load_runs([tmp_path])
    assert run.columns == [4] and "3 lines are cut off or damaged" in run.notes[0]


def test_a_run_without_health_gets_its_losses(tmp_path, capsys):
    (tmp_path / "metrics.csv").write_text(METRICS)
    assert list(report(tmp_path)[1]) == ["losses"]
    assert "No FP8 health was recorded: set health_every" in capsys.readouterr().err


def test_errors_are_one_line_and_write_nothing(tmp_path, capsys, monkeypatch):
    for name, text in (("new", '{"type":"start","version":2}'), ("blank", "")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "fp8_health.jsonl").write_text(text)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)

    def fails(*arguments):
        assert main(["report", *arguments]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert "missing does not exist" in fails("missing")
    assert "is a file; pass the directory" in fails("new/fp8_health.jsonl")
    assert "holds no metrics.csv and no fp8_health.jsonl" in fails("empty")
    assert "no loss and no health sample" in fails("blank")
    assert "has version 2, but this fp8train reads up to 1" in fails("new")
    assert "must name an .html file" in fails("blank", "--out", "blank/fp8_health.jsonl")
    monkeypatch.delitem(sys.modules, figures.__name__)
    monkeypatch.delattr("fp8train.health.report.figures")
    monkeypatch.setitem(sys.modules, "plotly.graph_objects", None)
    assert "the report needs plotly" in fails("blank")
    assert not list(tmp_path.rglob("*.html")) and not (tmp_path / "missing").exists()


def test_only_an_earlier_report_is_overwritten(tmp_path, capsys):
    write_run(tmp_path)
    assert report(tmp_path) == report(tmp_path)
    (page := tmp_path / "index.html").write_text("<h1>Mine</h1>")
    assert main(["report", str(tmp_path), "--out", str(page)]) == 1
    assert "index.html exists and is not an FP8 report" in capsys.readouterr().err
    assert page.read_text() == "<h1>Mine</h1>"


def test_a_report_is_written_through_a_link(tmp_path):
    write_run(tmp_path)
    (tmp_path / "report.html").symlink_to("published.html")
    report(tmp_path)
    assert (tmp_path / "report.html").is_symlink()
    assert "<title>FP8 report: " in (tmp_path / "published.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("]}", "],}", "line 1 column"),
        ("2.5", '"2.5"', "a loss in log_history, is not a number"),
        ("log_history", "log", "the key 'log_history' is missing"),
        ("josé", "jos\udce9", "'utf-8' codec can't decode byte 0xe9"),
    ],
)
def test_a_trainers_state_that_is_left_out_is_noted_with_the_cause(old, new, cause, tmp_path):
    text = '{"trial_name": "josé", "global_step": 1, "log_history": [{"step": 1, "loss": 2.5}]}'
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1/trainer_state.json").write_text(text, "utf-16")
    (tmp_path / "trainer_state.json").write_text(text.replace(old, new), "utf-8", "surrogateescape")
    [run] = load_runs([tmp_path])
    assert run.curves == {"loss": {1: 2.5}} and cause in run.notes[0]
