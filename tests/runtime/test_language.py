"""The ways in which real kernels are written: names, arguments, functions, and Python's own statements."""

import enum
import types
from typing import NamedTuple

import numba
import numpy as np
import pytest
import torch
from numba import cuda, extending, float32
from numba.cuda import literal_unroll
from numba.cuda import syncthreads as barrier

from labkit import cpu_backend, launch
from labkit.runtime import InvalidKernelWarning

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::labkit.runtime.InvalidKernelWarning")]
helpers = types.ModuleType("helpers")
helpers.inner = types.ModuleType("inner")
helpers.inner.twice = cuda.jit(device=True)(lambda x: 2 * x)
WEIGHTS, PAIR = np.array([1.0, 10, 100]), (3, 4)


@pytest.mark.parametrize("backend", ["source", "simulator"])
def test_any_spelling_of_a_name(backend):
    atomics = cuda.atomic

    @cuda.jit
    def spelled(out):
        wait, thread, shared = numba.cuda.syncthreads, cuda.threadIdx, cuda.shared
        tile = shared.array(2, dtype=numba.types.int32)
        tile[thread.x] = helpers.inner.twice(numba.cuda.grid(1) + 1)
        wait()
        barrier()
        atomics.add(out, 0, tile[1 - thread.x])

    with cpu_backend(backend):
        launch(spelled, 1, 2, out := np.zeros(1))
    assert out == 6


class Mode(enum.IntEnum):
    ADD, SUBTRACT = 1, 2


class Box(NamedTuple):
    low: float
    sides: np.ndarray


def test_records_tuples_enums_and_none_as_arguments():
    @cuda.jit
    def mixed(points, point, box, mode, nothing, large, z, out):
        points[0].position[1] = point.mass + box.low + box.sides[1]
        points[1]["mass"] = WEIGHTS[PAIR[0] - 1] + cuda.const.array_like(WEIGHTS)[1]
        out[0] = (mode == Mode.SUBTRACT) + 2 * (nothing is None) + 4 * (large > 2**63 - 1e6) + 8 * abs(z)

    points = np.ones(2, np.dtype([("mass", "f4"), ("position", "f8", 3)], align=True))
    box = Box(0.5, torch.tensor([0, 7]))
    launch(mixed, 1, 1, points, points[0], box, Mode.SUBTRACT, None, 2**64 - 1, 3 + 4j, out := np.zeros(1))
    assert points["position"][0].tolist() == [1, 8.5, 1] and points["mass"][1] == 110 and out == 47


def test_an_optional_index_is_checked():
    @cuda.jit(device=True)
    def find(x, wanted):
        for i in range(x.size):
            if x[i] == wanted:
                return i + 1
        return None

    @cuda.jit
    def after(x, wanted):
        cuda.atomic.add(x, find(x, wanted), 10)

    @cuda.jit
    def plainly(x):
        x[find(x, 0)] = x[find(x, 1)]

    launch(after, 1, 1, x := np.arange(4), 2)
    with pytest.warns(InvalidKernelWarning, match="might be None"):
        launch(plainly, 1, 1, x)
    assert x.tolist() == [0, 2, 2, 13]
    with pytest.raises(IndexError, match="index 4 is out of range"):
        launch(after, 1, 1, np.arange(4), 3)
    with pytest.raises(TypeError, match="got None"):
        launch(after, 1, 1, x, 9)


@extending.register_jitable
def registered(x, i):
    return x[i + cuda.threadIdx.x]


def by_type(value):
    raise NotImplementedError


@extending.overload(by_type)
def _by_type(value):
    return (lambda value: 1) if isinstance(value, numba.types.Float) else (lambda value: 2)


