"""Reading a compiled kernel's resources and instructions."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton

from fp8train.doctor import sass
from fp8train.kernels.targets import Target

_TENSOR_MEMORY_COLUMNS = 512

# What shows each feature in the SASS or PTX, by architecture; 0 stands for any other.
_SIGNS = {
    "FP8 MMA": {90: r"\bQGMMA", 100: r"\bUTCQMMA", 0: r"\bQMMA"},
    "bf16 MMA": {90: r"\bHGMMA\S*BF16", 0: r"\bHMMA\S*BF16"},
    "block-scale MMA": {0: r"mma\S*\.block_scale"},
    "TMA loads": {0: r"\bUTMALDG"},
    "TMA stores": {0: r"\bUTMASTG"},
    "16-byte loads": {0: r"\bLDG(?:STS)?\.E\S*\.128"},
    # 0 * x + y, which is how a cast turns inf into NaN; an optimizer might fold it away.
    "inf check": {0: r"fma\.rn\.f32(?:x2)? "},
    "FP4 conversion": {0: r"F2FP\.SATFINITE\.E2M1"},
    # An fp32 addition for at least 32 accumulators, in a kernel whose epilogue adds nothing.
    "promotion": {0: r"(?s)(?:\bFADD\b.*?){32}"},
    "specialized warps": {0: r"\bUSETMAXREG"},
}
# Features that no pattern shows, and the fault that their absence is.
_ABSENCES = {
    "MMAs in flight": "the tensor cores drain in every step",
    "loads run ahead": "its loads wait for each tile or step to begin",
    "wide shared stores": "it stores single bytes to shared memory",
}


@dataclass
class MachineCode:
    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_memory: int
    text: str

    def has(self, feature: str, arch: int) -> bool:
        if feature == "MMAs in flight":
            return not sass.drains_in_every_step(sass.parse(self.text))
        if feature == "loads run ahead":
            return sass.fetches_before_any_loop(sass.parse(self.text))
        if feature == "wide shared stores":
            return re.search(r"\bSTS\.[US]8\b", self.text) is None
        signs = _SIGNS[feature]
        return re.search(signs.get(arch, signs[0]), self.text) is not None

    def faults(self, target: Target, features: Iterable[str]) -> list[str]:
        missing = (feature for feature in features if not self.has(feature, target.arch))
        found = [_ABSENCES.get(feature, f"no {feature}") for feature in missing]
        if self.spill_bytes:
            found.append(f"spills {self.spill_bytes} bytes")
        if self.shared_bytes > target.shared_bytes:
            found.append(f"needs more shared memory than the {target.shared_bytes} bytes there are")
        if self.tensor_memory > _TENSOR_MEMORY_COLUMNS:
            found.append(f"needs {self.tensor_memory} columns of tensor memory")
        # ptxas warning C7515, which Triton hides: every wgmma then ends its own group.
        products = re.findall(r"\b[QH]GMMA[^;]*", self.text)
        if len(products) > 1 and all("gsb0" in product for product in products):
            found.append("its wgmma instructions are serialized")
        if sass.unpacks_unwritten_register(sass.parse(self.text)):
            found.append("ptxas miscompiled it: a register is read before it is written")
        return found


def disassemble(kernel: Any) -> MachineCode:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", str(cubin)]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {key: int(value) for key, value in re.findall(r"\b(REG|STACK):(\d+)", listing)}
    tensor_memory = getattr(kernel.metadata, "tmem_size", None) or 0
    # A stack that is never read back holds the arguments of a call, not spilled registers.
    spilled = usage["STACK"] if re.search(r"\bLDL\b", listing) else 0
    text = listing + kernel.asm["ptx"]
    return MachineCode(
        kernel.name, usage["REG"], spilled, kernel.metadata.shared, tensor_memory, text
    )
