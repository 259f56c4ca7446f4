"""The GPUs that kernels are chosen for."""

from typing import NamedTuple


class Target(NamedTuple):
    arch: int  # the compute capability, as in sm_90
    processors: int
    shared_bytes: int  # the most that one program may use
    # The most programs of a cast's first pass. It is the same on every GPU, and so are the sums.
    first_pass: int = 2048


TARGETS = {
    "sm_89": Target(89, 142, 101_376),
    "sm_90": Target(90, 132, 232_448),
    "sm_100": Target(100, 148, 232_448),
    "sm_120": Target(120, 170, 101_376),
}
