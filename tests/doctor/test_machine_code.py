"""Every kernel compiles for every supported GPU, to the instructions that it should."""

import dataclasses
import json
import re
from pathlib import Path

import pytest

from fp8train.cli import main
from fp8train.doctor import sass, stub_library
from fp8train.doctor.runner import Job, run_jobs
from fp8train.kernels.targets import TARGETS

pytestmark = pytest.mark.slow

pytest.importorskip("triton")

SOURCE = Path(__file__).with_name("stub_scenarios.py").read_text(encoding="utf-8")
SCENARIOS = re.findall(r"^def (check_\w+)", SOURCE, re.MULTILINE)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("target", TARGETS)
def test_doctor_passes_for(target, tmp_path, capsys):
    file = tmp_path / "doctor.json"
    status = main(["doctor", "--target", target, "--json", str(file), "--seconds", "1100"])
    assert status == 0, capsys.readouterr().out
    findings = json.loads(file.read_text())["findings"]
    assert all(0 < finding["registers"] <= 255 for finding in findings)
    if target == "sm_90":
        counts = {
            finding["name"]: finding["instructions_per_element"]
            for finding in findings
            if finding["kernel"] == "cast_nvfp4_first"
        }
        limits = {"cast nvfp4 input": 37, "cast nvfp4 grad": 45, "cast nvfp4 fp32 weight": 35}
        assert all(10 < counts[name] <= limit for name, limit in limits.items()), counts
        [adamw] = (finding for finding in findings if finding["name"] == "AdamW bf16")
        assert 50 < adamw["instructions_per_element"] <= 100

    import fp8train.kernels.triton as backend

    folder = Path(backend.__file__).parent
    source = "".join(path.read_text(encoding="utf-8") for path in folder.glob("*.py"))
    # The kernels are the functions that no other function calls.
    defined = re.findall(r"@triton.jit.*\ndef (\w+)\(", source)
    kernels = {name for name in defined if len(re.findall(rf"\b{name}\(", source)) == 1}
    absent = {
        "sm_89": {"gemm_microscaled", "gemm_specialized"},
        "sm_90": {"gemm_microscaled"},
    }.get(target, {"decode_blocks", "gemm_chunked", "gemm_specialized"})
    assert {finding["kernel"] for finding in findings} == kernels - absent


def test_each_kind_of_fault_is_reported():
    from fp8train.doctor.machine_code import MachineCode

    text = "QGMMA.64x256x32 R1; QGMMA.64x256x32 R1, gsb0; UTMALDG.2D; LDG.E.128 R2;"
    good, needs = (
        MachineCode("k", 100, 0, 232_448, 0, text),
        ["FP8 MMA", "TMA loads", "16-byte loads", "wide shared stores"],
    )
    pack, unpack = "/*10*/ PRMT R58, R20, 0x7610, R58 ;", "/*20*/ LOP3.LUT R0, R58, 0xffff, RZ ;"
    assert (
        dataclasses.replace(good, text=text + pack + unpack).faults(TARGETS["sm_90"], needs) == []
    )
    for changes, fault in [
        ({"text": text.replace("QGMMA", "HMMA")}, "no FP8 MMA"),
        ({"text": text.replace("UTMALDG", "")}, "no TMA loads"),
        ({"text": text.replace(".128", ".U16")}, "no 16-byte loads"),
        ({"text": text.replace("R1;", "R1, gsb0;")}, "its wgmma instructions are serialized"),
        (
            {"text": text + unpack + pack},
            "ptxas miscompiled it: a register is read before it is written",
        ),
        ({"text": text + "STS.U8 [R1], R2;"}, "it stores single bytes to shared memory"),
        ({"spill_bytes": 8}, "spills 8 bytes"),
        ({"shared_bytes": 232_449}, "needs more shared memory than the 232448 bytes there are"),
        ({"tensor_memory": 1024}, "needs 1024 columns of tensor memory"),
    ]:
        assert dataclasses.replace(good, **changes).faults(TARGETS["sm_90"], needs) == [fault]


