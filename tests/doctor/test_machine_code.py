"""Every kernel compiles for every supported GPU, to the instructions that it should."""

import dataclasses
import json
import re
from pathlib import Path

import pytest

from fp8train.cli import main
from fp8train.doctor.plans import TARGETS

pytest.importorskip("triton")


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("target", TARGETS)
def test_doctor_passes_for(target, tmp_path, capsys):
    file = tmp_path / "doctor.json"
    status = main(["doctor", "--target", target, "--json", str(file), "--seconds", "1100"])
    assert status == 0, capsys.readouterr().out
    findings = json.loads(file.read_text())["findings"]
    assert all(0 < finding["registers"] <= 255 for finding in findings)

    import fp8train.kernels.triton as backend

    folder = Path(backend.__file__).parent
    source = "".join(path.read_text(encoding="utf-8") for path in folder.glob("*.py"))
    launched = set(re.findall(r"(?:launch|_walk)\(\s*(\w+),", source)) - {"kernel"}
    absent = {"decode_blocks"} if target in ("sm_100", "sm_120") else {"gemm_microscaled"}
    assert {finding["kernel"] for finding in findings} == launched - absent


def test_each_kind_of_fault_is_reported():
    from fp8train.doctor.machine_code import MachineCode
    from fp8train.kernels.triton.runtime import TARGETS

    text = "QGMMA.64x256x32 R1; QGMMA.64x256x32 R1, gsb0; UTMALDG.2D; LDG.E.128 R2;"
    good, needs = (
        MachineCode("k", 100, 0, 232_448, 0, text),
        ["FP8 MMA", "TMA loads", "16-byte loads"],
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
        ({"spill_bytes": 8}, "spills 8 bytes"),
        ({"shared_bytes": 232_449}, "needs more shared memory than the 232448 bytes there are"),
        ({"tensor_memory": 1024}, "needs 1024 columns of tensor memory"),
    ]:
        assert dataclasses.replace(good, **changes).faults(TARGETS["sm_90"], needs) == [fault]


def test_a_tile_that_spills_fails_the_command(tmp_path, monkeypatch, capsys):
    table = {"version": 1, "tiles": {"sm_90": {"promoted": {"large": [128, 256, 128, 4, 3]}}}}
    (tmp_path / "tiles.json").write_text(json.dumps(table))
    monkeypatch.setenv("FP8TRAIN_TILES", str(tmp_path / "tiles.json"))
    assert main(["doctor", "--target", "SM_90", "--only", "GEMM tensor promoted"]) == 1
    assert "spills" in capsys.readouterr().out.split("FAILED")[1]


def test_doctor_checks_values_and_refuses_an_unknown_name(capsys):
    assert main(["doctor", "--only", "scale update"]) == 0
    assert "1 ok, 0 failed" in capsys.readouterr().out
    assert main(["doctor", "--only", "nothing"]) == 1
    assert "is part of no name; the names are: rounding" in capsys.readouterr().err
