"""Finding a generated derivative that suits a call: in memory, on disk, or else by generating it."""

import functools
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.base.disk_cache import disk_cache
from labkit.derivatives import Derivative, Kind, Launch, Request
from labkit.kernel import Reading, Uses
from labkit.runtime import MAX_BLOCKS, MAX_SHARED_BYTES
from labkit.wiring.batch import Grid
from labkit.wiring.definition import Definition, Values
from labkit.wiring.execution import SIXTEEN_BIT, kernel_dtype, sample_grid

# An op's inputs, and its outputs or their gradients. Only dtypes and sizes count.
Sample = tuple[Values, Values]
Mode = Callable[[object, Request, Sequence[Launch]], Derivative]

_INTEGERS = (numbers.Integral, torch.SymInt)
_SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def variant(
    op: Definition, mode: Mode, samples: Sequence[Sample], wrt: Sequence[int], shared: Collection[int] = ()
) -> tuple[Derivative, tuple[int, ...]]:
    """The derivative, and its `wrt` as positions among the op's inputs and not the kernel's arguments."""
    inputs, outputs = samples[0]
    places: list[Any] = [*op.passed(range(len(inputs))), *(op.starts or ())]
    values = (*op.passed(inputs), *outputs)
    has_halves = any(isinstance(value, Tensor) and value.dtype in SIXTEEN_BIT for value in values)
    kinds = map(_kind_of, values, op.effects(inputs, outputs).uses) if has_halves else map(_kind_of, values)
    request = Request(tuple(kinds), len(values) - len(outputs), tuple(map(places.index, wrt)), has_halves)
    shared = [places.index(k) for k in shared]
    launches = [launch_of(op, *sample, _known_grid(op, *sample), shared) for sample in samples]
    made = _kept(op.reading, mode, request, launches)
    return made, tuple(places[k] for k in made.wrt)


def _kept(reading: Reading, mode: Mode, request: Request, launches: Sequence[Launch]) -> Derivative:
    key = mode.__name__, reading.fingerprint, request

    def load() -> list[Derivative]:
        return (reading.is_portable and (disk := disk_cache()) and disk.load(key, _local(reading))) or []

    for made in (variants := reading.derived(key, load)):
        if made.suits(launches):
            return made
    variants.append(made := mode(reading.kernel, request, launches))
    if reading.is_portable and (disk := disk_cache()):
        disk.save(key, variants, _local(reading))
    return made


def _local(reading: Reading) -> tuple[object, ...]:
    return *reading.files, *reading.functions


def _known_grid(op: Definition, inputs: Values, outputs: Values) -> Grid:
    try:
        return sample_grid(op, inputs, outputs)
    except RuntimeError:
        if not internals.is_tracing():
            raise
        return MAX_BLOCKS, MAX_BLOCKS, MAX_SHARED_BYTES  # `grid` reads values, which a tracer has not got.


def launch_of(
    op: Definition, inputs: Values, outputs: Values, grid: Grid, shared: Collection[int] = ()
) -> Launch:
    arguments: tuple[Any, ...] = tuple(
        value.shape if isinstance(value, Tensor) else value if isinstance(value, _INTEGERS) else None
        for value in (*op.passed(inputs), *outputs)
    )
    blocks, threads = (tuple(each) if isinstance(each, Sequence) else (each,) for each in grid[:2])
    return Launch(arguments, blocks, threads, grid[2], tuple(shared))


def require_suits(op: Definition, made: Derivative, launch: Launch) -> None:
    if not launch.is_within(made.limits):
        raise RuntimeError(
            f"This derivative of op {op.name} was generated for another grid than {launch.blocks} blocks of "
            f"{launch.threads} threads. Ask for it again, with inputs of this size."
        )


def _kind_of(value: object, uses: Uses | None = None) -> Kind:
    if isinstance(value, Tensor):
        return _kind(kernel_dtype(value.dtype, uses) if uses else value.dtype, value.dim())
    return Kind(np.dtype(_SYMBOLS.get(type(value), type(value))))


@functools.cache
def _kind(dtype: torch.dtype, ndim: int) -> Kind:
    return Kind(np.dtype(str(dtype).removeprefix("torch.")), ndim)
