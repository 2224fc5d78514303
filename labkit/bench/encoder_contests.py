"""`encode` against native PyTorch and JAX, in 16 bits, at other shapes, and under vmap."""

import ctypes
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from labkit.bench.contest import COMPILED, EAGER, JAX, LABKIT, Contest, Setup, compiled, total_bytes
from labkit.ops import encode
from labkit.workloads.encoders import encoder_parameters, native_encode

Size = int | tuple[int, int, int]

_SET_HUGE_PAGES_OFF = 41  # Linux's PR_SET_THP_DISABLE


def encoder_inputs(setup: Setup, grids: int, channels: int, size: Size, points: int) -> list[Tensor]:
    tensors = torch.rand(setup.sized(points), 3) * 2 - 1, *encoder_parameters(grids, channels, size)
    return [tensor.to(setup.device) for tensor in tensors]


def _title(args: list[Tensor]) -> str:
    grids, channels, *shape = args[4].shape
    cells = f"{shape[0]}^3" if len(set(shape)) == 1 else "x".join(map(str, shape))
    return f"G={grids}, C={channels}, {cells}, {len(args[0]):,} points"


def _with_grid_gradient(function: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def run(*args: Tensor) -> tuple[Tensor, Tensor]:
        *pose, grids, upstream = args
        features = function(*pose, grids := grids.detach().requires_grad_())
        return features.detach(), torch.autograd.grad(features, grids, upstream)[0]

    return run


def _against_native(setup: Setup, args: list[Tensor], backward: bool) -> Contest:
    points, grids = args[0], args[4]
    upstream = [points.new_empty(len(points), grids.shape[0] * grids.shape[1]).normal_()] if backward else []
    output = 4 * len(points) * grids.shape[0] * grids.shape[1]
    # A few points read only their own 8 corners of a large grid, but its gradient is written whole.
    traffic = total_bytes(*args[:4]) + output
    least = traffic + min(grids.nbytes, 8 * output) + backward * (traffic + grids.nbytes)
    name = f"encode {'forward and grid gradient' if backward else 'forward'}, {_title(args)}"
    contest = Contest(name, len(points), "points", least_bytes=least)
    # For a point in a grid: 18 for its pose, 18 for the corners' weights, and 16 for each channel.
    contest.least_flops = len(points) * grids.shape[0] * (36 + 16 * grids.shape[1]) * (1 + backward)
    functions: dict[str, Callable[..., Tensor]] = {LABKIT: encode, EAGER: native_encode}
    if setup.compile:
        functions[COMPILED] = compiled(native_encode)
    for label, function in functions.items():
        contest.add(label, _with_grid_gradient(function) if backward else function, *args, *upstream)
    if setup.jax:
        contest.entries[JAX] = setup.jax.encode(*args, *upstream)
    return contest


def _both_ways(setup: Setup, shapes: Iterable[tuple[int, int, Size, int]]) -> Iterator[Contest]:
    for sizes, backward in itertools.product(shapes, (False, True)):
        yield _against_native(setup, encoder_inputs(setup, *sizes), backward)


def headline(setup: Setup) -> Iterator[Contest]:
    # The features alone take 67 MB, so these sizes pass a GPU's cache as they are.
    return _both_ways(setup, [(64, 2, 8, 2**17), (32, 2, 64, 2**18)])


def _in_small_pages(call: Callable[[], object]) -> object:
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    prctl(_SET_HUGE_PAGES_OFF, 1, 0, 0, 0)
    try:
        return call()
    finally:
        prctl(_SET_HUGE_PAGES_OFF, 0, 0, 0, 0)


def huge_pages(setup: Setup) -> Iterator[Contest]:
    """How much of the lead comes from asking Linux for 2 MiB pages behind fresh outputs."""
    if sys.platform == "linux" and setup.device.type == "cpu":
        for contest in headline(replace(setup, compile=False, jax=None)):
            contest.name = f"huge pages: {contest.name}"
            yield contest.add("labkit, 4 KiB pages", _in_small_pages, contest.entries[LABKIT].call)


def other_shapes(setup: Setup) -> Iterator[Contest]:
    shapes: list[tuple[int, int, Size, int]] = [(16, channels, 24, 2**16) for channels in (1, 3, 4, 8)]
    shapes += [(1, 2, 64, 2**19), (16, 2, (5, 96, 33), 2**16), (32, 2, 64, 2**10)]
    return _both_ways(replace(setup, compile=False, jax=None), shapes)


def half_precision(setup: Setup, points: int = 2**18) -> Iterator[Contest]:
    *pose, grids = args = encoder_inputs(setup, 32, 2, 64, points)
    count = len(pose[0])
    traffic = pose[0].nbytes + grids.nbytes // 2 + 2 * count * grids.shape[0] * grids.shape[1]
    for dtype in ("float16", "bfloat16"):
        name = f"encode forward, {dtype} grids, {_title(args)}"
        contest = Contest(name, count, "points", least_bytes=traffic)
        contest.add(LABKIT, encode, *pose, grids.to(getattr(torch, dtype)))
        yield contest.add("labkit in float32", encode, *args)


def forum(setup: Setup) -> Iterator[Contest]:
    """The size of the question behind lessons 6 and 7. It needs about 16 GB."""
    yield from _both_ways(replace(setup, jax=None), [(32, 2, 64, 2**23)])
    yield from half_precision(setup, 2**23)


def ensemble(setup: Setup) -> Iterator[Contest]:
    members = [encoder_inputs(replace(setup, shrink=1), 2, 2, 4, 32) for _ in range(setup.sized(256))]
    stacked = [torch.stack(column) for column in zip(*members, strict=True)]
    name = f"folded vmap rule: {len(members)} encoders, {_title(members[0])}"
    contest = Contest(name, len(members), "encoders")
    contest.add(LABKIT, torch.vmap(encode), *stacked)
    yield contest.add("looped Function", lambda: torch.stack([encode(*member) for member in members]))
