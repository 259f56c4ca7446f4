"""The launches of the grouped GEMMs that `doctor --target` compiles."""

import functools
from collections.abc import Callable, Iterator

import torch

from fp8train.doctor.gemm_checks import PAIRS
from fp8train.formats import Scheme
from fp8train.formats.grouped import GroupedTensor, even_groups
from fp8train.kernels import triton as backend
from fp8train.kernels.choice import usual_family
from fp8train.kernels.interface import GroupedEpilogue, allocate_grouped

_CPU = torch.device("cpu")
_SHAPE = (4, 1024, 2048, 1536)

# A GEMM is "outer", or has ragged rows that it leaves "padded", "scattered" or "summed". sm_90 has
# each family and each epilogue; the others have what they compile differently.
_BLACKWELL = [
    ("mxfp8", "summed"),
    ("nvfp4", "scattered"),
    ("nvfp4", "outer"),
    ("tensor chunked", "outer"),
]
_CASES = {
    89: [("tensor fast", "scattered"), ("blockwise 128×128", "summed"), ("row chunked", "outer")],
    90: [
        ("tensor fast", "padded"),
        ("row fast", "scattered"),
        ("tensor chunked", "summed"),
        ("row promoted", "padded"),
        ("blockwise 128×128", "padded"),
        ("nvfp4", "padded"),
        ("tensor fast", "outer"),
        ("tensor chunked", "outer"),
        ("row promoted", "outer"),
        ("blockwise 1×128", "outer"),
        ("mxfp8", "outer"),
    ],
    100: _BLACKWELL,
    120: _BLACKWELL,
}


def _operand(scheme: Scheme, number: int, height: int, width: int, across: bool) -> GroupedTensor:
    like, groups = torch.empty((1, width), device=_CPU), even_groups(number, height, _CPU)
    cast = allocate_grouped(like, groups, scheme, scheme, None)
    q = cast.columnwise if across else cast.rowwise
    assert q is not None
    return q


def arguments(
    pair: str, form: str, dtype: torch.dtype, shape: tuple[int, ...] = _SHAPE, across: bool = True
) -> tuple:
    """Uninitialised ones. `shape` has the number of groups, the rows of each, K and N."""
    (first, second, interval), (number, height, depth, cols) = PAIRS[pair], shape
    a = _operand(first, number, height, depth, form == "outer")
    if form == "outer":
        return a, _operand(second, number, height, cols, True), interval, dtype
    height, width = (depth, cols) if across else (cols, depth)
    b = _operand(second, number, height, width, across)
    rows, bias = a.groups.sources, torch.empty((number, cols), dtype=dtype, device=_CPU)
    epilogues = {
        "padded": GroupedEpilogue(cols, None, dtype),
        "scattered": GroupedEpilogue(cols, bias, dtype, rows[:, None], rows),
        "summed": GroupedEpilogue(cols, None, dtype, rows.view(-1, 2), rows, rows.float()),
    }
    return a, b, interval, epilogues[form]


def _launch(pair: str, form: str, dtype: torch.dtype, shape: tuple[int, ...] = _SHAPE) -> None:
    function = backend.grouped_outer if form == "outer" else backend.grouped_matmul
    function(*arguments(pair, form, dtype, shape))


def needs(pair: str, form: str, arch: int) -> dict[str, list[str]]:
    """The features that each kernel of a launch must have."""
    scheme, _, interval = PAIRS[pair]
    family = usual_family(scheme, interval, arch)
    products = {"bf16": "bf16 MMA", "mxfp8": "block-scale MMA", "nvfp4": "block-scale MMA"}
    gemm = [products.get(family, "FP8 MMA"), "TMA loads" if arch >= 90 else "16-byte loads"]
    gemm += ["loads run ahead"] * (arch >= 90)
    gemm += ["TMA stores"] * (arch >= 90 and form != "scattered")
    gemm += ["promotion"] * (arch < 100 and family in ("promoted", "chunked"))
    gemm += ["MMAs in flight"] * (arch == 90 and family in ("fast", "chunked", "bf16"))
    wide = ["16-byte loads"]
    return {"": gemm, "decode_blocks": wide, "sum_places": wide, "clear_rows": []}


def grouped_gemms(
    arch: int,
) -> Iterator[tuple[str, tuple[Callable[[], object], dict[str, list[str]]]]]:
    for pair, form in _CASES[arch]:
        # Master weights, and so their gradients, are often fp32.
        dtype = torch.float32 if form == "outer" and "fast" not in pair else torch.bfloat16
        run = functools.partial(_launch, pair, form, dtype)
        yield f"grouped {form} {pair}", (run, needs(pair, form, arch))
