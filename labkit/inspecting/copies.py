"""A launch's arguments on the host, and copies of them that keep their strides and overlaps."""

import ctypes
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import cuda
from numpy.lib.array_utils import byte_bounds

from labkit.base.numba_internals.functions import python_function
from labkit.inspecting.records import ALLOCATION_SPACING, TraceTooLong
from labkit.runtime import host_arguments

MAX_BYTES = 256 * 2**20


class ArgumentCopies(NamedTuple):
    args: list[object]
    arrays: dict[str, np.ndarray]  # By name. One in a tuple is called "pair[0]".
    addresses: list[int]  # Where a GPU might have put each array's first element.


def kernel_function(kernel: object) -> FunctionType:
    function = python_function(kernel)
    if function is None:
        raise TypeError(
            f"kernel must be a function decorated with @cuda.jit, or an op, but it is {kernel!r}."
        )
    return function


def named_arguments(function: FunctionType, args: Sequence[object]) -> list[tuple[str, object]]:
    """Each argument's name and its value, with arrays as NumPy's. CPU data is viewed, not copied."""
    spec = inspect.getfullargspec(function)
    names = spec.args + [f"{spec.varargs}[{i}]" for i in range(len(args) - len(spec.args)) if spec.varargs]
    if len(args) != len(names):
        raise TypeError(
            f"{function.__name__}({', '.join(names)}) takes {len(names)} arguments, but got {len(args)}."
        )
    storages: dict[int, torch.UntypedStorage] = {}
    on_cpu = _map_leaves(lambda name, arg: _on_cpu(arg, storages), zip(names, args, strict=True))
    return list(zip(names, host_arguments(function.__name__, on_cpu), strict=True))


def _map_leaves(change: Callable[[str, Any], object], named: Iterable[tuple[str, object]]) -> list[object]:
    def visit(name: str, value: object) -> object:
        if not isinstance(value, tuple):
            return change(name, value)
        return getattr(value, "_make", tuple)(visit(f"{name}[{i}]", part) for i, part in enumerate(value))

    return [visit(name, value) for name, value in named]


def _on_cpu(arg: Any, storages: dict[int, torch.UntypedStorage]) -> object:
    if isinstance(arg, torch.Tensor) and arg.is_cuda:
        # The whole storage is moved, once, so that strides and aliasing survive.
        storage = arg.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.cpu()
        view = torch.empty(0, dtype=arg.dtype)
        return view.set_(storages[storage.data_ptr()], arg.storage_offset(), arg.shape, arg.stride())
    if hasattr(arg, "__cuda_array_interface__") and not hasattr(arg, "labkit_array"):
        return (arg if hasattr(arg, "copy_to_host") else cuda.as_cuda_array(arg)).copy_to_host()
    return arg


def copy_arguments(named: list[tuple[str, object]]) -> ArgumentCopies:
    leaves: dict[str, object] = {}
    _map_leaves(leaves.__setitem__, named)
    placed = _copy_together({name: leaf for name, leaf in leaves.items() if isinstance(leaf, np.ndarray)})
    arrays = {name: array for name, (array, _) in placed.items()}
    # A record is passed by reference, as an array is.
    args = _map_leaves(
        lambda name, leaf: arrays.get(name, leaf.copy() if type(leaf) is np.void else leaf), named
    )
    return ArgumentCopies(args, arrays, [address for _, address in placed.values()])


def _copy_together(arrays: dict[str, np.ndarray]) -> dict[str, tuple[np.ndarray, int]]:
    """A copy and a pretend address for each array. Arrays that overlap still do."""
    groups: list[tuple[int, int, list[str]]] = []
    for (low, high), name in sorted(
        (byte_bounds(array), name) for name, array in arrays.items() if array.size
    ):
        if groups and low < groups[-1][1]:
            groups[-1] = (groups[-1][0], max(high, groups[-1][1]), [*groups[-1][2], name])
        else:
            groups.append((low, high, [name]))
    if (total := sum(high - low for low, high, _ in groups)) > MAX_BYTES:
        raise TraceTooLong(
            f"The tracer copies at most {MAX_BYTES >> 20} MiB, but the arguments span {total >> 20:,} MiB. "
            "Trace a smaller input."
        )
    copies = {name: (array.copy(), 0) for name, array in arrays.items() if not array.size}
    # Numbered in the order of the parameters, so that addresses are the same on every run.
    groups.sort(key=lambda group: min(map(list(arrays).index, group[2])))
    for number, (low, high, names) in enumerate(groups, start=1):
        padding = low % 16  # Keeps every array as well aligned as it was.
        memory = np.empty(padding + high - low, np.uint8)
        ctypes.memmove(memory.ctypes.data + padding, low, high - low)
        start = min(_allocation_start(arrays[name]) for name in names)
        for name in names:
            old = arrays[name]
            new = np.ndarray(old.shape, old.dtype, memory, padding + old.ctypes.data - low, old.strides)
            copies[name] = (new, number * ALLOCATION_SPACING + old.ctypes.data - start)
    return {name: copies[name] for name in arrays}


def _allocation_start(array: np.ndarray) -> int:
    owner: object = array
    while (owner := getattr(owner, "base", None)) is not None:
        if isinstance(owner, torch.Tensor):
            return owner.untyped_storage().data_ptr()
        if isinstance(owner, np.ndarray):
            array = owner
    return byte_bounds(array)[0]
