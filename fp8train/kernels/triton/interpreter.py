"""Makes Triton's interpreter compute what an NVIDIA GPU does, and checks our kernels' addresses.

Left alone, the interpreter misrounds FP8 and bf16, multiplies bf16 as raw bits, and misreads or
lacks `dot_scaled` and inline assembly. This module leans on its private names, so its tests prove
each correction. Races and the short accumulator of FP8 tensor cores are not modelled.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8train.formats.elements import E4M3, E5M2, decode

_TORCH_TYPES = {
    "fp8e4nv": E4M3,
    "fp8e5": E5M2,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}
_Builder, _Handle = stock.InterpreterBuilder, stock.TensorHandle

_spans: list[tuple[int, int]] | None = None  # the address ranges that the running kernel may touch
_allowed: list[torch.Tensor] = []
_patched: set[bool] = set()


@functools.cache
def install() -> None:
    _wrap(_Builder, "create_fp_to_fp", _convert)
    _wrap(_Builder, "cast_impl", _convert)
    _wrap(_Builder, "create_dot", _dot)
    _wrap(_Builder, "create_masked_load", functools.partial(_checked, "load", 1))
    _wrap(_Builder, "create_masked_store", functools.partial(_checked, "store", 2))
    _wrap(_Builder, "create_atomic_rmw", functools.partial(_checked, "atomic", 3))
    _wrap(_Builder, "create_inline_asm", _inline_asm)
    _wrap(stock.GridExecutor, "__call__", _run_grid)
    _wrap(stock.ReduceOps, "apply_impl", _reduce)
    _wrap(stock, "_patch_lang", _patch_language)
    _wrap(stock, "_patch_lang_tensor", _patch_tensor)
    _wrap(stock.TritonSemantic, "dot_scaled", _accept_plain_formats)
    _Builder.create_dot_scaled = _dot_scaled
    # Hardware minimum and maximum return the other operand when one is NaN.
    _Builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    _Builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


# Number formats


def _as_torch(handle: Any) -> torch.Tensor:
    raw = torch.from_numpy(np.array(handle.data, order="C").reshape(-1).view(np.uint8))
    return raw.view(_TORCH_TYPES[handle.dtype.scalar.name]).view(handle.data.shape)


def _as_fp32(handle: Any) -> np.ndarray:
    return _as_torch(handle).float().numpy()


def _convert(original: Any, builder: Any, source: Any, to: Any, rounding: Any = None) -> Any:
    """Round to nearest even. FP8 saturates and has one NaN, as `cvt.rn.satfinite` does."""
    to = to.scalar
    between_floats = source.dtype.scalar.name in _TORCH_TYPES and to.name in _TORCH_TYPES
    if not between_floats or rounding == stock._ir.ROUNDING_MODE.RTZ:
        return original(builder, source, to, *([] if rounding is None else [rounding]))
    dtype, values = _TORCH_TYPES[to.name], _as_torch(source).float()
    if to.is_fp8():
        largest = torch.finfo(dtype).max
        values = values.clamp(-largest, largest).nan_to_num(float("nan"))
    raw = values.to(dtype).reshape(-1).view(torch.uint8).numpy()
    return _Handle(raw.view(stock._get_np_dtype(to)).reshape(source.data.shape), to)


def _dot(original: Any, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    a, b = (_Handle(_as_fp32(x), tl.float32) if x.dtype.scalar.is_floating() else x for x in (a, b))
    return original(builder, a, b, *rest)


def _block_scaled(data: np.ndarray, scales: Any, element: Any) -> np.ndarray:
    """The values of a K-major operand of `dot_scaled`."""
    codes, scale_codes = (
        torch.from_numpy(np.array(x, order="C").view(np.uint8)) for x in (data, scales.data)
    )
    values = decode(codes, element.name.lower()).double()
    factors = decode(scale_codes, "e4m3" if scales.dtype.scalar.is_fp8() else "e8m0")
    return (values * factors.repeat_interleave(values.shape[1] // factors.shape[1], 1)).numpy()


def _dot_scaled(builder: Any, *args: Any) -> Any:
    a, a_scales, a_element, b, b_scales, b_element, _, a_along_k, b_along_k, accumulator = args
    if not (a_along_k and b_along_k):
        raise NotImplementedError("dot_scaled is modelled for operands packed along K only")
    left, right = (
        _block_scaled(a.data, a_scales, a_element),
        _block_scaled(b.data.T, b_scales, b_element),
    )
    return _Handle((left @ right.T + accumulator.data).astype(np.float32), tl.float32)


def _accept_plain_formats(original: Any, *args: Any) -> Any:
    """Triton 3.6 wants the format names as constexpr, which its interpreter does not pass."""
    return original(*(_Name(arg) if isinstance(arg, str) else arg for arg in args))


class _Name(str):
    @property
    def value(self) -> str:
        return str(self)


# Inline assembly


class _AsmResult:
    def __init__(self, handle: Any) -> None:
        self.get_result = lambda index: handle


def _e2m1_pair(high: Any, low: Any) -> np.ndarray:
    """The nearest codes, the even one on a tie. NaN becomes the largest positive code."""
    even_first = np.array([0, 2, 4, 6, 1, 3, 5, 7])
    grid = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[even_first]

    def nearest(x: np.ndarray) -> np.ndarray:
        distance = np.abs(np.fmin(np.abs(x), 6)[..., None] - grid)
        return even_first[distance.argmin(-1)] + 8 * (np.signbit(x) & ~np.isnan(x))

    return nearest(high.data) << 4 | nearest(low.data)


def _e4m3_word(*operands: Any) -> np.ndarray:
    values = _Handle(np.stack([operand.data for operand in operands], -1), tl.float32)
    return _convert(None, None, values, tl.float8e4nv).data.view(np.uint32)[..., 0]


def _permuted_bytes(low: Any, high: Any, selector: Any) -> np.ndarray:
    """Four digits, the same in every element, each pick one of eight bytes."""
    digits = [int(selector.data.flat[0]) >> shift & 15 for shift in (0, 4, 8, 12)]
    if max(digits) > 7 or (selector.data != selector.data.flat[0]).any():
        raise NotImplementedError("prmt is modelled for one selector, without sign replication")
    pool = np.stack([low.data, high.data], -1).copy().view(np.uint8)
    return pool.take(digits, -1).view(np.uint32)[..., 0]


def _sigmoid(x: Any) -> np.ndarray:
    """Without the approximations, but with a subnormal result flushed to zero."""
    exact = 1 / (1 + np.exp(-x.data))
    return np.where(exact < np.finfo(np.float32).tiny, 0, exact)


# Keyed by the whole text, so that a change to the assembly cannot go unmodelled.
_ASSEMBLY: dict[str, Callable[..., np.ndarray]] = {
    "prmt.b32 $0, $1, $2, $3;": _permuted_bytes,
    "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, $1, $2; cvt.u32.u8 $0, pair; }": _e2m1_pair,
    "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; "
    "cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }": _e4m3_word,
    "{ .reg .f32 t; mul.rn.f32 t, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 t, t; "
    "add.rn.f32 t, t, 0f3F800000; rcp.approx.ftz.f32 $0, t; }": _sigmoid,
    "{ .reg .f32 r, s, e; rsqrt.approx.ftz.f32 r, $1; mul.rn.f32 s, $1, r; "
    "mul.rn.f32 r, r, 0f3F000000; neg.f32 e, s; fma.rn.f32 e, e, s, $1; "
    "fma.rn.f32 $0, e, r, s; }": lambda x: np.sqrt(x.data),
    "{ .reg .f32 r, e; rcp.approx.ftz.f32 r, $1; fma.rn.f32 e, $1, r, 0fBF800000; "
    "neg.f32 e, e; fma.rn.f32 $0, r, e, r; }": lambda x: np.reciprocal(x.data),
    "cvt.f32.f16 $0, $1;": _as_fp32,
    "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;": _as_fp32,  # a pair of bf16
}


def _inline_asm(original: Any, builder: Any, asm: str, constraints: str, *args: Any) -> Any:
    if asm == "mov.b32 $0, $1;":
        return _AsmResult(args[0][0])
    if asm not in _ASSEMBLY:
        return original(builder, asm, constraints, *args)
    operands, (result_type,) = args[:2]
    result = _ASSEMBLY[asm](*operands).astype(stock._get_np_dtype(result_type.scalar))
    return _AsmResult(_Handle(result, result_type.scalar))


# The language


def _patch_tensor(original: Any, tensor: Any, scope: Any) -> None:
    """Triton 3.6 cannot take a run-time loop bound under numpy 2.4."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _reduce(original: Any, reduction: Any, tensors: Any) -> Any:
    """Left alone, a reduction by a function of our own calls it once for each element."""
    if reduction.combine_fn.fn.__name__ == "larger_or_nan":
        return reduction.min_max(tensors[0], np.max)
    return original(reduction, tensors)


