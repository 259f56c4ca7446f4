"""The product of `gemm_blockwise` on sm_90, with warps that specialize. Tiles are 128×128.

One group of warps loads. Two more take half of the rows each and run out of step, so that one
scales its sums while the other multiplies. The compiler does this only for 4 warps, descriptors
that are made on the device, and a loop that carries nothing but the sums.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.gemm_blockwise import step_scales
from fp8train.kernels.triton.gemm_parts import finish_tile
from fp8train.kernels.triton.gemm_tiles import find_tile
from fp8train.kernels.triton.memory import block_scale_offsets


@triton.jit(do_not_specialize=["M"])
def gemm_specialized(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    out: tl.tensor,
    extras: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    A_SQUARE: tl.constexpr,
    B_SQUARE: tl.constexpr,
) -> None:
    a_tiles = tl.make_tensor_descriptor(a, [M, K], [K, 1], [128, 128])
    b_tiles = tl.make_tensor_descriptor(b, [N, K], [K, 1], [128, 128])
    out_tiles = tl.make_tensor_descriptor(out, [M, N], [N, 1], [128, 128])
    tiles = tl.cdiv(M, 128) * tl.cdiv(N, 128)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), warp_specialize=True):
        tile = find_tile(index, None, M, N, 128, 128)
        top, left, _ = tile
        acc = tl.zeros([128, 128], tl.float32)
        for step in range(tl.cdiv(K, 128)):
            # The scales are asked for before the product and used after it, to hide their latency.
            down = step_scales(a_scales, step, top, M, 128, A_SQUARE, False)
            if B_SQUARE:
                across = tl.load(b_scales + block_scale_offsets(left // 128, step, tl.cdiv(N, 128)))
            else:
                across = step_scales(b_scales, step, left, N, 128, False, False)
            product = tl.dot(a_tiles.load([top, step * 128]), b_tiles.load([left, step * 128]).T)
            if B_SQUARE:
                acc += product * (down * across)[:, None]
            else:
                acc += product * (down[:, None] * across[None, :])
        finish_tile(acc, out_tiles, None, None, extras, None, tile, M, N, "none", True, False)
