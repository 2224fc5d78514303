"""What a kernel that does not compile, or that a GPU would reject, tells its author."""

import linecache
import math
import re
import threading

import numpy as np
import pytest
import torch
from numba import cuda, float32, types

from labkit import launch
from labkit.runtime import CompileError, InvalidKernelWarning
from labkit.runtime.cpu.inference import infer_types

TABLE, SIZES, TENSOR, TILE = np.ones(3), [1, 2], torch.ones(2), 4


def undecorated(value):
    return value + 1


def kernel_with(line, before="pass"):
    """A kernel as if from a notebook's cell, with `line` as line 4."""
    source = f"def lookup(table, out):\n    i = cuda.grid(1)\n    {before}\n    {line}\n"
    filename = f"/tmp/ipykernel_1/{abs(hash(source))}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), namespace := dict(globals(), math=math, float32=float32))
    return cuda.jit(namespace["lookup"])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("out[i] = tabel[i]", "The name 'tabel' is not defined. Did you mean table?"),
        ("cuda.atomic.ad(out, i, 1)", "cuda.atomic has no attribute 'ad'. Did you mean cuda.atomic.add?"),
        ("cuda.syncthread()", "Did you mean cuda.syncthreads?"),
        ('print(f"i is {i}")', 'use an f-string, here or on a GPU. Give print each piece: print("i is", i).'),
        ('print(f"{i}: {out[i]:.2f}")', 'print(i, ":", out[i])'),
        ('print("%d" % i)', "cannot format text"),
        ("breakpoint()", ".stepper()"),
        ("import pdb", "Put it above the kernel."),
        ("out[i] = cuda.threadIdx.w", "An index register has no attribute 'w'."),
        ("out[i] = math.sqr(2.0)", "Did you mean math.sqrt?"),
        ("out[i] = table.shap[0]", "Did you mean .shape?"),
        ("cuda.atomic.add(table[i], 1)", "`table, i`, not `table[i]`"),
        ("cuda.atomic.add(table[i], 0, 1)", "`table, i`, not `table[i]`"),
        ("out[i] = table[math.floor(table[0])]", "put int() around it"),
        ("out[i / 2] = 1", "put int() around it"),
        ("out[i] = table[i, 0]", "A 1-D float32 array got 2 indices."),
        ("out[i] = table[i][0]", "A single float32 cannot be indexed."),
        ("out[i] = table", "cannot hold 1-D float32 array"),
        ("TABLE[i] = 0", "read-only"),
        ("out[i] = SIZES[0]", "cannot use `SIZES`, which is a list"),
        ("out[i] = TENSOR[0]", "Pass it as an argument."),
        ("out[i] = torch.exp(table[i])", "cannot call `torch.exp`"),
        ("out[i] = (table + table)[0]", "cannot allocate"),
        ("out[i] = np.zeros(3)[0]", "cannot allocate"),
        ("out[i] = [1, 2][i]", "cannot allocate"),
        ("return table[i]", "cannot return a value"),
        ("for k in table[0]: pass", "cannot be looped over"),
        ("out[i] = table[i] & 1", "`&` does not take (float32, int64)"),
        ("out[i] = table(i)", "cannot be called"),
        ("out[i] = table.max()", "cannot call .max() on a 1-D float32 array. Use Python's own max"),
        ("out[i] = np.min(table)", "cannot use np.min"),
        ("out[i] = math.log(table[i], 2, 3)", "math.log does not take (float32, int64, int64)"),
        ("out[i] = cuda.local.array(table.size, float32)[0]", "needs a constant shape"),
        ("out[i] = cuda.shfl_down_sync(table[i], 1)", "missing a required argument: 'delta'"),
        ("out[i] = (table if i else 1.0) + table[0] * table[1] * table[0]", "on one path"),
        ("out[i] = cuda.libdevice.fadd_ru(1.0, 2.0)", "no CPU version"),
        ("cuda.synchronize()", "cuda.synchronize cannot be used inside a kernel"),
    ],
)
def test_the_reason_comes_first_and_the_learners_line_last(line, reason):
    with pytest.raises(CompileError) as caught:
        launch(kernel_with(line), 1, 1, torch.ones(2), torch.ones(2))
    first, second, *place = str(caught.value).splitlines()
    assert reason in first and not re.search(r"labkit(?!\.trace)|Named|Literal|[$<]", first)
    assert second == "So kernel lookup(table: 1-D float32, out: 1-D float32) does not compile."
    assert place == ["In lookup, line 4 of its cell:", f"    {line}"]


def test_a_mistake_in_a_device_function_shows_that_functions_line():
    @cuda.jit(device=True)
    def helper(x):
        return x.sise

    @cuda.jit
    def outer(x):
        x[0] = helper(x)

    with pytest.raises(CompileError, match=r"(?s)In helper, line \d+.*return x.sise"):
        launch(outer, 1, 1, np.ones(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "way_out"),
    [
        ("out[i] = np.exp(table[i] - 1) * 2", "Use math.exp."),
        ("out[i] = cuda.selp(i == 0, 2, table[i])", "`a if predicate else b`"),
        ("cuda.atomic.add(out, idx=(i,), val=2)", "by position"),
        ("out[i] = 2 * cuda.syncthreads_count(i == 0)", "Put int() around it."),
        ("out[i] = cuda.shared.array((TILE - 2, TILE + 1), float32).shape[0]", "Put (2, 5) in a global"),
        ("out += 2", "Use a loop."),
        ("out[i] = undecorated(table[i])", "@cuda.jit(device=True)"),
    ],
)
def test_what_only_a_gpu_rejects_runs_with_a_warning_each_time(line, way_out):
    kernel = kernel_with(line)
    for _ in range(2):
        with pytest.warns(InvalidKernelWarning) as caught:
            launch(kernel, 1, 1, torch.ones(1), out := torch.zeros(1))
        assert out == 2 and caught[0].filename == __file__
        assert any(way_out in str(w.message) and str(w.message).endswith(line) for w in caught)


def test_a_kernel_that_does_not_compile_leaves_nothing_behind():
    kernel = kernel_with("if i == 3: out[i] = tabel[i]\n    cuda.syncthreads()", "out[i] = 1")
    before = set(threading.enumerate())
    with pytest.raises(CompileError, match="'tabel' is not defined"):
        launch(kernel, 1, 8, torch.ones(8), out := torch.zeros(8))
    assert not out.any() and set(threading.enumerate()) <= before


def test_types_can_be_had_without_compiling():
    @cuda.jit(device=True)
    def scaled(x):
        y = cuda.grid(1)
        y = cuda.fma(x, x, x)
        return y * 0.5

    found = [(value.name, value.operation, str(value.type)) for value in infer_types(scaled, [types.float32])]
    assert [kind for name, _, kind in found if name == "y"] == ["int64", "float32"]
    assert ("", "binop", "float64") in found
    found = infer_types(lambda x: scaled(x) / 2, [types.float32], callees=True)
    assert [value.callee for value in found if value.callee] == [
        "scaled",
        "truediv",
        "cuda.grid",
        "cuda.fma",
        "mul",
    ]
    with pytest.raises(CompileError, match=r"(?s)cuda.fma does not take.*y = cuda.fma"):
        infer_types(scaled, [types.float32[:]])
