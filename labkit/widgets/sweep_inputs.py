"""Keeping a sweep's inputs the same on every run, and for every variant."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# Puts one value back as it was, and says whether it had changed.
Restorer = Callable[[], bool]


@contextmanager
def seeded() -> Iterator[None]:
    """Seed the global generators, and put them back after, so that other cells keep their own numbers."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()), device_type="cuda"):
        for seed in (
            torch.default_generator.manual_seed,
            torch.cuda.manual_seed_all,
            random.seed,
            np.random.seed,
        ):
            seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class Backup:
    """A copy of tensors, modules and arrays, and of the lists, tuples and dicts that hold them."""

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        self._restorers = [(place, each) for place, value in enumerate(inputs) for each in _restorers(value)]

    def restore(self) -> str:
        """Undo every change, and name the first input that had one, or return ""."""
        changed = [place for place, restore in self._restorers if restore()]
        return f"argument {changed[0] + 1}" if changed else ""


def _restorers(value: Any) -> Iterator[Restorer]:
    parts: Any = ()
    if isinstance(value, torch.Tensor):
        if value.layout in (torch.strided, torch.jagged):
            yield _tensor_restorer(value.values() if value.is_nested else value)
    elif isinstance(value, np.ndarray):
        yield _array_restorer(value)
    elif hasattr(value, "copy_to_device"):  # One of numba's device arrays.
        yield _device_array_restorer(value)
    elif isinstance(value, torch.nn.Module):
        parts = [*value.parameters(), *value.buffers()]
    elif isinstance(value, list | dict):
        yield _container_restorer(value)
        parts = _members(value)
    elif isinstance(value, tuple):
        parts = value
    for part in parts:
        yield from _restorers(part)


def _tensor_restorer(tensor: torch.Tensor) -> Restorer:
    # The bytes themselves are compared, because a kernel's writes leave no mark on a tensor.
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    saved, view = memory.clone(), tensor.detach()

    def restore() -> bool:
        if (tensor.shape, tensor.stride()) == (view.shape, view.stride()) and torch.equal(memory, saved):
            return False
        memory.copy_(saved)
        tensor.data = view
        torch.autograd.graph.increment_version(tensor)
        return True

    return restore


def _array_restorer(array: np.ndarray) -> Restorer:
    saved = array.copy()

    def restore() -> bool:
        if changed := array.tobytes() != saved.tobytes():
            array[...] = saved
        return changed

    return restore


def _device_array_restorer(array: Any) -> Restorer:
    saved = array.copy_to_host()

    def restore() -> bool:
        if changed := array.copy_to_host().tobytes() != saved.tobytes():
            array.copy_to_device(saved)
        return changed

    return restore


def _members(container: list[Any] | dict[Any, Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _container_restorer(container: Any) -> Restorer:
    saved = copy.copy(container)

    def restore() -> bool:
        if changed := [*map(id, _members(container))] != [*map(id, _members(saved))]:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(saved)
        return changed

    return restore