def test_every_kind_of_function():
    compiled_for_cpu = numba.njit(lambda x: x + 1)
    declared = numba.njit("int8(float32)")(lambda x: x * 2)

    @cuda.jit(device=True)
    def apply(function, *values):
        return function(values[0])

    @cuda.jit(device=True)
    def scratch(size=2):
        return cuda.local.array(size, float32).size

    @cuda.jit
    def calls(x, i, out):
        def shifted(value):
            return value + x[1]

        out[0], out[1] = shifted(1), apply(compiled_for_cpu, 4, 5)
        out[2], out[3], out[4] = declared(1.75), scratch(7), registered(x, i)
        out[5] = 10 * by_type(x[0]) + by_type(i)

    launch(calls, 1, 1, x := np.array([5.0, 6.0]), 1, out := np.zeros(6))
    assert out.tolist() == [7, 5, 3, 7, 6, 12]
    with pytest.raises(IndexError, match="of `x`"):
        launch(calls, 1, 1, x, 2, out)


@cuda.jit(device=True)
def fibonacci(n):
    return 1 if n == 1 or n == 2 else fibonacci(n - 1) + fibonacci(n - 2)


def test_recursion_runs_and_cannot_overflow_the_stack():
    @cuda.jit
    def recurse(x):
        x[0] = fibonacci(x[0])

    launch(recurse, 1, 1, x := np.array([20]))
    assert x == 6765
    with pytest.raises(RecursionError, match="fibonacci"):
        launch(recurse, 1, 1, np.array([0]))


def test_views_slices_and_loops():
    @cuda.jit
    def views(x, out):
        out[0, :] = 1
        for value in literal_unroll((1, 0.5)):
            out[1, 2] += value
        for k, (a, b) in enumerate(zip(x[1], x.T[0])):  # noqa: B905
            out[2, k] = a * b
        out[3, 0], out[3, 1] = x.reshape(-1)[4], x[0].view(np.int64)[0]
        out[3, 2] = cuda.float32x2(x[0].sum(), 2).x

    launch(views, 1, 1, np.arange(6.0).reshape(2, 3), out := np.zeros((4, 3)))
    assert out.tolist() == [[1, 1, 1], [0, 0, 1.5], [0, 12, 0], [4, 0, 3]]


def test_print_uses_a_gpus_formats(capsys):
    @cuda.jit
    def speak(x):
        print("100%", cuda.threadIdx.x, x[0], x[0] > 0, (np.uint64(-1), 2), cuda.blockDim)

    launch(speak, 1, 2, np.array([1.5], np.float32))
    line = "100% {} 1.500000 True (18446744073709551615, 2) (2, 1, 1)\n"
    assert capsys.readouterr().out == line.format(0) + line.format(1)


@pytest.mark.parametrize(
    ("way", "kind", "message"),
    [(0, AssertionError, "too small"), (1, ValueError, "must not be zero"), (2, IndexError, "tuple index")],
)
def test_an_exception_names_the_thread_and_the_line(way, kind, message):
    with pytest.raises(kind, match=message) as caught:
        launch(fails, 2, 3, np.zeros(1), way)
    assert "thread (2, 0, 0) of block (0, 0, 0)" in caught.value.__notes__[0]
    assert f"# way {way}" in caught.value.__notes__[0]


@cuda.jit
def fails(x, way):
    t = cuda.threadIdx.x
    if way == 0 and t == 2:
        raise AssertionError("too small")  # way 0
    for _ in range(0, 1, 2 - t * (way == 1)):  # way 1
        x[0] = (1.0, 2.0)[t if way == 2 else 0]  # way 2


def test_a_kernel_takes_any_number_of_arguments():
    @cuda.jit
    def add(out, *terms):
        out[0] = terms[0][0] + terms[1]

    launch(add, 1, 1, out := np.zeros(1), np.ones(1), 2)
    assert out == 3


def test_an_inlined_function_may_return_its_local_array():
    @cuda.jit(device=True, inline="always")
    def multiples(value):
        made = cuda.local.array(3, float32)
        for k in range(3):
            made[k] = k * value
        return made

    @cuda.jit
    def two_arrays(out):
        t = cuda.threadIdx.x
        first, second = multiples(t + 1), multiples(10)
        cuda.syncthreads()
        out[t] = first[t] + second[2 - t]

    launch(two_arrays, 1, 3, out := np.zeros(3))
    assert out.tolist() == [20, 12, 6]