@pytest.mark.parametrize(
    ("loop", "drains"),
    [
        (["WARPGROUP.DEPBAR.LE gsb0, 0x0"], True),
        (["WARPGROUP.DEPBAR.LE gsb0, 0x1"], False),
        (["WARPGROUP.DEPBAR.LE gsb0, 0x1", "@P1 BRA 0x40", "WARPGROUP.DEPBAR.LE gsb0, 0x0"], False),
        (["NOP", "BRA.U !UP0, 0x40 ?trans5", "WARPGROUP.DEPBAR.LE gsb0, 0x0"], False),
        (["@P1 BRA 0x30", "FADD R1, R1, R2", "WARPGROUP.DEPBAR.LE gsb0, 0x0"], True),
    ],
)
def test_a_drain_counts_only_if_no_step_avoids_it(loop, drains):
    code = [
        "QGMMA.64x128x32 R1, gsb0",
        *loop,
        "@P0 BRA 0x0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        "EXIT",
    ]
    assert sass.drains_in_every_step(listing(code)) == drains


@pytest.mark.parametrize(
    ("code", "ahead"),
    [
        (["UTMALDG.2D", "QGMMA R1", "UTMALDG.2D", "@P0 BRA 0x10", "EXIT"], True),
        (["HFMA2.MMA R1", "UTMALDG.2D", "@P1 BRA 0x10", "QGMMA R1", "@P0 BRA 0x30"], True),
        (["UTMALDG.2D", "QGMMA R1", "@P0 BRA 0x0", "EXIT"], False),
        (["UTMALDG.2D", "QGMMA R1", "@P0 BRA 0x10", "@P1 EXIT", "NOP", "BRA 0x0"], False),
        (["QGMMA R1", "EXIT"], False),
    ],
)
def test_loads_run_ahead_only_if_they_begin_outside_the_loops(code, ahead):
    assert sass.fetches_before_any_loop(listing(code)) == ahead


def test_instructions_are_counted_in_the_loop_that_loads():
    body = ["LDG.E.128 R4, [R2]", "FMUL R4, R4, R1", "NOP", "STG.E [R2], R4"]
    slow_path = ["EXIT", "MUFU.RCP R0, R0", "RET.REL.NODEC R2 0x0"]
    assert sass.instructions_per_tile(listing(["S2R R0", *body, "@P0 BRA 0x10", *slow_path])) == 4
    assert sass.instructions_per_tile(listing(["S2R R0", *body, *slow_path])) == 5
    assert sass.instructions_per_tile(listing(["S2R R0", *body, "@P0 EXIT", "BRA 0x10"])) == 5


def listing(lines):
    return sass.parse("\n".join(f"/*{16 * at:04x}*/  {line} ;" for at, line in enumerate(lines)))


def test_a_tile_that_spills_fails_the_command(tmp_path, monkeypatch, capsys, real_driver):
    table = {"version": 1, "tiles": {"sm_90": {"promoted": {"large": [128, 256, 128, 4, 3]}}}}
    (tmp_path / "tiles.json").write_text(json.dumps(table))
    monkeypatch.setenv("FP8TRAIN_TILES", str(tmp_path / "tiles.json"))
    assert main(["doctor", "--target", "SM_90", "--only", "GEMM row promoted"]) == 1
    assert "spills" in capsys.readouterr().out.split("FAILED")[1]


def test_doctor_checks_values_and_refuses_an_unknown_name(capsys):
    assert main(["doctor", "--only", "scale update"]) == 0
    assert "1 ok, 0 failed" in capsys.readouterr().out
    assert main(["doctor", "--only", "nothing"]) == 1
    assert "is part of no name; the names are: rounding" in capsys.readouterr().err


@pytest.fixture(scope="module")
def on_the_stub():
    """Each scenario's outcome. They run here, since doctor has just compiled their kernels."""
    jobs = [Job(name, f"tests.doctor.stub_scenarios:{name}") for name in SCENARIOS]
    environment = stub_library.environment()
    outcomes = run_jobs(jobs, seconds=1100, seconds_per_job=600, environment=environment)
    return {outcome.job.name: outcome for outcome in outcomes}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_the_stub_driver(on_the_stub, name):
    assert on_the_stub[name].error is None, on_the_stub[name].error