def _patch_language(original: Any, function: Any) -> Any:
    """Patch once per launch, not on each call of a device function, which is most of the time.

    Triton's own functions see the language as `core`, and ours see it as `tl`.
    """
    own = function.__module__.startswith("triton.")
    if _spans is not None and own in _patched:
        return None
    _patched.add(own)
    return original(function)


# Bounds


@contextlib.contextmanager
def allow(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Let kernels touch `tensors` too, although they are not among their arguments."""
    _allowed.extend(tensors)
    try:
        yield
    finally:
        _allowed.clear()


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """From the first element to past the last: for a view, less than its storage."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return start, start + (last + 1) * tensor.element_size() if tensor.numel() else start


def _tensors(argument: Any) -> Iterator[torch.Tensor]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from _tensors(item)
    elif isinstance(argument, TensorDescriptor):
        yield argument.base
    elif isinstance(argument, torch.Tensor):
        yield argument


def _run_grid(original: Any, executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Other people's kernels may reach memory in ways that we cannot see, so they go unchecked."""
    global _spans
    if not executor.fn.__module__.startswith("fp8train."):
        return original(executor, *args, **kwargs)
    _spans = [_span(tensor) for tensor in _tensors((*args, *kwargs.values(), *_allowed))]
    _patched.clear()
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            return original(executor, *args, **kwargs)
    finally:
        _spans = None


def _checked(what: str, mask_at: int, original: Any, builder: Any, *args: Any, **kw: Any) -> Any:
    if _spans is not None:
        pointers = args[1 if what == "atomic" else 0].data
        touched = pointers[np.broadcast_to(np.asarray(args[mask_at].data, bool), pointers.shape)]
        # One access stays within one tensor.
        if touched.size:
            low, high = int(touched.min()), int(touched.max())
            if not any(start <= low and high < end for start, end in _spans):
                raise IndexError(f"out-of-bounds {what} at {low:#x}..{high:#x}")
    return original(builder, *args, **kw)
