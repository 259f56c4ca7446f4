"""Meta's FP8 Llamas: `quant_method: fbgemm_fp8`, with a scale for each output."""

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.layouts.reader import Reader

NAME = "fbgemm_fp8"

_BOUNDS = ("input_scale_ub", "activation_scale_ub")


def read(reader: Reader) -> Contents:
    reader.leave_out(
        (name for name in reader.rest if name.rpartition(".")[2] in _BOUNDS),
        "bounds on input scales, such as {}, are left out; frozen layers do not clip their inputs",
    )
    for key in reader.weights_with("weight_scale"):
        reader.add(key, ["row"])
    return reader.finish(NAME)
