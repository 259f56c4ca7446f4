"""Launches through Triton's real C launcher, over the stub driver.

The interpreter must be off for these, so `test_machine_code.py` runs each `check_` in a worker.
"""

import contextlib
import ctypes
import gc
import itertools
import os
import re
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from triton.runtime import _allocation

import fp8train
from fp8train.bench import host
from fp8train.demo import config
from fp8train.demo.model import ByteModel, next_byte_loss
from fp8train.doctor import compiled as doctor
from fp8train.doctor import gemm_checks, grouped_gemm_launches, stub_driver
from fp8train.doctor.machine_code import disassemble
from fp8train.doctor.stub_driver import absent_gpu, compiling_for, watching
from fp8train.formats import Scheme
from fp8train.formats.elements import E4M3, E5M2, FLOAT_DTYPES
from fp8train.formats.grouped import even_groups
from fp8train.kernels import gpu_backend, scaled_mm, trust
from fp8train.kernels import triton as backend
from fp8train.kernels.interface import Delayed, Epilogue, Producer, allocate
from fp8train.kernels.samples import Samples
from fp8train.kernels.targets import TARGETS
from fp8train.kernels.triton import direct_launch, launching
from fp8train.kernels.triton.launching import Launcher
from fp8train.kernels.triton.swiglu import swiglu_gradients
from fp8train.optim import Fp8AdamW
from fp8train.recipes import resolve

H100 = TARGETS["sm_90"]


def given_to_the_driver(launch):
    """The kernel, the grid, and the bytes of each parameter."""
    declared = re.findall(
        r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^\n\[]*_param_\d+(?:\[(\d+)\])?",
        entry(launch.kernel),
    )
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    assert sizes
    values = [ctypes.string_at(launch.parameters[at], size) for at, size in enumerate(sizes)]
    return launch.kernel, launch.grid, values


def entry(kernel):
    return kernel.asm["ptx"].split(".entry")[1].split(")")[0]


def check_that_the_driver_gets_what_triton_would_give_it():
    assert direct_launch.VERSION in direct_launch.KNOWN_VERSIONS, "add this Triton, if this passes"
    given, run = [], Launcher.run

    def both_ways(launcher, on, args):
        run(launcher, on, args)
        launcher._through_triton(args)
        # Scratch memory is allocated anew for each launch.
        if not given[-1][0].metadata.global_scratch_size:
            assert len(given) == 2 and given[0] == given[1], given[0][0].name
        given.clear()

    for target in ("sm_89", "sm_90", "sm_100"):
        with (
            absent_gpu(TARGETS[target]),
            watching(lambda launch: given.append(given_to_the_driver(launch))),
            mock.patch.object(Launcher, "run", both_ways),
        ):
            for launch, _ in doctor.launches(target).values():
                launch()
                launch()


# Properties of the choice of kernel. Triton's own dispatch makes it, but nothing is compiled.


@contextlib.contextmanager
def without_compiling():
    """Yields a list of `(ours, Triton's)`: the kernel that each launch used, and should have."""
    picks, used, run = [], [], Launcher.run

    def compile(source, target, options, real=triton.compiler.compile):
        if Launcher.run is run:  # Triton keeps this function beyond the patch
            return real(source, target, options)
        return SimpleNamespace(name=source.name, _init_handles=lambda: None)

    def bind(kernel, grid, example):
        return lambda stream, args: used.append((kernel, descriptors(example)))

    def descriptors(args):
        return [(tuple(a.shape), tuple(a.strides)) for a in args if hasattr(a, "block_shape")]

    def both_ways(launcher, on, args):
        run(launcher, on, args)
        kernel, remembered = used.pop()
        assert remembered == descriptors(launcher._described(args))
        picks.append((kernel, launcher._through_triton(args, warmup=True)))

    launching.forget()
    with (
        mock.patch("triton.compiler.compile", compile),
        mock.patch.object(direct_launch, "bind", bind),
        mock.patch.object(Launcher, "run", both_ways),
    ):
        yield picks


