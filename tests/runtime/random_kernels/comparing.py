"""Runs a random kernel widened and thread by thread, and shrinks one on which they disagree."""

import contextlib
import copy
import io
import itertools
import linecache
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np

from labkit import launch
from labkit.runtime import CompileError, InvalidKernelWarning
from labkit.runtime.cpu import building, compiling
from labkit.runtime.cpu.machine_code import Module
from tests.runtime.random_kernels.writing import OUTPUTS, SIZE, SLOTS

PRELUDE = """import math
import numpy as np
from numba import cuda
from numba.cuda import libdevice
from numba.types import float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64
from labkit_kernels.random import normal, uniform
PRIMES = np.array([2, 3, 5, 7, 11, 13, 17, 19])
@cuda.jit(device=True)
def digits(number):
    return 0 if number == 0 else 1 + digits(number // 10)
"""
WHOLE_WARPS = [(32,), (64,), (128,), (32, 3), (64, 1, 2)]
OTHERS = [(5,), (33,), (100,), (16, 8), (16, 3), (8, 8), (4, 4, 4), (2, 32), (1, 40), (7, 4, 3), (48, 2)]
GRIDS = [(1,), (3,), (2, 2), (1, 3)]
MARGIN = 40
NOT_WIDENED = "nothing: it was not widened"
_numbers = itertools.count()


class Outcome(NamedTuple):
    error: str
    printed: list[str]
    storage: dict[str, np.ndarray]  # Each output, with the elements around and between its own.


def source_of(module):
    return PRELUDE + "".join(f"{line}\n" for statement in module for line in statement.lines())


def kernel_of(module):
    source, name = source_of(module), f"<random kernel {next(_numbers)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace := {"__name__": __name__})
    return namespace["kernel"]


def _laid_out(values, random):
    """The values in a random layout, and the flat array that holds them between margins."""
    step, order = random.choice([1, 1, 1, 1, 2, -1]), random.choice(["C", "C", "F"])
    storage = np.full(values.size * abs(step) + 2 * MARGIN, 77, values.dtype)
    view = storage[MARGIN:-MARGIN][::step].reshape(values.shape, order=order)
    view[...] = values
    return view, storage


def _run(kernel, blocks, threads, seed, turn):
    """Each turn has other numbers in arrays of the same types, so it needs no compiling."""
    typed, random, columns = np.random.default_rng(seed), np.random.default_rng([seed, turn]), 4 * 128
    reals = random.normal(0, 3, SIZE)
    reals[random.integers(SIZE, size=100)] = random.choice([0, -0.0, np.inf, np.nan, 1e-40, 3e9], 100)
    inputs = [random.integers(-9, 70, SIZE, np.int32), reals.astype(np.float32)]
    inputs += [reals.reshape(64, 64).astype(np.float32), reals.clip(-99, 99).astype(np.float16)]
    inputs += [random.integers(100, size=SIZE).astype(typed.choice(["int16", "uint16", "uint8", "bool"]))]
    outputs = [np.zeros((SLOTS, columns), np.int32), np.zeros((SLOTS + 3, columns), np.float32)]
    outputs += [np.zeros((SLOTS, columns), np.float16), np.zeros((7, 64), np.int32), np.zeros(64, np.float32)]
    outputs += [np.zeros((12, 80), typed.choice(["float32", "float32", "float64", "int32"]))]
    views, storage = zip(*(_laid_out(array, typed) for array in inputs + outputs), strict=True)
    n, error = int(random.integers(200)), ""
    with (
        contextlib.redirect_stdout(io.StringIO()) as printed,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", InvalidKernelWarning)
        try:
            launch(kernel, blocks, threads, *views[: len(inputs)], n, *views[len(inputs) :])
        except CompileError:
            raise
        except Exception as caught:
            error = f"{type(caught).__name__}: {caught}"
    stored = dict(zip(OUTPUTS.split(", "), storage[len(inputs) :], strict=True))
    return Outcome(error, sorted(printed.getvalue().splitlines()), stored)


def _first_difference(found, expected):
    if found.error != expected.error:
        return f"error: {found.error!r}, not {expected.error!r}"
    if not expected.error and found.printed != expected.printed:
        return f"printed: {found.printed}, not {expected.printed}"
    for name, right in expected.storage.items():
        # After an error, how far the other threads got is open. They still must not write outside.
        checked = (
            np.r_[:MARGIN, len(right) - MARGIN : len(right)] if expected.error else np.arange(len(right))
        )
        ours, right = found.storage[name][checked], right[checked]
        bits = f"u{right.itemsize}"
        differs = (ours.view(bits) != right.view(bits)) & ~(np.isnan(ours) & np.isnan(right))
        if (wrong := np.flatnonzero(differs)[:8]).size:
            return f"values: {name} has {ours[wrong]}, not {right[wrong]}, at {checked[wrong] - MARGIN}"
    return ""


def block_shapes(seed):
    """One of whole warps, and one of another shape."""
    random = np.random.default_rng(seed)
    return [shapes[random.integers(len(shapes))] for shapes in (WHOLE_WARPS, OTHERS)]


@contextlib.contextmanager
def thread_by_thread():
    """Launches inside run one thread's code as it is, which is the definition.

    Less optimised, it is quicker to compile, and shares fewer steps with the warp's code.
    """
    with (
        mock.patch.object(building, "layout_for", lambda block: None),
        mock.patch.object(building, "disk_cache", lambda: None),
        mock.patch.object(compiling, "Module", lambda level: Module(1)),
    ):
        yield


def disagreement(kernel, threads, seed):
    """How the two ways of running differ, or nothing."""

    def outcomes():
        return [_run(kernel, blocks, threads, seed, turn) for turn, blocks in enumerate(GRIDS * 3)]

    with mock.patch.object(building, "disk_cache", lambda: None):
        with thread_by_thread():
            expected = outcomes()
        with mock.patch.object(compiling, "_as_threads", wraps=compiling._as_threads) as refused:
            found = outcomes()
    return next(filter(None, map(_first_difference, found, expected)), NOT_WIDENED * refused.called)


def _bodies(statements):
    for statement in statements:
        if statement.body:
            yield statement.body
            yield from _bodies(statement.body)


def shrunk(module, fails):
    """The module without each statement, and each level of nesting, that `fails` does not need."""

    def still_fails(smaller):
        with contextlib.suppress(SyntaxError, CompileError):
            return fails(smaller)

    for number in itertools.count():
        if number == len(bodies := list(_bodies(module))):
            return module
        for position in reversed(range(len(bodies[number]))):
            for keeps_body in range(1 + bool(bodies[number][position].body)):
                body = list(_bodies(smaller := copy.deepcopy(module)))[number]
                body[position : position + 1] = body[position].body * keeps_body
                if body and still_fails(smaller):
                    module = smaller
                    break
