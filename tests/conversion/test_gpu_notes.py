"""What the conversion report knows of the GPU, and that it learns it without starting CUDA."""

import ctypes
import subprocess

import pytest
import torch
from torch import nn

from fp8train import convert
from fp8train.kernels import choice, gpus, tiles

# Stands in for NVML, on a machine with an H100, a B200 and an A100.
NVML = """
#include <string.h>
static const char *names[] = {"NVIDIA H100 80GB HBM3", "NVIDIA B200", "NVIDIA A100"};
static const int majors[] = {9, 10, 8};
int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return !strcpy(text, "580.65.06"); }
int nvmlDeviceGetHandleByIndex_v2(unsigned at, long *handle) { *handle = at + 1; return at > 2; }
int nvmlDeviceGetName(long handle, char *text) { return !strcpy(text, names[handle - 1]); }
int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
  *major = majors[handle - 1];
  *minor = 0;
  return 0;
}
"""
ADVICE = "`fp8train bench --tune`"


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    file = tmp_path_factory.mktemp("nvml") / "nvml.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", file], input=NVML, text=True, check=True
    )
    return ctypes.CDLL(str(file))


@pytest.fixture(autouse=True)
def machine(nvml, table, monkeypatch):
    def start_cuda():
        pytest.fail("this starts CUDA, after which a forked worker cannot use it")

    monkeypatch.setattr(gpus, "_nvml", lambda: nvml)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", start_cuda)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start_cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def report(*args, **options):
    return str(convert(nn.Sequential(nn.Linear(16, 16)), *args, tokens=4096, **options))


@pytest.mark.parametrize(
    ("visible", "rates", "advised"),
    [
        ("0,1", "the H100.", True),
        ("1,0", "the B200.", True),
        ("2", "none are known for NVIDIA A100", False),
        ("", "no GPU was found", False),
        ("7", "no GPU was found", False),
    ],
)
def test_the_report_is_for_the_first_visible_gpu(monkeypatch, visible, rates, advised):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert rates in report() and (ADVICE in report()) == advised


def test_the_drivers_version():
    assert gpus.driver_version() == "580.65.06"


def test_the_advice_lasts_until_the_recipes_gemms_are_timed(table):
    def time(*families, gpu="NVIDIA H100 80GB HBM3"):
        packaged = tiles.read(tiles.PACKAGED)["sm_90"]
        entries = {name: {"large": packaged[name]["large"]._replace(gpu=gpu)} for name in families}
        tiles.write(table, {"sm_90": entries})
        choice.forget()

    assert "(chunked, fast) was never timed against cuBLAS on the NVIDIA H100" in report()
    assert ADVICE not in report(backend="reference") + report(backend="cublas")
    time("fast", "chunked", gpu="NVIDIA H100 80GB HBM3e")
    assert "(chunked, fast) was never timed" in report()
    time("fast")
    assert "(chunked) was never timed" in report()
    time("fast", "chunked", gpu="NVIDIA H100 80GB HBM3 MIG 3g.40gb")
    assert ADVICE not in report() and "(blockwise) was never timed" in report("blockwise")


def test_a_broken_table_is_reported_and_the_model_converted(table):
    table.write_text("{")
    assert "tiles.json is not a tile table" in report()
