"""The generated backward of threads that cooperate: against its forward, a hand-written one, and torch."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.bench import cooperating_ops as ops
from labkit.bench.contest import EAGER, LABKIT, Contest, Entry, Setup

BY_HAND, FORWARD = "by hand", "its forward"
# Sums of thousands of float32 terms, added in different orders.
_TOLERANCE = 2e-3


class _Case(NamedTuple):
    name: str
    op: Callable[..., Tensor]
    by_hand: Callable[..., Sequence[Tensor]]
    in_torch: Callable[..., Tensor]
    # The inputs' shapes, given the size of the first axis, and that size.
    shapes: Callable[[int], list[tuple[int, ...]]]
    size: int


_CASES = [
    _Case("softmax", ops.softmax, ops.softmax_by_hand, lambda x: x.softmax(1), lambda n: [(n, 4096)], 2560),
    _Case(
        "RMS norm",
        ops.rms_norm,
        ops.rms_norm_by_hand,
        lambda x, weight: torch.nn.functional.rms_norm(x, weight.shape, weight, float(ops.EPSILON)),
        lambda n: [(n, 4096), (4096,)],
        2560,
    ),
    _Case("tiled matmul", ops.matmul, ops.matmul_by_hand, torch.mm, lambda n: [(n, 512), (512, 512)], 640),
    _Case(
        "soft-DTW", ops.soft_dtw, ops.soft_dtw_by_hand, ops.soft_dtw_in_torch, lambda n: [(n, 128, 128)], 80
    ),
]


def _inputs(case: _Case, count: int, setup: Setup) -> tuple[list[Tensor], Tensor, str]:
    inputs = [torch.rand(shape, device=setup.device, requires_grad=True) for shape in case.shapes(count)]
    sizes = " and ".join(" x ".join(map(str, shape)) for shape in case.shapes(count))
    return inputs, torch.randn_like(case.op(*inputs)), f"{case.name}, {sizes}"


def _backward_alone(case: _Case, setup: Setup) -> Contest:
    inputs, grad, title = _inputs(case, setup.past_cache(case.size), setup)
    out = case.op(*inputs)
    contest = Contest(f"generated backward of {title}", grad.numel(), "outputs", tolerance=_TOLERANCE)
    contest.add(LABKIT, lambda: torch.autograd.grad(out, inputs, grad, retain_graph=True))
    contest.add(BY_HAND, case.by_hand, *(each.detach() for each in (*inputs, out)), grad)
    contest.entries[FORWARD] = Entry(
        lambda: case.op(*inputs), lambda out: torch.autograd.grad(out, inputs, grad)
    )
    return contest


def _both_ways(case: _Case, count: int, setup: Setup) -> Contest:
    """Its peak memory counts what torch saves for its backward, as it does labkit's scratch."""
    inputs, grad, title = _inputs(case, count, setup)
    contest = Contest(f"forward and backward of {title}", grad.numel(), "outputs", tolerance=_TOLERANCE)
    for name, function in ((LABKIT, case.op), (EAGER, case.in_torch)):
        contest.add(name, lambda function=function: torch.autograd.grad(function(*inputs), inputs, grad))
    return contest


def backwards(setup: Setup) -> Iterator[Contest]:
    for case in _CASES:
        yield _backward_alone(case, setup)
        for count in (case.size // 10, case.size):
            yield _both_ways(case, setup.past_cache(count), setup)
