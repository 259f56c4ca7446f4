import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchao.prototype.mx_formats.utils import from_blocked, to_blocked

from fp8train import quantize
from fp8train.formats import CompactTensor
from fp8train.formats.elements import E4M3
from fp8train.kernels import layout, matmul, swizzle_scales, unswizzle_scales
from fp8train.recipes import NVFP4
from tests.support import BACKENDS, DEVICE, RECIPES, assert_same_bits, raw

pytestmark = pytest.mark.gpu

pytest.importorskip("triton")

DATA_SHAPES = [
    (128, 128),
    (128, 16896),
    (16896, 128),
    (160, 128),
    (128, 96),
    (160, 96),
    (256, 16896),
]


def by_formula(scales, padding=0):
    rows, cols = scales.shape
    r, c, across = torch.arange(rows)[:, None], torch.arange(cols), -(-cols // 4)
    flat = torch.full((-(-rows // 128) * across * 512,), padding, dtype=torch.uint8)
    offsets = ((r // 128) * across + c // 4) * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4
    flat[offsets] = scales.view(torch.uint8)
    return flat.view(scales.dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", DATA_SHAPES, ids=str)
@pytest.mark.parametrize(("block", "dtype"), [(32, torch.float8_e8m0fnu), (16, E4M3)])
def test_each_direction_against_the_formula_and_torchao(backend, shape, block, dtype):
    device = BACKENDS[backend]
    for rows, cols in ((shape[0], shape[1] // block), (shape[1], shape[0] // block)):
        scales = torch.randint(1, 256, (rows, cols), dtype=torch.uint8).view(dtype)
        flat = swizzle_scales(scales.to(device), backend=backend)
        assert_same_bits(flat, by_formula(scales))
        assert torch.equal(raw(flat).cpu(), raw(to_blocked(scales.view(torch.uint8))))
        junk = by_formula(scales, padding=0xAB)
        back = unswizzle_scales(junk.to(device), rows, cols, backend=backend)
        assert back.is_contiguous()
        assert_same_bits(back, scales)
        assert torch.equal(raw(back).cpu(), raw(from_blocked(junk.view(torch.uint8), rows, cols)))


@pytest.mark.parametrize("backend", BACKENDS)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 70), st.booleans()), max_size=5))
def test_lists_of_mixed_shapes_round_trip(backend, entries):
    scales = [torch.randint(256, entry[:2], dtype=torch.uint8) for entry in entries]
    scales = [
        s.t().contiguous().t().view(E4M3) if e[2] else s
        for s, e in zip(scales, entries, strict=True)
    ]
    flats = swizzle_scales([s.to(BACKENDS[backend]) for s in scales], backend=backend)
    back = unswizzle_scales(
        flats, [e[0] for e in entries], [e[1] for e in entries], backend=backend
    )
    for original, flat, again in zip(scales, flats, back, strict=True):
        assert_same_bits(flat, by_formula(original))
        assert_same_bits(again, original)


def test_a_models_scales_convert_in_one_launch_each_way(launches):
    tensors = [
        quantize(torch.randn(*shape, device=DEVICE), recipe, columnwise=True, backend="reference")
        for recipe, shape in (("mxfp8", (130, 70)), ("nvfp4", (40, 300)), ("current", (3, 5)))
    ]
    back = layout.from_compact(layout.to_compact(tensors, "triton"), "triton")
    assert launches == ["move_scales"] * 2
    for q, again in zip(tensors, back, strict=True):
        assert_same_bits(again.scales, q.scales)
        assert_same_bits(again.columnwise.scales, q.columnwise.scales)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_layout_is_the_type(recipe):
    q = quantize(torch.randn(130, 71), recipe)
    (compact,) = layout.to_compact([q])
    assert isinstance(compact, CompactTensor) and compact.scales.is_contiguous()
    assert compact.data.shape == (130, 36 if recipe == "nvfp4" else 71)
    assert torch.equal(compact.dequantize(), q.dequantize())
    assert_same_bits(layout.from_compact([compact])[0].data, q.data)
    with pytest.raises(TypeError, match="qb must be a QuantizedTensor, got CompactTensor"):
        matmul(q, compact)
    with pytest.raises(TypeError, match="must be a CompactTensor, got QuantizedTensor"):
        layout.from_compact([q])


def test_compact_scales_cannot_be_slipped_into_a_gemm():
    q = quantize(torch.randn(128, 128), "mxfp8")
    q.scales = q.compact_scales()
    with pytest.raises(ValueError, match=r"needs scales of torch.uint8 \[512\], got .*\[128, 4\]"):
        matmul(q, q)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recipe", ["current", "blockwise", "nvfp4"])
def test_transposing_equals_the_columnwise_cast(backend, recipe):
    x = torch.randn(135, 201, device=BACKENDS[backend])
    q = quantize(x, recipe, columnwise=True, backend="reference")
    transposed = layout.transpose(q, backend)
    assert_same_bits(transposed.data, q.columnwise.data)
    assert_same_bits(transposed.scales, q.columnwise.scales)


def test_blocks_along_rows_cannot_be_transposed():
    with pytest.raises(ValueError, match="cannot be transposed"):
        layout.transpose(quantize(torch.ones(16, 16), NVFP4(square_weight_blocks=False)))


FLAT = torch.zeros(512, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: unswizzle_scales(FLAT, 129, 4),
            "flat: 129×4 scales take 1024 swizzled bytes, got 512",
        ),
        (lambda: unswizzle_scales([FLAT, FLAT], [1, 1], [4, 5]), r"flat\[1\]: 1×5 .* 1024 .* 512"),
        (
            lambda: unswizzle_scales([FLAT, FLAT], [1], [4, 4]),
            r"rows .* 2 tensors in flat, got \[1\]",
        ),
        (lambda: unswizzle_scales([FLAT], 1, 4), "rows must be a list"),
        (lambda: unswizzle_scales(FLAT, -1, 4), "integers of 0 or more"),
        (lambda: swizzle_scales([FLAT[None], FLAT[None].float()]), r"scales\[1\] .*uint8.*float32"),
        (lambda: swizzle_scales(FLAT), r"scales must be 2-D, got shape \[512\]"),
    ],
)
def test_errors_say_what_was_expected_and_which_tensor(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
