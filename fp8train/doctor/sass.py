"""Following the flow of control through a listing of SASS, NVIDIA's machine code."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Instruction(NamedTuple):
    address: int
    conditional: bool
    opcode: str
    operands: str

    @property
    def target(self) -> int | None:
        """Where it branches to, if it is a branch."""
        found = self.opcode.startswith("BRA") and re.search(r"0x[0-9a-f]+", self.operands)
        return int(found[0], 16) if found else None


def parse(listing: str) -> list[Instruction]:
    found = re.findall(r"/\*([0-9a-f]+)\*/\s+(@\S+ )?([A-Z][\w.]*) ?([^;\n]*);", listing)
    return [
        # A branch may also have its condition among its operands.
        Instruction(int(address, 16), bool(guard) or (op[:3] == "BRA" and "," in rest), op, rest)
        for address, guard, op, rest in found
    ]


def drains_in_every_step(code: Sequence[Instruction]) -> bool:
    """Whether Hopper's asynchronous MMAs are all waited for on every way round their loop."""
    place = {instruction.address: index for index, instruction in enumerate(code)}

    def successors(index: int) -> list[int]:
        one = code[index]
        drains = one.opcode == "WARPGROUP.DEPBAR.LE" and "0x0" in one.operands.split()
        ends = drains or one.opcode == "EXIT" or one.target is not None
        following = [index + 1] if (one.conditional or not ends) and index + 1 < len(code) else []
        return following if one.target is None else [*following, place[one.target]]

    def returns(start: int) -> bool:
        seen, waiting = set(), successors(start)
        while waiting:
            if (index := waiting.pop()) not in seen:
                seen.add(index)
                waiting += successors(index)
        return start in seen

    return not any(returns(index) for index, one in enumerate(code) if "GMMA" in one.opcode)


def fetches_before_any_loop(code: Sequence[Instruction]) -> bool:
    """Whether TMA starts outside the MMAs' loops, so that one pipeline runs through all tiles."""
    first = next((one.address for one in code if one.opcode.startswith("UTMALDG")), None)
    product = next((one.address for one in code if re.match(r"\w+MMA", one.opcode)), None)
    if first is None or product is None:
        return False
    return not any(
        one.target is not None and one.target <= first and one.address >= product for one in code
    )


def instructions_per_tile(code: Sequence[Instruction]) -> int:
    """What each thread issues for one tile: the longest loop that loads, or else the whole kernel.

    The slow paths that follow the last exit, such as that of a division, do not count.
    """
    end = max(index for index, one in enumerate(code) if one.opcode == "EXIT")
    if code[end].conditional:  # a loop may hold the last exit, and then end with a branch back
        end = next(index for index in range(end, len(code)) if code[index].target is not None)
    loops = [
        [one for one in code if branch.target <= one.address <= branch.address]
        for branch in code[: end + 1]
        if branch.target is not None and branch.target <= branch.address
    ]
    loading = (loop for loop in loops if any(one.opcode.startswith("LDG") for one in loop))
    return sum(one.opcode != "NOP" for one in max(loading, key=len, default=code[: end + 1]))


def unpacks_unwritten_register(code: Sequence[Instruction]) -> bool:
    """The sign of a ptxas 12 fault: two FP8 codes are taken from a register that is not set."""
    written: set[int] = set()
    for _, _, opcode, operands in code:
        unpacked = re.match(r"R\d+, R(\d+)\S*, 0xffff,", operands)
        if opcode == "LOP3.LUT" and unpacked and int(unpacked[1]) not in written:
            return True
        if result := re.match(r"(?:P\w, )?R(\d+)", operands):
            width = 2 if re.search(r"\.64|WIDE|88\.2", opcode) else 1
            width = 4 if re.search(r"\.128|88\.4", opcode) else width
            written.update(range(int(result[1]), int(result[1]) + width))
    return False
