"""The global state that an audit runs in, and puts back."""

import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from labkit.base.torch_internals import vmap_fallback_is_quiet
from labkit.checking.tensors import Tensors, same_shapes
from labkit.inspecting import FillEmpty


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerators = [] if device.type == "cpu" else [device]
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            np.errstate(all="ignore"),
            torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            vmap_fallback_is_quiet(),
            _empty_is_nan(True),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def random_state(device: torch.device) -> list[object]:
    """A value that changes whenever one of the global generators is used."""
    state: list[object] = [
        torch.get_rng_state().tolist(),
        random.getstate(),
        pickle.dumps(np.random.get_state()),
    ]
    if device.type != "cpu":
        state.append(torch.get_device_module(device).get_rng_state(device).tolist())
    return state


@contextmanager
def _empty_is_nan(enabled: bool) -> Iterator[None]:
    # In deterministic mode torch.empty fills with NaN, so an unwritten element cannot be right by luck.
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn" if enabled else "default")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def first_uninitialised(run: Callable[[], Tensors]) -> int | None:
    """Which of `run`'s results holds NaNs (or the largest integer) only because torch.empty does."""
    filled = run()
    if not any(_is_fill(tensor).any() for tensor in filled):
        return None
    # The mode does not reach into custom ops or backward. There, results that are
    # alive together cannot all get the block that a filled tensor has just freed.
    with _empty_is_nan(False), FillEmpty(torch.Tensor.zero_):
        attempts = [run() for _ in range(16)]
    for index, tensor in enumerate(filled):
        others = [attempt[index] for attempt in attempts if same_shapes(attempt, filled)]
        if any((_is_fill(tensor) & ~_is_fill(other)).any() for other in others):
            return index
    return None


def _is_fill(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        return tensor.isnan()
    return tensor == torch.iinfo(tensor.dtype).max
