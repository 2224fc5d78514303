"""One exercise for each ready-made check. The tests install this module as lesson 99."""

import torch
from numba import cuda

import labkit
from labkit.lessons.checks import EMPTY, ZEROS, all_of, audit_check, function_check, kernel_check
from labkit.lessons.task import Right, Task, Wrong


@cuda.jit(device=True)
def squared(value):
    # begin solution
    return value * value
    # end solution


@cuda.jit
def square_kernel(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = squared(x[i])


def square(x):
    return x**2


def square_launches():
    for n in (1, 13, 33):
        yield (n + 7) // 8, 8, torch.randn(2 * n)[::2], EMPTY


@cuda.jit
def totals_kernel(labels, x, totals, count):
    i = cuda.grid(1)
    # begin solution
    if i < x.size:
        cuda.atomic.add(totals, labels[i], x[i])
        cuda.atomic.add(count, 0, 1)
    # end solution


def totals(labels, x):
    return torch.zeros(3).index_add(0, labels, x), torch.tensor([len(x)])


def totals_launches():
    yield 3, 4, torch.randint(3, (11,)), torch.randn(11), ZEROS, ZEROS


def launch_square(x):
    out = x.new_empty(x.numel())
    if x.numel():
        labkit.launch(square_kernel, (x.numel() + 31) // 32, 32, x.contiguous().view(-1), out)
    return out.view(x.shape)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return launch_square(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        # begin solution
        return 2 * x * grad
        # end solution

    @staticmethod
    def vmap(info, in_dims, x):
        # begin solution
        return Square.apply(x), in_dims[0]
        # end solution


def matrices():
    yield (torch.randn(3, 5),)


TASKS = [
    Task(
        name="99-square",
        solution=(squared, square_kernel),
        specification=square,
        check=kernel_check(square_launches),
        hints=["Multiply.", "By itself."],
        wrong=[
            Wrong("i < x.size", "True", "out of range"),
            Wrong("i < x.size", "i < x.size - 1", "never written"),
            Wrong("value * value", "value * 2", "Wrong values in out"),
            Wrong("out[i] =", "x[i] = out[i] =", "changes its input x"),
            Wrong("value * value", "valeu * value", "The name 'valeu' is not defined"),
            Wrong("value * value", "float(str(value)) ** 2", "Running it raised"),
            Wrong("@cuda.jit\n", "", "put @cuda.jit above it"),
            Wrong(("(x, out)", "out[i]"), ("(x)", "x[i]"), "must take 2 arguments"),
        ],
    ),
    Task(
        name="99-totals",
        right=[Right("cuda.atomic.add(count, 0, 1)", "cuda.atomic.sub(count, 0, -1)")],
        solution=totals_kernel,
        specification=totals,
        check=kernel_check(totals_launches),
        hints=["Threads share a total.", "Use cuda.atomic.add."],
        wrong=[Wrong("cuda.atomic.add(totals, labels[i], x[i])", "totals[labels[i]] += x[i]", "race")],
    ),
    Task(
        name="99-function",
        solution=Square,
        specification=square,
        check=all_of(
            function_check(matrices, gradients=True),
            function_check(matrices, through=torch.vmap, max_launches=1),
            audit_check(matrices, only="vmap"),
        ),
        hints=["Chain rule.", "The batch axis stays where it is."],
        wrong=[
            Wrong("2 * x * grad", "2 * x", "Wrong values in the gradient of x"),
            Wrong("2 * x * grad", "None", "No gradient reaches x"),
            Wrong("2 * x * grad", "2 * x @ grad", "RuntimeError: mat1"),
            Wrong("2 * x * grad", "2 * x * grd", "cell:\n    return 2 * x * grd\nThe values are right, but"),
            Wrong("launch_square(x)", "launch_square(x).double()", "has dtype float64 instead of float32"),
            Wrong("Square.apply(x)", "torch.stack([Square.apply(row) for row in x])", "took 3 launches"),
            Wrong("in_dims[0]", "0", "labkit.check fails at"),
        ],
    ),
]
