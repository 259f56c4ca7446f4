"""Each recipe's rounding in plain torch. Nothing here comes from fp8train or vLLM."""

import torch
import torch.nn.functional as F

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def spread(scales, block, shape):
    """One scale for each element of a matrix, from one for each block."""
    wide = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return wide[: shape[0], : shape[1]]


def _amaxes(x, block):
    return spread(F.max_pool2d(x.abs()[None], block, ceil_mode=True)[0], block, x.shape)


def _e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _e2m1(x):
    # Of two equally near values argmin takes the first, so the even codes come first.
    values = torch.cat([E2M1[::2], E2M1[1::2]])
    return values[(x.abs()[..., None] - values).abs().argmin(-1)] * x.sign()


def _nvfp4(x, block, gain):
    scales = _e4m3(_amaxes(x, block) * (gain / 6))
    return _e2m1(x * (gain / scales)).nan_to_num() * scales / gain


def weight(master, recipe, joined_amax):
    """What `recipe` makes of a weight. NVFP4's global scale covers all that is joined with it."""
    x = master.float()
    if recipe is None:
        return x.bfloat16().float()  # DeepSeek's router is trained in fp32
    if recipe == "nvfp4":
        return _nvfp4(x, (16, 16), torch.tensor(448.0 * 6) / joined_amax)
    if recipe in ("delayed", "current"):
        gain = torch.tensor(448.0) / x.abs().max()
        return _e4m3(x * gain) / gain
    block = {"rowwise": (1, x.shape[1]), "blockwise": (128, 128), "mxfp8": (1, 32)}[recipe]
    scales = (_amaxes(x, block) / 448).log2().ceil().exp2()
    return _e4m3(x / scales) * scales


def served_input(x, recipe, limit, nudge=1.0):
    """What a server should make of an input. `limit` is the largest that a static scale holds."""
    x = x.float()
    if recipe in (None, "mxfp8"):  # vLLM's MXFP8 emulation leaves inputs as they are
        return x
    if recipe == "nvfp4":
        return _nvfp4(x, (1, 16), nudge * 448 * 6 / limit)
    if recipe != "delayed":
        limit = _amaxes(x, (1, 128 if recipe == "blockwise" else x.shape[1]))
    gain = nudge * 448 / limit
    return _e4m3(x * gain) / gain


def without_ties(x, recipe, limit):
    """`x` with zeros for the inputs whose rounding depends on the last bit of a scale."""
    while True:
        low, high = (served_input(x, recipe, limit, nudge) for nudge in (1 - 1e-5, 1 + 1e-5))
        if not (ties := (low - high).abs() > 1e-3 * x.abs()).any():
            return x
        x = x.masked_fill(ties, 0)
