"""A kernel in, a kernel out."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from labkit.base.explaining import quote_line
from labkit.base.numba_internals.functions import Jitted
from labkit.derivatives.backward import ReverseMode
from labkit.derivatives.dtypes import assign_dtypes
from labkit.derivatives.flattening import flatten
from labkit.derivatives.forward import ForwardMode
from labkit.derivatives.launches import Assumptions, Buffer, Launch, Limits, Shape
from labkit.derivatives.placement import Placement
from labkit.derivatives.program import Kind, Program, Unsupported
from labkit.derivatives.splitting import split_by_dtype
from labkit.derivatives.syntax import assigned_in, rewrite
from labkit.derivatives.turns import most_turns
from labkit.derivatives.writing import KernelSource, listing_of, tidied
from labkit.kernel import aliases, first_reading


class Request(NamedTuple):
    kinds: tuple[Kind, ...]  # Of the inputs and then the outputs, as the original kernel gets them.
    inputs: int  # How many of those are inputs.
    # The positions to differentiate by. In reverse mode, an output's stands for its starting value.
    wrt: tuple[int, ...]
    has_halves: bool = False  # Whether an output's gradient may come as float16.


@dataclass(frozen=True, eq=False)
class Derivative:
    listing: KernelSource
    # The arguments that it differentiates by: those asked for, and any that share a variable with one.
    wrt: tuple[int, ...]
    # The kernel's last parameters. A backward's first ones are the gradients of `wrt`.
    buffers: tuple[Buffer, ...]
    # What it assumes of a launch, and what it would have liked to.
    limits: Limits
    declined: Sequence[Limits]
    # If it doubles dynamic shared memory, the size of the widest element there.
    dynamic_itemsize: int
    # The loops that have tapes, by name, and the kernel that they are in.
    taped: tuple[str, ...] = ()
    primal: Program | None = None
    # The loops for which only the data can tell. If there are any, the last buffer stays zero if their tapes
    # were long enough. If not, it holds the turns that each needs, and the results mean nothing.
    growing: tuple[str, ...] = ()

    @functools.cached_property
    def kernel(self) -> Jitted:
        return self.listing.kernel()

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "kernel"}

    def turns(self, launch: Launch) -> dict[str, float]:
        """The most turns of each loop that has a tape."""
        return most_turns(self.primal, self.taped, launch) if self.primal else {}

    def suits(self, launches: Sequence[Launch]) -> bool:
        """Whether it is what would be generated for these."""
        unknown = {loop for each in launches for loop, turns in self.turns(each).items() if math.isinf(turns)}
        assume = Assumptions(launches).assume
        return assume(self.limits) and not any(map(assume, self.declined)) and unknown == set(self.growing)

    def shared_bytes(self, original: int) -> int:
        """The dynamic shared memory to launch it with."""
        size = self.dynamic_itemsize
        return 2 * size * -(-original // size) if size else original

    def shape(self, buffer: Buffer, launch: Launch, room: Sequence[int] = ()) -> Shape:
        """That of a scratch array. `room` has the turns for each of `growing`."""
        sizes = {"blocks": math.prod(launch.blocks), "threads": math.prod(launch.threads)}
        sizes["dynamic"] = launch.shared_bytes // 2  # Of the narrowest floats.
        turns = self.turns(launch) | dict(zip(self.growing, room, strict=True))
        sizes |= {loop: int(most) for loop, most in turns.items()}
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in buffer.axes)


def forward_mode(kernel: Jitted, request: Request, launches: Sequence[Launch]) -> Derivative:
    """A kernel that takes the inputs, the tangents of `wrt`, the outputs, their tangents, and `buffers`.

    The outputs start as they do for `kernel`, and their tangents as those of the starting values.
    """
    assumptions = Assumptions(launches)
    with _refusing(kernel, "forward-mode derivative", "register_jvp"):
        program = _flattened(kernel, request.kinds)
        names = list(program.parameters)
        result = ForwardMode(program, names[: request.inputs], [names[position] for position in request.wrt])
        placement = Placement(program, set(result.twins.values()), assumptions, set())
    listing, wrt = listing_of(program, placement.scratch, kernel, "jvp"), tuple(map(names.index, result.wrt))
    assumed = assumptions.limits, assumptions.declined
    return Derivative(listing, wrt, tuple(placement.scratch), *assumed, placement.dynamic_itemsize)


def reverse_mode(kernel: Jitted, request: Request, launches: Sequence[Launch]) -> Derivative:
    """A kernel that takes the inputs, each output's gradient, and `buffers`.

    An integer output is passed in place of its gradient, for its shape alone. Atomics need an index, so the
    buffer for the gradient of a 0-d array has the shape (1,).
    """
    assumptions = Assumptions(launches)
    with _refusing(kernel, "backward", "register_backward"):
        program = _flattened(kernel, request.kinds)
        names = list(program.parameters)
        wrt = [names[position] for position in request.wrt]
        result = ReverseMode(program, names[: request.inputs], wrt, assumptions, request.has_halves)
        taped = tuple(result.tapes.loops_taped())
        turns = [most_turns(result.primal, taped, launch) for launch in launches]
        growing = tuple(loop for loop in taped if any(math.isinf(each[loop]) for each in turns))
        buffers = result.set_parameters()
        tapes = result.tapes.allocate(growing)
        placement = Placement(program, set(result.twins.values()), assumptions, result.for_atomics)
    buffers += placement.scratch + tapes
    listing, found = listing_of(program, buffers, kernel, "backward"), tuple(map(names.index, result.wrt))
    assumed, primal = (assumptions.limits, assumptions.declined), result.primal if taped else None
    itemsize = placement.dynamic_itemsize
    return Derivative(listing, found, tuple(buffers), *assumed, itemsize, taped, primal, growing)


def _flattened(kernel: Jitted, kinds: tuple[Kind, ...]) -> Program:
    """Finding the types takes longer than differentiating, so both modes and every `wrt` share it."""
    if any(kind.dtype.kind == "c" for kind in kinds):
        raise Unsupported("it takes complex numbers. Pass torch.view_as_real(z) instead")

    def typed() -> Program:
        program = flatten(kernel.py_func, kinds)
        assign_dtypes(program)
        _assign_roots(program)
        split_by_dtype(program)
        return program

    return first_reading(kernel).derived((Program, kinds), typed).copy()


def _assign_roots(program: Program) -> None:
    """All dynamic shared arrays are one piece of memory."""
    dynamic = {array for array, each in program.allocations.items() if each.is_dynamic}
    program.roots = {array: dynamic if array in dynamic else {array} for array in program.arrays}
    if views := assigned_in(program.body) & program.arrays.keys():
        function, _ = program.as_function(rewrite(program.body, tidied))
        found = aliases(function, [kind.ndim for kind in program.parameters.values()])
        program.roots |= {v: set().union(*map(program.roots.__getitem__, found.get(v, ()))) for v in views}


@contextlib.contextmanager
def _refusing(kernel: Jitted, what: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        line = f"\n{quote_line(*error.origin)}" if error.origin else ""
        raise NotImplementedError(
            f"labkit cannot generate a {what} for {kernel.py_func.__name__}, because {error.reason}. "
            f"Write one, and give it to the op's `{way_out}`.{line}"
        ) from None