def on_device(name, copy):
    """These GPUs are no other scenario's, since their kernels are not real."""
    return absent_gpu(TARGETS[name], copy + 1)


# Few choices of each kind, so that launches often differ from an earlier one in one respect.
devices = st.tuples(st.sampled_from(["sm_89", "sm_90", "sm_100"]), st.integers(0, 1))
sizes = st.sampled_from([1, 16, 17, 48, 1040])
layouts = st.tuples(
    st.sampled_from(["rows", "columns", "padded", "odd", "sliced"]), st.sampled_from([0, 1, 16])
)
offsets = st.sampled_from([0, 1, 4])
floats = st.sampled_from(FLOAT_DTYPES)
recipes = st.sampled_from(
    ["delayed", "current", {"guard": False}, "rowwise", "blockwise", "mxfp8", "nvfp4"]
)


def laid_out(rows, cols, dtype, layout):
    kind, offset = layout
    strides = {
        "rows": (cols, 1),
        "columns": (1, rows),
        "padded": ((cols + 31) // 16 * 16, 1),
        "odd": (cols + 3, 1),
        "sliced": (2 * cols, 2),
    }[kind]
    memory = torch.zeros(offset + rows * strides[0] + cols * strides[1], dtype=dtype)
    return memory.as_strided((rows, cols), strides, offset)


def vector(length, offset, dtype=torch.float32):
    return torch.ones(length + offset, dtype=dtype)[offset:]


def cast_call(rows, cols, dtype, layout, recipe, role, directions, offset, sums, fused):
    recipe, x = resolve(recipe), laid_out(rows, cols, dtype, layout)
    schemes = recipe.scheme(role), recipe.columnwise_scheme(role)
    delayed = producer = None
    if recipe.delay:
        lanes = 1 + schemes[1].hadamard
        pending = None if offset == 4 else vector(lanes, offset)
        delayed = Delayed(vector(lanes, offset), pending, recipe.guard * recipe.guard_window)
    if fused and schemes[0].kind == "tensor":
        norm = (None, vector(rows, offset), vector(cols, offset, dtype), None)
        producer = Producer(
            fused, norm if fused == "norm" else (laid_out(rows, cols, dtype, layout),)
        )
    wanted = (scheme if asked else None for scheme, asked in zip(schemes, directions, strict=True))
    return "cast", (x, *wanted, delayed, vector(1, offset, torch.int64), sums, producer)


def matmul_call(rows, depth, cols, kinds, element, layout, offset, interval, out, bias):
    operands = []
    for count, kind, form in zip((rows, cols), kinds, (element, "e4m3"), strict=True):
        if kind in ("tensor", "row"):
            q = allocate(Scheme(kind, form), count, depth, torch.ones(1))
            q.data = laid_out(count, depth, q.data.dtype, layout)
            q.scales = vector(q.scales.numel(), offset).view(q.scales.shape)
        else:
            q = allocate(resolve(kind[0]).scheme(kind[1]), count, depth, torch.ones(1))
        operands.append(q)
    extra = vector(1, offset) if out.itemsize == 1 else None
    return "matmul", (
        *operands,
        interval,
        Epilogue(bias and vector(cols, offset, bias), extra, extra, out),
    )


def other_call(name, rows, cols, dtype, layout, offset):
    x = laid_out(rows, cols, dtype, layout)
    codes = laid_out(rows, cols, torch.uint8, layout)
    return name, {
        "row_moments": (x, 1e-5, bool(offset)),
        "norm_backward": (x, x, None, vector(rows, offset), vector(cols, offset, dtype)),
        "swiglu_backward": (x.contiguous(), x, x),
        "transpose": (laid_out(rows, (cols + 15) // 16 * 16, E4M3, layout), cols),
        "swizzle": ([codes, codes[:1]],),
        "unswizzle": (
            [vector(-(-rows // 128) * -(-cols // 4) * 512, offset, torch.uint8)],
            [(rows, cols)],
        ),
    }[name]


CALLS = {
    cast_call: {
        "rows": sizes,
        "cols": sizes,
        "dtype": floats,
        "layout": layouts,
        "recipe": recipes,
        "role": st.sampled_from(["weight", "grad"]),
        "directions": st.sampled_from([(True, True), (True, False), (False, True)]),
        "offset": offsets,
        "sums": st.sampled_from([None, torch.float32, torch.bfloat16]),
        "fused": st.sampled_from([None, None, "norm", "swiglu"]),
    },
    matmul_call: {
        "rows": sizes,
        "depth": sizes,
        "cols": sizes,
        "kinds": st.sampled_from(
            [
                *itertools.product(["tensor", "row"], repeat=2),
                *(
                    ((r, "input"), (r, b))
                    for r in ("blockwise", "mxfp8", "nvfp4")
                    for b in ("input", "weight")
                ),
            ]
        ),
        "element": st.sampled_from(["e4m3", "e5m2"]),
        "layout": layouts,
        "offset": offsets,
        "interval": st.sampled_from([0, 128, 256, 1024]),
        "out": st.sampled_from([*FLOAT_DTYPES, E5M2]),
        "bias": st.sampled_from([None, *FLOAT_DTYPES]),
    },
    other_call: {
        "name": st.sampled_from(
            ["row_moments", "norm_backward", "swiglu_backward", "transpose", "swizzle", "unswizzle"]
        ),
        "rows": sizes,
        "cols": sizes,
        "dtype": floats,
        "layout": layouts,
        "offset": offsets,
    },
}


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def check_that_a_remembered_kernel_is_tritons_pick():
    for make, choices in CALLS.items():
        choices = {**choices, "device": devices}

        @seeded(200)
        @given(st.fixed_dictionaries(choices), st.fixed_dictionaries(choices))
        def walk(make, first, second):
            """From one call to the other, changing one respect at a time."""
            for key in (None, *first):
                arguments = {**first, key: second[key]} if key else dict(first)
                with on_device(*arguments.pop("device")):
                    name, args = make(**arguments)
                    getattr(backend, name)(*args)
                assert picks and all(ours is tritons for ours, tritons in picks), (key, name)
                picks.clear()

        with without_compiling() as picks:
            walk(make)


def check_that_one_grouped_gemm_serves_any_groups_rows_and_layout():
    forms = st.sampled_from(["padded", "scattered", "summed", "outer"])

    def kernels(run, *arguments):
        picks.clear()
        run(*grouped_gemm_launches.arguments(*arguments))
        assert picks and all(ours is tritons for ours, tritons in picks)
        return [id(ours) for ours, _ in picks]

    @seeded(100)
    @given(st.sampled_from(list(gemm_checks.PAIRS)), forms, floats, sizes, sizes, devices)
    def compare(pair, form, dtype, depth, cols, device):
        run = backend.grouped_outer if form == "outer" else backend.grouped_matmul
        call, shape = (pair, form, dtype), (1, 1, depth, cols)
        with on_device(*device):
            real = kernels(run, *call, shape)
            for number, rows in ((16, 1), (3, 1100)):
                assert kernels(run, *call, (number, rows, depth, cols)) == real
            # Native NVFP4 takes shorter steps where the groups lie across.
            if pair != "nvfp4":
                assert kernels(run, *call, shape, False) == real
            # The self-check's samples are longer or shorter, but keep the remainders.
            kept = gpu_backend._grouped_as_for(run, *grouped_gemm_launches.arguments(*call, shape))
            with trust.trial():
                other = (3, 130, depth % 128 + (1024 if depth < 1024 else 256), cols)
                assert kernels(kept, *call, other) == real

    with without_compiling() as picks:
        compare()


def check_that_offsets_past_32_bits_get_their_own_kernel():
    memory = torch.empty(2**31 + 16, dtype=torch.uint8).view(E4M3)
    one, rest = torch.ones(1), torch.zeros(17, 16, dtype=E4M3).t().contiguous().t()
    with on_device("sm_89", 0), without_compiling() as picks:
        for stride in (2**31 - 16, 2**31, 32):
            scaled_mm(
                memory.as_strided((2, 16), (stride, 1)), rest[:16], one, one, backend="triton"
            )
    assert all(ours is tritons for ours, tritons in picks)
    assert picks[0][0] is picks[2][0] is not picks[1][0]


def check_that_small_samples_reach_the_real_kernel():
    for make, choices in CALLS.items():

        @seeded(400)
        @given(st.fixed_dictionaries(choices), devices)
        def compare(make, arguments, device):
            name, args = make(**arguments)
            # A single row or column has strides that say nothing, which only its real size keeps.
            small = 1 not in (arguments["rows"], arguments["cols"], arguments.get("depth"))
            with on_device(*device):
                getattr(backend, name)(*args)
                real, picks[:] = {id(ours) for ours, _ in picks}, []
                run = (
                    gpu_backend._matmul_as_for("ours", *args)
                    if name == "matmul"
                    else getattr(backend, name)
                )
                with trust.trial():
                    for case in getattr(Samples(small), name)(*args):
                        run(*case)
            reached, picks[:] = {id(ours) for ours, _ in picks}, []
            assert reached == real, (arguments, device)

        with without_compiling() as picks:
            compare(make)


def check_that_the_optimizers_samples_reach_the_real_kernel():
    def with_samples(*args, real=backend.adamw):
        real(*args)
        for case in Samples().adamw(*args):
            real(*case)

    kinds = itertools.product(FLOAT_DTYPES, [(64, 128), (64, 129), (8,), (1,)], [False, True])
    with without_compiling() as picks, on_device("sm_90", 1):
        for dtype, shape, correction in kinds:
            weight = torch.nn.Parameter(torch.zeros(shape, dtype=dtype))
            weight.grad = torch.zeros_like(weight)
            optimizer = Fp8AdamW([weight], correction=correction)
            optimizer._backend_for = lambda weight: SimpleNamespace(adamw=with_samples)
            optimizer.step()
            (real, _), (sampled, _) = picks[-2:]
            assert real is sampled, (dtype, shape)


def grouped_calls(number, rows, cols, dtype, layout, recipe, directions, offset, up, weighted):
    recipe, x = resolve(recipe), laid_out(rows, cols, dtype, layout)
    groups = even_groups(number, rows // number, x.device)
    schemes = recipe.scheme("grad"), recipe.columnwise_scheme("grad")
    wanted = [scheme if asked else None for scheme, asked in zip(schemes, directions, strict=True)]
    gain = laid_out(2, number, torch.float32, ("rows", number))
    delayed = recipe.delay and Delayed(gain, None, recipe.guard * recipe.guard_window)
    factors, padded = (vector(n, offset) if weighted else None for n in (rows, groups.rows))
    producer = Producer("expert", (up and laid_out(rows, cols, dtype, up), factors))
    both = laid_out(rows, 2 * cols, dtype, up) if up else x
    return {
        "grouped_cast": (x, groups, *wanted, delayed, vector(1, offset, torch.int64), producer),
        "sum_groups": (x, groups, padded, dtype),
        "expert_backward": (x, both, bool(up), factors),
    }


def check_that_one_grouped_kernel_serves_any_groups_and_the_samples(examples=40):
    choices = {key: CALLS[cast_call][key] for key in ("dtype", "layout", "recipe", "directions")}
    choices |= {"cols": st.sampled_from([16, 17, 1040]), "offset": offsets}
    choices |= {"up": st.none() | layouts, "weighted": st.booleans()}

    def kernels(name, cases):
        picks.clear()
        for case in cases:
            getattr(backend, name)(*case)
        assert all(ours is tritons for ours, tritons in picks), name
        return {id(ours) for ours, _ in picks}

    @seeded(examples)
    @given(st.fixed_dictionaries(choices), devices)
    def compare(arguments, device):
        # The rows of a column-major matrix are a stride, so they keep their remainder.
        few, many = grouped_calls(1, 16, **arguments), grouped_calls(16, 48, **arguments)
        with on_device(*device):
            for name, args in few.items():
                real = kernels(name, [args])
                assert real and kernels(name, [many[name]]) == real, name
                for small in (True, False):
                    assert kernels(name, getattr(Samples(small), name)(*args)) == real, name

    with without_compiling() as picks:
        compare()


# Real kernels again.


def product():
    a, one = torch.zeros(4096, 4096, dtype=E4M3), torch.ones(1)
    return scaled_mm(
        a,
        a.t(),
        one,
        one,
        bias=a.new_zeros(4096, dtype=torch.bfloat16),
        fast_accum=True,
        backend="triton",
    )


def check_that_a_product_may_be_a_threads_first_call():
    def in_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(product).result()

    for target in ("sm_90", "sm_100"):
        with compiling_for(TARGETS[target]) as kernels:
            product()
            in_a_new_thread()
            assert len(kernels) == 2
            with (
                mock.patch.object(launching, "_ensure_context"),
                pytest.raises(RuntimeError, match="no context"),
            ):
                in_a_new_thread()


def check_that_two_threads_may_load_one_kernel_at_once():
    x, hooks = torch.zeros(8, 48, dtype=torch.float16), triton.knobs.runtime.kernel_load_start_hook

    def meanwhile(*_):
        others.append(pool.submit(backend.swiglu_backward, x[:7], x[:7], x[:7]))
        wait(others, timeout=1)

    with ThreadPoolExecutor(1) as pool, absent_gpu(H100, copy=3):
        others = []
        hooks.add(meanwhile)
        backend.swiglu_backward(x, x, x)
        hooks.remove(meanwhile)
        others[0].result()
        backend.swiglu_backward(x[:7], x[:7], x[:7])


def check_that_a_remembered_kernel_stays_loaded():
    x = torch.zeros(8, 48, dtype=torch.float16)
    with absent_gpu(H100, copy=4), mock.patch.object(stub_driver, "_loaded", loaded := {}):
        backend.swiglu_backward(x, x, x)
        kernel = weakref.ref(loaded.popitem()[1])
        del swiglu_gradients.device_caches[triton.runtime.driver.active.get_current_device()]
        gc.collect()
        assert kernel() is not None


def check_the_python_calls_of_a_layers_step():
    """Host time follows their number, and unlike a time, that is the same on every machine."""
    calls, step = [], host.layer_call(bias=False)

    def count(frame, event, _):
        if event == "call":
            calls.append(frame.f_code.co_filename)

    with absent_gpu(H100):
        step()
        sys.setprofile(count)
        step()
        sys.setprofile(None)
    ours = sum(file.startswith(os.path.dirname(fp8train.__file__)) for file in calls)
    assert 100 < ours <= 140, ours
    assert not any(file.endswith(("jit.py", "compiler.py")) for file in calls)


def check_that_the_stub_refuses_what_the_driver_would():
    x = torch.zeros(32, 32)
    with absent_gpu(H100):
        encode = getattr(triton.runtime.driver.active.utils, "fill_tma_descriptor_tiled", None)
        encode = encode or triton.runtime.driver.active.utils.fill_tma_descriptor
        good = {"address": x.data_ptr(), "box": [16, 16], "shape": [32, 32], "strides": [32, 1]}
        for changes, message in [
            ({"address": x.data_ptr() + 8}, "address is not aligned"),
            ({"strides": [40, 1]}, "not a multiple of 16"),
            ({"strides": [16, 1]}, "shorter than what it spans"),
            ({"shape": [0, 32]}, "a size is not"),
            ({"box": [512, 16]}, "a side of the box"),
            ({"box": [16, 8]}, "a row of the box"),
        ]:
            address, *rest = (good | changes).values()
            with pytest.raises(RuntimeError, match=message):
                encode(address, 0, 1, 0, *rest, 0)
        with pytest.raises(RuntimeError, match="bad grid height"):
            launching.launch(swiglu_gradients, (1, 65536), x, (*[(x, 32, 1)] * 3, x, x, 32, 32))


def check_that_profilers_and_allocators_keep_their_place():
    names, hooks = [], triton.knobs.runtime.launch_enter_hook

    def listen(metadata):
        names.append(metadata.get()["name"])

    def allocator(*_):
        raise AssertionError("the user's allocator is not ours to use")

    triton.set_allocator(allocator)
    with compiling_for(H100) as kernels:
        product()
        hooks.add(listen)
        product()
        hooks.remove(listen)
        product()
        doctor.launches("sm_90")["GEMM specialized 1×128"][0]()
    assert names == ["gemm_dense"] and len(kernels) == 4
    assert _allocation._allocator.get() is allocator


def check_that_an_unknown_triton_launches_through_its_public_interface():
    launching.forget()
    with compiling_for(H100) as kernels, mock.patch.object(direct_launch, "KNOWN_VERSIONS", ()):
        product()
        product()
    launching.forget()
    assert [kernel.name for kernel in kernels] == ["gemm_dense"] * 2


def check_that_a_kernel_which_computes_nothing_fails_the_self_check():
    launching.forget()
    with tempfile.TemporaryDirectory() as cache, compiling_for(H100) as kernels:
        with mock.patch.dict(os.environ, FP8TRAIN_SELF_CHECK="1", XDG_CACHE_HOME=cache):
            with pytest.raises(
                RuntimeError, match=r"CUDA 13000.*Triton 3.*Kernel gemm_dense: result"
            ):
                product()
            assert len(kernels) == 1 and not os.listdir(cache)

            # Had it passed in an earlier process, it would run at once.
            trust.record_passes(list(trust.failures))
            trust.forget()
            product()
        assert len(kernels) == 2 and kernels[0] is kernels[1]


def check_a_doctor_that_finds_a_draining_gemm():
    with compiling_for(H100) as kernels:
        doctor.launches("sm_90")["GEMM tensor promoted"][0]()
    faults = disassemble(kernels[0]).faults(H100, ["MMAs in flight"])
    assert faults == ["the tensor cores drain in every step"]


@triton.jit
def _trailing_by_one(out, count):
    new = tl.program_id(0)
    old = new
    for step in range(count):
        tl.store(out + step, old)
        old = new
        new += 1


def check_a_doctor_that_finds_a_variable_that_triton_loses():
    out, errors = torch.zeros(4, dtype=torch.int32), triton.compiler.CompilationError
    with absent_gpu(H100), pytest.raises(errors, match="not carry old"):
        launching.launch(_trailing_by_one, (1,), out, (out, 4))


def check_every_launch_of_the_gpu_config():
    """One block stands for all. Attention is no launch of ours, and would take a CPU minutes."""
    settings = config.load(str(Path(__file__).parents[2] / "configs" / "gpu.yaml"))
    shape = settings.model
    model = ByteModel(shape.width, 1, shape.heads, shape.hidden)
    model.lm_head = torch.nn.Identity()
    fp8train.convert(model, settings.recipe, fuse=settings.fuse, backend="triton")
    assert settings.compile and settings.precision == "bf16-mixed"
    model.blocks[0].compile(backend="aot_eager")
    windows = torch.zeros(settings.batch_size, shape.context + 1, dtype=torch.int64)
    with (
        compiling_for(H100) as kernels,
        mock.patch(
            "torch.nn.functional.scaled_dot_product_attention", lambda q, k, v, is_causal: q + k + v
        ),
    ):
        with torch.autocast("cpu", torch.bfloat16):
            loss = next_byte_loss(model, windows)
        loss.backward()
        fp8train.update_scales(model)
        names = [kernel.name for kernel in kernels]
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            next_byte_loss(model.eval(), windows)
    assert (names.count("gemm_dense"), names.count("gemm_chunked")) == (5, 10)
    for kernel in set(kernels):
        needs = ["FP8 MMA", "TMA loads", "TMA stores", "MMAs in flight"]
        needs = (
            needs if "gemm" in kernel.name else ["16-byte loads"] * (kernel.name != "update_gains")
        )
        assert disassemble(kernel).faults(H100, needs) == [], kernel.name
