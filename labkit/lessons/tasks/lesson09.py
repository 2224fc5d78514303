# mypy: allow-untyped-defs
"""Lesson 9's exercises."""

import math

import torch
from numba import cuda, float32

import labkit
from labkit.lessons.arithmetic import without_division
from labkit.lessons.budgets import Limit
from labkit.lessons.checks import EMPTY, all_of, function_check, kernel_check, op_check, require
from labkit.lessons.task import Task, Wrong
from labkit.runtime import launch_shape


@cuda.jit
def surface_kernel(density, weights, stop):
    r = cuda.grid(1)
    if r < len(density):
        light = 1.0
        for k in range(density.shape[1]):
            passes = math.exp(-density[r, k])
            weights[r, k] = light * (1 - passes)
            light *= passes
            if light < 0.1:
                stop[r] = k
                return


def surface_op():
    # begin solution
    def outputs(density):
        stop = density.new_full([len(density)], -1, dtype=torch.int64)
        return torch.zeros_like(density), stop

    def grid(density):
        return math.ceil(len(density) / 128), 128

    return labkit.op(outputs=outputs, grid=grid)(surface_kernel)
    # end solution


def surface(density):
    after = torch.exp(-density.cumsum(1))
    before = after * torch.exp(density)
    dark = after < 0.1
    stop = torch.where(dark.any(1), (~dark).sum(1), -1)
    return (before - after) * (before >= 0.1), stop


def _rays():
    for shape in [(3, 9), (301, 5)]:
        yield (torch.rand(shape),)


def _check_surface(make, specification):
    op_check(_rays, gradients=True, names=["weights", "stop"])(make, specification)
    density = torch.rand(2000, 9)
    plan = make().plan(density)
    count = math.prod(map(math.prod, launch_shape(plan.blocks, plan.threads)))
    require(
        count < len(density) + 1024,
        f"For {len(density):,} rays it starts {count:,} threads. Give it a `grid` with one for each ray.",
    )


@cuda.jit
def shares_kernel(density, out):
    r = cuda.grid(1)
    if r < len(density):
        total = 0.0
        for k in range(density.shape[1]):
            total += 1 - math.exp(-density[r, k])
        for k in range(density.shape[1]):
            out[r, k] = (1 - math.exp(-density[r, k])) / total


def shares(density):
    stopped = 1 - torch.exp(-density)
    return stopped / stopped.sum(1, keepdim=True)


def _share_launches():
    for rays, steps in [(3, 4), (11, 9)]:
        yield math.ceil(rays / 4), 4, torch.rand(rays, steps), EMPTY


def _check_gradients(kernel, specification):
    op = labkit.op(outputs=torch.empty_like, grid=lambda density: (math.ceil(len(density) / 4), 4))(kernel)
    function_check(_rays, gradients=True)(op, specification)


def _reads_of(position):
    """By the busiest thread. The learner may have renamed the array."""
    return lambda trace: trace.counts(list(trace.shapes)[position], "load").most


@cuda.jit
def shadow_backward_kernel(passes, grad, grad_passes):
    r = cuda.grid(1)
    if r < len(passes):
        steps = passes.shape[1]
        # begin solution
        in_front = behind = 1.0
        for k in range(steps):
            grad_passes[r, k] = grad[r] * in_front
            in_front *= passes[r, k]
        for k in range(steps - 1, -1, -1):
            grad_passes[r, k] *= behind
            behind *= passes[r, k]
        # end solution


def shadow_backward(passes, grad):
    _, backward = torch.func.vjp(lambda each: each.prod(1), passes)
    return backward(grad)[0]


def _shadows():
    for rays, steps in [(4, 40), (5, 7), (11, 3)]:
        passes = 0.5 + torch.rand(rays, steps)
        passes[1, 1] = passes[3, 0] = passes[3, 2] = 0
        yield math.ceil(rays / 4), 4, passes, torch.randn(rays), EMPTY


_READ_BACK = Wrong(
    ("total += 1 - math.exp(-density[r, k])", "out[r, k] = (1 - math.exp(-density[r, k])) / total"),
    ("out[r, k] = 1 - math.exp(-density[r, k])\n            total += out[r, k]", "out[r, k] /= total"),
    "reads of out",
)

TASKS = [
    Task(
        name="09-surface",
        solution=(surface_kernel, surface_op),
        specification=surface,
        check=_check_surface,
        hints=[
            "Return labkit.op(outputs=..., grid=...)(surface_kernel). Both are functions of density.",
            "What `outputs` makes is the kernel's starting value: zeros for weights, and -1 for stop.",
            "density.new_full([len(density)], -1, dtype=torch.int64) makes stop, on the right device.",
            "`grid` returns (blocks, threads). With 128 threads, take len(density) / 128 blocks, rounded up.",
        ],
    ),
    Task(
        name="09-shares",
        solution=shares_kernel,
        specification=shares,
        check=all_of(
            kernel_check(_share_launches, budget=[Limit("reads of out", 0, _reads_of(1))]), _check_gradients
        ),
        given=_READ_BACK,
        hints=[
            "The generated backward has the inputs, so a term is cheaper to compute again than to keep.",
            "Both `total += out[r, k]` and `out[r, k] /= total` read out.",
            "Let the first loop only add up. Compute each term again in the second, and store it once.",
        ],
    ),
    Task(
        name="09-shadow",
        solution=shadow_backward_kernel,
        specification=shadow_backward,
        check=all_of(
            kernel_check(_shadows, budget=[Limit("reads of a ray's 40 samples", 80, _reads_of(0))]),
            without_division(float32[:, ::1], float32[::1], float32[:, ::1]),
        ),
        hints=[
            "The slope by passes[r, k] is the product of all the others: those in front times those behind.",
            "Dividing the whole product by passes[r, k] gives NaN where that is 0.",
            "Going forwards, store grad[r] times the product so far. Going back, multiply in the rest.",
        ],
    ),
]
