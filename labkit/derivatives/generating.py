"""A kernel in, a kernel out."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from labkit.base.explaining import quote_line
from labkit.derivatives.backward import Backward
from labkit.derivatives.dtypes import assign_dtypes
from labkit.derivatives.flattening import flatten
from labkit.derivatives.forward import Forward
from labkit.derivatives.program import Kind, Program, Unsupported
from labkit.derivatives.writing import kernel_from


class Derivative(NamedTuple):
    kernel: Any
    # The inputs that it differentiates by: those asked for, and any that share a variable with one of them.
    wrt: tuple[int, ...]
    # Backward: the outputs that need an int32 array of zeros of their shape.
    claimed: tuple[int, ...] = ()
    # Backward: it is right only if the launch has one thread along every axis after this many.
    axes: int = 3
    # Forward: the widest element of dynamic shared memory, if that has tangents.
    dynamic_itemsize: int = 0

    def shared_bytes(self, original: int) -> int:
        """The dynamic shared memory to launch it with."""
        size = self.dynamic_itemsize
        return 2 * size * -(-original // size) if size else original


def forward_mode(
    kernel: Any, inputs: Sequence[Kind], outputs: Sequence[Kind], wrt: Sequence[int]
) -> Derivative:
    """A kernel that takes the inputs, the tangents of `wrt`, the outputs, and the float outputs' tangents.

    The outputs start as they do for `kernel`, and their tangents as zeros. It takes the same grid.
    """
    with _refusing(kernel, "forward-mode derivative", "register_jvp"):
        program, names = _flattened(kernel, inputs, outputs)
        result = Forward(program, names, [names[position] for position in wrt])
    wrt = tuple(map(names.index, result.wrt))
    return Derivative(kernel_from(program, kernel, "jvp"), wrt, dynamic_itemsize=result.dynamic_itemsize)


def reverse_mode(
    kernel: Any, inputs: Sequence[Kind], outputs: Sequence[Kind], wrt: Sequence[int]
) -> Derivative:
    """A kernel that takes the inputs, each output's gradient, zeros for `wrt`, and zeros for `claimed`.

    An integer output is passed in place of its gradient, for its shape alone. It takes the same grid.
    Atomics need an index, so the zeros for a 0-d array have the shape (1,).
    """
    with _refusing(kernel, "backward", "register_backward"):
        program, names = _flattened(kernel, inputs, outputs)
        result = Backward(program, names, [names[position] for position in wrt])
    wrt, claimed = tuple(map(names.index, result.wrt)), tuple(map(result.outputs.index, result.claimed))
    return Derivative(kernel_from(program, kernel, "backward"), wrt, claimed, result.axes)


def _flattened(kernel: Any, inputs: Sequence[Kind], outputs: Sequence[Kind]) -> tuple[Program, list[str]]:
    if any(kind.dtype.kind == "c" for kind in (*inputs, *outputs)):
        raise Unsupported("it takes complex numbers. Pass torch.view_as_real(z) instead")
    program = flatten(kernel.py_func, [*inputs, *outputs])
    assign_dtypes(program)
    return program, list(program.parameters)[: len(inputs)]


@contextlib.contextmanager
def _refusing(kernel: Any, what: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        line = f"\n{quote_line(*error.origin)}" if error.origin else ""
        raise NotImplementedError(
            f"labkit cannot generate a {what} for {kernel.py_func.__name__}, because {error.reason}. "
            f"Write one, and give it to the op's `{way_out}`.{line}"
        ) from None
