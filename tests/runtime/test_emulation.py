"""Host code as tutorials write it. numba-cuda's own tests say what it must do; a few of them run here."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numba import cuda, float32, vectorize
from numba.cuda import random, to_device

import labkit
from labkit import emulate_gpu
from labkit.inspecting import compiler_available
from tests.runtime import numba_cuda_suite

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, nothing is emulated")


@pytest.fixture
def emulated():
    with emulate_gpu():
        yield


@cuda.jit
def bump(x):
    if cuda.grid(1) < x.size:
        x[cuda.grid(1)] += 1


def test_it_acts_when_called_nests_and_is_undone_on_leaving():
    assert not cuda.is_available()
    emulation = emulate_gpu()
    with emulation:
        with emulate_gpu():
            assert "not a GPU" in cuda.get_current_device().name.decode()
        kept = to_device(np.arange(3))
        assert cuda.is_available() and len(cuda.gpus) == 1 and cuda.detect()
        with cuda.profiling(), cuda.gpus[0], cuda.defer_cleanup():
            assert cuda.current_context().get_memory_info().total > 0
        cuda.close()
    assert not cuda.is_available() and kept.copy_to_host().tolist() == [0, 1, 2]
    with pytest.raises(Exception, match="(?i)driver"):
        to_device(np.arange(3))


def test_a_device_array_is_a_copy_with_numbas_rules(emulated):
    host = np.arange(6.0).reshape(2, 3)
    on_device = cuda.to_device(host)
    on_device[1, 1:] = -1
    assert host[1, 1] == 4 and on_device[1].copy_to_host().tolist() == [3, -1, -1]
    with pytest.raises(ValueError, match="non-contiguous"):
        cuda.to_device(host[:, ::2])
    with pytest.raises(TypeError, match="unsupported operand"):
        on_device + 1
    with pytest.raises(IndexError, match="no device 1"):
        cuda.select_device(1)


@pytest.mark.slow
def test_every_way_to_launch_and_every_kind_of_array(emulated):
    tensor, host, stream = torch.zeros(300), np.zeros(300, np.float32), cuda.stream()
    start, end = cuda.event(), cuda.event()
    start.record(stream)
    with stream.auto_synchronize(), cuda.pinned(host), labkit.count_launches() as launches:
        on_device = cuda.to_device(host, stream)
        for array in (on_device, host, cuda.as_cuda_array(tensor), tensor):
            bump[3, 128](array)
            bump[(3,), (128, 1), stream, 0](array)
            bump.forall(300)(array)
            labkit.launch(bump, 3, 128, array)
        bump[3, 128](cuda.In(host))
        bump.forall(0)(host)
    end.record(stream)
    cuda.synchronize()
    assert (set(on_device.copy_to_host()), set(host), set(tensor.tolist())) == ({4}, {4}, {8})
    assert launches.count == 17 and cuda.event_elapsed_time(start, end) > 0
    assert labkit.trace(bump, 1, 32, on_device[1:33]).sectors.total(kind="load").sectors == 5


@pytest.mark.slow
def test_signatures_cast_numbers_and_refuse_other_arrays(emulated):
    @cuda.jit("int32(int32)", device=True)
    def whole(x):
        return x

    @cuda.jit("void(float64[:], float32)")
    def store(out, value):
        out[0], out[1] = value, whole(value)

    out = np.zeros(2)
    store[1, 1](out, 2.1)
    assert out.tolist() == [np.float32(2.1), 2]
    with pytest.raises(TypeError, match="float64"):
        store[1, 1](np.zeros(2, np.float32), 1)
    if compiler_available():
        compiled = labkit.inspect_kernel(store, 1, 1, out, 2.1).compiled
        assert compiled.stores == {8: 2} and ".param .f32" in compiled.ptx


@pytest.mark.slow
def test_random_states_and_vectorize(emulated):
    @cuda.jit
    def draw(states, out):
        out[cuda.grid(1)] = random.xoroshiro128p_uniform_float32(states, cuda.grid(1))

    @vectorize([float32(float32)], target="cuda")
    def double(x):
        return 2 * x

    states, out = random.create_xoroshiro128p_states(4, seed=1), cuda.device_array(4, np.float32)
    on_host = states.copy_to_host()
    draw[1, 4](states, out)
    expected = [random.xoroshiro128p_uniform_float32(on_host, i) for i in range(4)]
    assert double(out).copy_to_host().tolist() == [2 * value for value in expected]


@pytest.mark.slow
def test_it_works_with_numbas_own_cuda_package_as_on_macos():
    script = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "NumbaCuda" not in type(finder).__name__]
import numpy as np, torch
from numba import cuda
from labkit import emulate_gpu
assert "numba_cuda" not in cuda.__file__
emulate_gpu()
@cuda.jit("void(float32[:], float32[:])")
def add(x, y):
    y[cuda.grid(1)] += x[cuda.grid(1)]
y = cuda.to_device(np.ones(4, np.float32), cuda.stream())
add[1, 4](cuda.as_cuda_array(torch.ones(4)), y)
assert y[1:].copy_to_host(cuda.pinned_array(3, np.float32)).tolist() == [2, 2, 2] and cuda.is_available()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "cudapy.test_sync",
        "cudapy.test_forall",
        "cudadrv.test_cuda_array_slicing",
        "doc_examples.test_reduction",
    ],
)
def test_numba_cudas_own_tests(name, emulated):
    pytest.importorskip("numba_cuda")
    outcomes = list(numba_cuda_suite.outcomes(name))
    assert [(test, faults) for test, outcome, faults in outcomes if "UNEXPLAINED" in outcome] == []
    assert sum(outcome.startswith("pass") for _, outcome, _ in outcomes) > len(outcomes) / 2
