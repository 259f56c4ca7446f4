"""Compiling, for a named GPU, what real launches would, and judging the machine code."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fp8train.doctor import sass
from fp8train.doctor.gemm_checks import CHUNK, Matmul, specialized_entry, with_entry
from fp8train.doctor.grouped_cast_launches import grouped_casts
from fp8train.doctor.grouped_gemm_launches import grouped_gemms
from fp8train.doctor.machine_code import MachineCode, disassemble
from fp8train.doctor.stub_driver import compiling_for
from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.elements import E4M3
from fp8train.kernels import triton as backend
from fp8train.kernels.adamw_tensors import GROUP
from fp8train.kernels.bounds import PROMOTION_DEPTH
from fp8train.kernels.interface import Delayed, Epilogue, Producer, allocate
from fp8train.kernels.targets import TARGETS
from fp8train.kernels.triton import cast_block, cast_row, cast_tensor, nvfp4_tiles, optimizer
from fp8train.optim import Fp8AdamW
from fp8train.recipes import resolve
from fp8train.scaling.slots import new_counter, new_slot

SIZE = 4096
_CPU = torch.device("cpu")
_WIDE = ["16-byte loads"]

# A launch, and the features that its kernels need: all of them, or those that a name picks out.
Launch = tuple[Callable[[], object], dict[str, list[str]]]


def _matrix(
    rows: int = SIZE, cols: int = SIZE, dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    return torch.empty((rows, cols), dtype=dtype, device=_CPU)


def _cast(
    recipe: Any, role: str, x: torch.Tensor, both: bool = True, producer: Producer | None = None
) -> None:
    chosen = resolve(recipe)
    slot, delay, delayed = new_slot(chosen, role, _CPU), chosen.delay, None
    if slot is not None and delay is not None:
        delayed = Delayed(slot.gain, slot.pending, delay.guard_window * delay.guard)
    columnwise = chosen.columnwise_scheme(role) if both else None
    counter = new_counter(chosen, role, 0, _CPU)
    column_sum = x.dtype if role == "grad" else None
    backend.cast(x, chosen.scheme(role), columnwise, delayed, counter, column_sum, producer)


def _gemm(
    a: Scheme,
    b: Scheme,
    promote_every: int,
    epilogue: Epilogue,
    shape: tuple[int, int, int] = (SIZE,) * 3,
    matmul: Matmul = backend.matmul,
) -> None:
    rows, depth, cols = shape
    like = _matrix(1, 1)
    matmul(allocate(a, rows, depth, like), allocate(b, cols, depth, like), promote_every, epilogue)


def _cast_needs(recipe: str) -> list[str]:
    return _WIDE + ["wide shared stores"] * bool(resolve(recipe).scheme("input").block_cols)


def _casts(arch: int) -> Iterator[tuple[str, Launch]]:
    x, vector, moments = _matrix(), _matrix()[0], _matrix(1, SIZE, torch.float32)[0]
    wide = {"": _WIDE}
    for recipe in ("delayed", "current", "rowwise", "blockwise", "mxfp8"):
        features = {"": _cast_needs(recipe) + ["inf check"] * (recipe in ("delayed", "current"))}
        yield f"cast {recipe} grad", (functools.partial(_cast, recipe, "grad", x), features)
    # Master weights are often fp32, and the compiler lays those tiles out differently.
    master = _matrix(dtype=torch.float32)
    for recipe in ("delayed", "rowwise", "blockwise", "mxfp8", "nvfp4"):
        launch = functools.partial(_cast, recipe, "weight", master)
        yield f"cast {recipe} fp32 weight", (launch, {"": _cast_needs(recipe)})
    yield "cast transposed fp32 weight", (lambda: _cast("delayed", "weight", master.t()), wide)
    yield "cast unguarded", (lambda: _cast({"guard": False}, "input", x), wide)
    yield "cast mxfp8 ragged", (lambda: _cast("mxfp8", "input", _matrix(SIZE, 1001)), {})
    yield "cast 1×1", (lambda: _cast("delayed", "grad", _matrix(1, 1)), {})
    for role in ("input", "grad"):
        native = ["FP4 conversion"] * (arch >= 100 and role != "grad")
        yield (
            f"cast nvfp4 {role}",
            (functools.partial(_cast, "nvfp4", role, x), {"": _cast_needs("nvfp4") + native}),
        )
    for producer in (
        Producer("norm", (moments, moments, vector, vector)),
        Producer("swiglu", (x,)),
    ):
        launch = functools.partial(_cast, "delayed", "input", x, False, producer)
        yield f"cast after {producer.kind}", (launch, wide)
    yield "norm moments", (lambda: backend.row_moments(x, 1e-5, True), wide)
    yield "norm backward", (lambda: backend.norm_backward(x, x, moments, moments, vector), wide)
    yield "swiglu backward", (lambda: backend.swiglu_backward(x, x, x), wide)
    yield "transpose", (lambda: backend.transpose(_matrix(dtype=E4M3), SIZE), wide)
    scales = _matrix(SIZE, 128, torch.uint8)
    yield "swizzle", (lambda: backend.swizzle([scales]), wide)
    yield "unswizzle", (lambda: backend.unswizzle([scales.flatten()], [(SIZE, 128)]), wide)
    slot = new_slot(resolve("delayed"), "input", _CPU)
    assert slot is not None
    yield "scale update", (lambda: backend.update([slot]), {})


def _gemms(arch: int) -> Iterator[tuple[str, Launch]]:
    loads = ["TMA loads", "TMA stores"] if arch >= 90 else _WIDE
    fp8, promotes, in_flight = ["FP8 MMA", *loads], ["promotion"], ["MMAs in flight"] * (arch == 90)
    if arch >= 100:
        promotes = []
    fast, chunked = {"": fp8 + in_flight}, {"": fp8 + promotes + in_flight}
    promoted, blockwise = {"": fp8 + promotes}, {"": fp8}
    tensor, grad, row = Scheme("tensor"), Scheme("tensor", "e5m2"), Scheme("row")
    strip, square = Scheme("block"), Scheme("block", block_rows=128)
    one, small = torch.ones(1, dtype=torch.float32, device=_CPU), (256, SIZE, 256)
    plain, biased, wide = Epilogue(), Epilogue(_matrix()[0]), Epilogue(out_dtype=torch.float32)
    short = PROMOTION_DEPTH

    def gemm(*arguments: Any, **options: Any) -> Callable[[], None]:
        return functools.partial(_gemm, *arguments, **options)

    yield "GEMM tensor fast", (gemm(tensor, tensor, 0, biased), fast)
    yield "GEMM tensor chunked", (gemm(grad, tensor, CHUNK, plain), chunked)
    yield "GEMM tensor fp32 out", (gemm(grad, tensor, CHUNK, wide), chunked)
    yield "GEMM tensor small", (gemm(grad, tensor, CHUNK, plain, small), chunked)
    yield "GEMM tensor fast fp32 out", (gemm(grad, tensor, CHUNK, wide, (SIZE, CHUNK, SIZE)), fast)
    yield "GEMM tensor promoted", (gemm(grad, tensor, short, plain), promoted)
    yield "GEMM tensor promoted small", (gemm(grad, tensor, short, wide, small), promoted)
    yield "GEMM tensor FP8 out", (gemm(tensor, grad, 0, Epilogue(None, one, one, E4M3)), fast)
    yield "GEMM row fast", (gemm(row, row, 0, biased), fast)
    yield "GEMM row chunked", (gemm(row, row, CHUNK, plain), chunked)
    yield "GEMM row promoted", (gemm(row, row, short, plain), promoted)
    yield "GEMM blockwise 128×128", (gemm(strip, square, short, biased), blockwise)
    yield "GEMM blockwise 1×128", (gemm(strip, strip, short, wide), blockwise)
    yield "GEMM blockwise small", (gemm(strip, square, short, plain, small), blockwise)
    if arch == 90:
        matmul, needs = with_entry(specialized_entry()), {"": [*fp8, "specialized warps"]}
        yield "GEMM specialized 128×128", (gemm(strip, square, short, biased, matmul=matmul), needs)
        yield "GEMM specialized 1×128", (gemm(strip, strip, short, wide, matmul=matmul), needs)
    ragged, odd_shape = {"": ["FP8 MMA", loads[0], *in_flight]}, (SIZE, SIZE, SIZE + 1)
    yield "GEMM ragged N", (gemm(tensor, tensor, 0, plain, odd_shape), ragged)
    yield "GEMM ragged N chunked", (gemm(grad, tensor, CHUNK, wide, odd_shape), ragged)
    yield "GEMM 1×1×1", (gemm(row, tensor, short, plain, (1, 1, 1)), ragged)
    odd = QuantizedTensor(_matrix(SIZE, 1001, E4M3), one, tensor, (SIZE, 1001))
    yield "GEMM ragged K", (lambda: backend.matmul(odd, odd, short, plain), {"": ["FP8 MMA"]})
    for name in ("mxfp8", "nvfp4"):
        scheme = resolve(name).scheme("input")
        native = {"": ["block-scale MMA", *loads]}
        decoded = {"decode_blocks": _WIDE, "gemm_dense": ["bf16 MMA", *loads, *in_flight]}
        features = native if arch >= 100 else decoded
        yield f"GEMM {name}", (gemm(scheme, scheme, short, biased), features)
        yield f"GEMM {name} small fp32 out", (gemm(scheme, scheme, short, wide, small), features)


def _adamw() -> Iterator[tuple[str, Launch]]:
    def step(shape: tuple[int, ...], dtype: torch.dtype) -> None:
        parameter = torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=_CPU))
        parameter.grad = torch.empty_like(parameter)
        Fp8AdamW([parameter], backend="triton").step()

    wide, bind = {"": _WIDE}, functools.partial
    yield "AdamW bf16", (bind(step, (256, 256), torch.bfloat16), wide)
    yield "AdamW fp32", (bind(step, (256, 256), torch.float32), wide)
    yield "AdamW small bf16", (bind(step, (256,), torch.bfloat16), wide)
    yield "AdamW ragged bf16", (bind(step, (256, 255), torch.bfloat16), {})


@functools.cache
def launches(target: str) -> dict[str, Launch]:
    arch = TARGETS[target].arch
    return dict(
        [*_gemms(arch), *grouped_gemms(arch), *_casts(arch), *grouped_casts(arch), *_adamw()]
    )


def _instructions_per_element(kernel: Any, code: MachineCode) -> float | None:
    """For a cast or AdamW, which reach the memory's bandwidth only if this is low."""
    threads = 32 * kernel.metadata.num_warps
    tiles = {
        "cast_tensor": cast_tensor.ROWS.value * cast_tensor.COLS.value,
        "cast_row": cast_row.ROWS.value * cast_row.COLS.value,
        "row_amaxes": cast_row.ROWS.value * cast_row.COLS.value,
        "cast_block": threads * cast_block.PATCH.value**2,
        "cast_nvfp4": nvfp4_tiles.TILE.value**2,
        "adamw_step": optimizer.tile_groups(code.has("16-byte loads", 0)) * GROUP,
    }
    name = code.name.removesuffix("_first").removesuffix("_second")
    elements = tiles.get(name.replace("grouped_", "cast_"))
    return elements and round(
        sass.instructions_per_tile(sass.parse(code.text)) * threads / elements, 1
    )


def inspect_launch(target: str, name: str) -> list[dict[str, Any]]:
    """One row for each kernel of the launch called `name`."""
    launch, features = launches(target)[name]
    with compiling_for(TARGETS[target]) as kernels:
        launch()
    rows = []
    for kernel in dict.fromkeys(kernels):
        code = disassemble(kernel)
        needed = features.get(code.name, features.get("", []))
        rows.append(
            {
                "kernel": code.name,
                "registers": code.registers,
                "spill_bytes": code.spill_bytes,
                "shared_bytes": code.shared_bytes,
                "instructions_per_element": _instructions_per_element(kernel, code),
                "features": [need for need in needed if code.has(need, TARGETS[target].arch)],
                "faults": code.faults(TARGETS[target], needed),
            }
        )
    if not rows:
        raise RuntimeError("it launched no kernel")
    return rows
