"""Writing a kernel that runs a one-sample kernel on many samples, each of which sees a grid of its own."""

import inspect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from numba import cuda, int32

from labkit.base.numba_internals.functions import Jitted
from labkit.base.numba_internals.reshaping import view_at
from labkit.kernel import function_from_source, jit_like
from labkit.wiring.redirecting import REGISTERS, seeing_one_sample


class Xyz(NamedTuple):
    x: int
    y: int
    z: int


# Generated names have a prefix, since a kernel may have a parameter called `min`.
_NAMES = {"labkit_cuda": cuda, "labkit_view_at": view_at, "labkit_min": min, "labkit_divmod": divmod}


def parameter_names(kernel: Jitted, count: int) -> list[str]:
    """A name for each of `count` arguments, also for those that the kernel takes as `*args`."""
    names = inspect.getfullargspec(kernel.py_func).args
    return [*names, *(f"labkit_argument{k}" for k in range(len(names), count))][:count]


def wrapper(
    kernel: Jitted, suffix: str, parameters: Sequence[str], body: Sequence[str], stand_ins: dict[str, Jitted]
) -> Jitted:
    """A kernel whose body calls `kernel` as `labkit_kernel`, and any of `stand_ins` with the same prefix."""
    function = kernel.py_func
    head = f"def {function.__name__.strip('<>')}_{suffix}({', '.join(parameters)}):"
    callees = stand_ins | {"kernel": seeing_one_sample(kernel, stand_ins)}
    namespace = {"__name__": function.__module__} | {f"labkit_{name}": each for name, each in callees.items()}
    return jit_like(
        kernel, function_from_source("\n    ".join([head, *body]), namespace | _NAMES), device=False
    )


def stand_ins_for(registers: Mapping[str, Sequence[str]], **names: object) -> dict[str, Jitted]:
    """Device functions for `cuda.grid`, `cuda.gridsize` and these registers, each given as three formulas.

    None of them calls another, because each further function adds a tenth to a small kernel's compile time.
    """
    own = {name: [f"labkit_cuda.{name}.{axis}" for axis in "xyz"] for name in REGISTERS}
    own |= {name: [f"int32({formula})" for formula in formulas] for name, formulas in registers.items()}

    def defined(name: str, parameter: str, formula: str, result: str) -> Jitted:
        axes = (formula.format_map({key: own[key][axis] for key in own}) for axis in range(3))
        source = f"def {name}({parameter}):\n    x, y, z = {', '.join(axes)}\n    return {result}"
        namespace = {"__name__": __name__, "int32": int32, "Xyz": Xyz, **_NAMES, **names}
        return cuda.jit(function_from_source(source, namespace), device=True, inline="always")

    # Not an `if`: the result's type depends on `ndim`, which is a constant.
    by_ndim = "(None, x, (x, y), (x, y, z))[ndim]"
    return {name: defined(name, "", f"{{{name}}}", "Xyz(x, y, z)") for name in registers} | {
        "grid": defined("grid", "ndim", "{blockIdx} * {blockDim} + {threadIdx}", by_ndim),
        "gridsize": defined("gridsize", "ndim", "{gridDim} * {blockDim}", by_ndim),
    }
