"""Every CUDA kernel, with the argument types that the ops really pass it, through NVIDIA's compiler."""

import functools
import importlib
import pkgutil
from unittest import mock

import pytest
import torch

import labkit
import labkit_kernels
from labkit import ops
from labkit.base.numba_internals.functions import jit_option, python_function
from labkit.inspecting import compile_report, compiler_available
from labkit.runtime import launching, observe_launches
from tests.kernels.cubins import cubins_for_each_architecture
from tests.ops.cases import CASES, encode_inputs, gradients, molecule_inputs
from tests.ops.test_sample_rays import rays

pytestmark = pytest.mark.slow

KERNELS = {
    f"{module.name}.{name}": value
    for module in pkgutil.iter_modules(labkit_kernels.__path__)
    for name, value in vars(importlib.import_module(f"labkit_kernels.{module.name}")).items()
    if python_function(value) and "cuda" in type(value).__module__ and not jit_option(value, "device")
}
STORED = [(name, dtype) for name in KERNELS for dtype in ("float32", "float64")]
STORED += [
    (name, dtype) for name in KERNELS if name.startswith("encode") for dtype in ("float16", "bfloat16")
]


def name_of(function):
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


@functools.cache
def launches(storage):
    """The last launch of each kernel when every op runs forward and backward."""
    storage = getattr(torch, storage)
    dtype = torch.promote_types(storage, torch.float32)
    with labkit.cpu_backend("source"), observe_launches(spy := mock.Mock()):
        # No launch here reads what another wrote, so none need run.
        with mock.patch.multiple(launching, _build=lambda *args: None, run=mock.DEFAULT):
            for channels in (3, 2):
                *pose, grids = (t.to(dtype) for t in encode_inputs(c=channels))
                gradients(ops.encode, [*pose, grids.to(storage)])
            if storage == dtype:
                launch_the_other_ops(dtype)
        if storage == dtype:
            ops.sample_rays(*rays(6, dtype), 0.3)
    return {name_of(call.args[0].py_func): call.args[1:] for call in spy.call_args_list}


def launch_the_other_ops(dtype):
    for case in CASES[1:]:
        gradients(case.op, case.inputs(dtype=dtype))
    positions, offsets = molecule_inputs()
    gradients(torch.func.grad(lambda p: ops.pair_energy(p, offsets).sum()), [positions.to(dtype)])
    # Enough rows for threads to share a segment. In the last, some of a warp's lanes go round twice.
    positions, offsets = molecule_inputs([*range(0, 221, 4), 260])
    for op in (ops.segment_reduce, ops.pair_energy):
        gradients(op, [positions.to(dtype), offsets])


def test_the_ops_launch_every_kernel():
    assert set(launches("float32")) >= set(KERNELS) and len(KERNELS) == 17


@pytest.mark.parametrize("name", KERNELS)
def test_no_race_and_no_stray_access(name):
    # Some kernels write one of several outputs, so unwritten ones are left to the value tests.
    result = labkit.trace(KERNELS[name], *launches("float32")[name], outputs=())
    assert result.ok and result.accesses, result


@pytest.mark.parametrize(("name", "storage"), STORED)
def test_cubins_have_no_spills_and_no_stray_float64(name, storage):
    if not compiler_available():
        pytest.skip("needs NVIDIA's compiler")
    args = launches(storage)[name][2:]
    report = cubins_for_each_architecture(KERNELS[name], args)
    assert (report.float64_instructions > 0) == (
        storage == "float64"
    ) or name == "segment_reduce.segment_spread"
    if name == "encode.encode_paired" and storage != "float64":
        assert report.loads[2 * getattr(torch, storage).itemsize] >= 8 and 2 not in report.loads


@pytest.mark.parametrize("storage", ["float16", "bfloat16"])
def test_the_conversions_compile_for_a_newer_architecture_too(storage):
    if not compiler_available():
        pytest.skip("needs NVIDIA's compiler")
    name = "encode.encode_paired"
    report = compile_report(KERNELS[name], launches(storage)[name][2:], (9, 0))
    assert report.cubin_bytes > 0 and report.spill_bytes == 0 and not report.float64
