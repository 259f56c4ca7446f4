"""Calling a compiled kernel's C launcher without the Python that Triton wraps round it.

That Python is a seventh of a layer's host time. This is the only file that knows the launcher's
private arguments, and only for the versions that it names. The tests hold it to the very bytes that
Triton's own launch gives the driver.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import triton
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.runtime.driver import driver
from triton.tools.tensor_descriptor import TensorDescriptor

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
KNOWN_VERSIONS = ((3, 6), (3, 7), (3, 8), (3, 9))

Call = Callable[[int, Sequence[Any]], None]


def bind(compiled: Any, grid: tuple[int, ...], example: Sequence[Any]) -> Call | None:
    """A function of the stream and the arguments, or None if only Triton can launch this kernel.

    Where `example` has a descriptor, the function takes a tensor of that shape and those strides.
    """
    launcher = compiled.run
    if VERSION not in KNOWN_VERSIONS or launcher.global_scratch_size:
        return None
    launch, oldest = launcher.launch, VERSION == (3, 6)
    places = [at for at, arg in enumerate(example) if isinstance(arg, TensorDescriptor)]
    if places:
        launch = inspect.getclosurevars(launch).nonlocals["launcher"]
    utils = driver.active.utils
    encode = utils.fill_tma_descriptor if oldest else utils.fill_tma_descriptor_tiled
    described: list[tuple[int, tuple, tuple]] = []
    for at, form in zip(places, compiled.metadata.tensordesc_meta or (), strict=True):
        if form["fp4_padded"]:
            return None
        shape, strides = tuple(example[at].shape), tuple(example[at].strides)
        element = (form["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[form["elem_type"]])
        layout = (form["swizzle"], *element, form["block_size"], shape, strides, 0)
        # Last first, since each descriptor takes several places.
        described.insert(0, (at, layout, shape + strides))

    flags = (launcher.launch_cooperative_grid, launcher.launch_pdl)
    no_scratch, no_hooks = (None, None), (compiled.packed_metadata, None, None, None)
    fixed: tuple
    if oldest:
        fixed = (compiled.function, *flags, *no_scratch, *no_hooks)
    else:
        types = (launcher.arg_annotations, launcher.kernel_signature)
        fixed = (compiled.function, *flags, *no_hooks, *no_scratch, *types)
    x, y, z = grid

    def call(stream: int, args: Sequence[Any]) -> None:
        if described:
            args = list(args)
            for at, layout, sizes in described:
                args[at : at + 1] = (encode(args[at].data_ptr(), *layout), *sizes)
        if oldest:
            launch(x, y, z, stream, *fixed, *args)
        else:
            launch(x, y, z, stream, *fixed, args)

    return call
