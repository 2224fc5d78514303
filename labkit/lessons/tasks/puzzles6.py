# mypy: allow-untyped-defs
"""Puzzles 6: the layers of a transformer. Softmax, layer norm, its backward, dropout, ragged and branches."""

import math
from functools import partial

import numpy as np
import torch
from numba import cuda

import labkit
from labkit.lessons import budgets
from labkit.lessons.checks import EMPTY, all_of, digits, function_check, kernel_check
from labkit.lessons.pictures.threads import rounds_figure, writers_figure
from labkit.lessons.task import Task, Wrong
from labkit_kernels.random import uniform


def _writers(array, threads):
    return partial(writers_figure, array=array, block_size=threads)


# The notebook's own two, for answers that are run outside it.
@cuda.jit(device=True)
def warp_sum(value):
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_xor_sync(0xFFFFFFFF, value, distance)
    return value


@cuda.jit(device=True)
def warp_max(value):
    for distance in (16, 8, 4, 2, 1):
        other = cuda.shfl_xor_sync(0xFFFFFFFF, value, distance)
        value = max(value, other)
    return value


@cuda.jit
def softmax(x, out):
    row, lane = cuda.blockIdx.x, cuda.laneid
    # begin solution
    score = x[row, lane] if lane < x.shape[1] else -math.inf
    weight = math.exp(score - warp_max(score))
    total = warp_sum(weight)
    if lane < x.shape[1]:
        out[row, lane] = weight / total
    # end solution


def softmax_of_rows(x):
    return x.softmax(1)


def _scores():
    for rows, columns, level in ((3, 20, 0), (1, 32, 0), (1, 1, 0), (2, 5, 1000), (2, 6, -1000)):
        yield rows, 32, level + digits(rows, columns), EMPTY


SOFTMAX = Task(
    name="p6-softmax",
    solution=softmax,
    specification=softmax_of_rows,
    check=kernel_check(_scores, budget=[budgets.reads_each(1)], draw=_writers("out", 32)),
    hints=[
        "Subtract the row's largest score before exp, and divide by the sum of the results.",
        "Every lane must call warp_max and warp_sum, so a spare lane needs a score that changes neither.",
        "Give spare lanes -math.inf, whose exp is 0. Guard only the read and the write.",
    ],
)


@cuda.jit
def log_sum_exp(x, out):
    row, lane = cuda.blockIdx.x, cuda.laneid
    top, total = -math.inf, 0.0
    # begin solution
    for c in range(lane, x.shape[1], 32):
        score = x[row, c]
        new_top = max(top, score)
        total *= math.exp(top - new_top)
        top, total = new_top, total + math.exp(score - new_top)
    highest = warp_max(top)
    total = warp_sum(total * math.exp(top - highest))
    if lane == 0:
        out[row] = highest + math.log(total)
    # end solution


def log_sum_exp_of_rows(x):
    return x.logsumexp(1)


def _logits():
    for rows, columns, level in ((4, 90, 0), (1, 3, 0), (2, 40, 1000), (2, 33, -1000)):
        yield rows, 32, level + 3 * torch.randn(rows, columns), EMPTY


LOG_SUM_EXP = Task(
    name="p6-one-pass",
    solution=log_sum_exp,
    specification=log_sum_exp_of_rows,
    check=kernel_check(
        _logits, rtol=1e-6, budget=[budgets.reads_each(3)], draw=lambda trace: trace.sectors.figure("x")
    ),
    hints=[
        "Each lane takes every 32nd score. It keeps its largest so far, and its sum of exp(score - top).",
        "When top rises, multiply total by exp(old top - new top).",
        "The lanes end with different tops. Rescale each total to warp_max(top) before adding them up.",
    ],
)


@cuda.jit
def layer_norm(x, weight, out):
    row, lane = cuda.blockIdx.x, cuda.laneid
    width = x.shape[1]
    # begin solution
    value = x[row, lane] if lane < width else np.float32(0)
    mean = warp_sum(value) / width
    centred = value - mean if lane < width else 0.0
    variance = warp_sum(centred * centred) / width
    scale = 1 / math.sqrt(variance + 1e-5)
    if lane < width:
        out[row, lane] = centred * scale * weight[lane]
    # end solution


def layer_norm_of_rows(x, weight):
    return torch.nn.functional.layer_norm(x.double(), weight.shape, weight.double()).float()


def _activations():
    for x in (digits(3, 20), digits(1, 32), torch.full((2, 4), 3.0), 10_000 + digits(2, 7)):
        yield len(x), 32, x, digits(x.shape[1]), EMPTY


LAYER_NORM = Task(
    name="p6-layer-norm",
    solution=layer_norm,
    specification=layer_norm_of_rows,
    check=kernel_check(_activations, atol=5e-3, budget=[budgets.reads_each(2)], draw=_writers("out", 32)),
    hints=[
        "Call warp_sum twice: for the mean, and then for the squares of value - mean.",
        "A spare lane's value is 0, but its value - mean is not. It must add nothing to the variance.",
        "mean(x * x) - mean ** 2 loses every digit when the mean is large, so centre first.",
    ],
)


@cuda.jit
def norm_backward(y, scale, grad_y, grad_x):
    row, lane = cuda.blockIdx.x, cuda.laneid
    width = y.shape[1]
    # begin solution
    mine, grad = np.float32(0), np.float32(0)
    if lane < width:
        mine, grad = y[row, lane], grad_y[row, lane]
    shift = warp_sum(grad) / width
    stretch = warp_sum(grad * mine) / width
    if lane < width:
        grad_x[row, lane] = scale[row] * (grad - shift - mine * stretch)
    # end solution


def through_the_norm(y, scale, grad_y):
    shift = grad_y.mean(1, keepdim=True)
    stretch = (grad_y * y).mean(1, keepdim=True)
    return scale[:, None] * (grad_y - shift - y * stretch)


def _normalised():
    for rows, width in ((3, 20), (1, 32), (2, 3)):
        x = torch.randn(rows, width)
        scale = 1 / x.std(1, correction=0)
        yield rows, 32, (x - x.mean(1, keepdim=True)) * scale[:, None], scale, digits(rows, width), EMPTY


NORM_BACKWARD = Task(
    name="p6-norm-backward",
    solution=norm_backward,
    specification=through_the_norm,
    check=kernel_check(_normalised, atol=1e-4, budget=[budgets.reads_each(3)], draw=_writers("grad_x", 32)),
    hints=[
        "Read y and grad_y once, into variables. Spare lanes take 0 for both.",
        "The two means are two calls of warp_sum, outside any branch. Divide by width, not by 32.",
    ],
)


@cuda.jit
def echo_backward(grad_y, grad_x):
    t, i = cuda.threadIdx.x, cuda.grid(1)
    grad_tile = cuda.shared.array(8, np.float32)
    # begin solution
    grad = grad_y[i]
    grad_tile[t] = grad
    cuda.syncthreads()
    grad_tile[(t + 3) % 8] += 2 * grad
    cuda.syncthreads()
    grad_x[i] = grad_tile[t]
    # end solution


def gradient_of_echo(grad_y):
    x = torch.zeros_like(grad_y, requires_grad=True)
    tiles = x.view(-1, 8)
    y = (tiles + 2 * tiles.roll(-3, 1)).flatten()
    return torch.autograd.grad(y, x, grad_y)[0]


REVERSE = Task(
    name="p6-in-reverse",
    solution=echo_backward,
    specification=gradient_of_echo,
    check=kernel_check(
        lambda: [(blocks, 8, digits(8 * blocks), EMPTY) for blocks in (2, 1)],
        budget=[budgets.reads_each(1), budgets.atomics(0)],
        draw=lambda trace: rounds_figure(trace, 8, (*trace.shared, "grad_x")),
    ),
    hints=[
        "Thread t read cells t and (t + 3) % 8. So it owes grad to the first, and 2 * grad to the second.",
        "Pay the first debt with a store, then wait. Pay the second, then wait. Then thread t takes cell t.",
    ],
)


@cuda.jit
def dropout(x, key, keep, out):
    c, r = cuda.grid(2)
    if r < x.shape[0] and c < x.shape[1]:
        # begin solution
        if uniform(key[0], r * x.shape[1] + c) < keep:
            out[r, c] = x[r, c] / keep
        else:
            out[r, c] = 0
        # end solution


@cuda.jit
def _draw(key, out):
    i = cuda.grid(1)
    out[i] = uniform(key[0], i)


def draws(key, count):
    out = torch.empty(count)
    labkit.launch(_draw, count, 1, key, out)
    return out


def masked(x, key, keep):
    kept = draws(key, x.numel()).view(x.shape) < keep
    return torch.where(kept, x / keep, 0)


def _dropped():
    for rows, columns, keep in ((6, 15, 0.5), (3, 2, 0.75), (5, 4, 1.0)):
        blocks = math.ceil(columns / 8), math.ceil(rows / 4)
        yield blocks, (8, 4), digits(rows, columns), torch.randint(2**62, (1,)), keep, EMPTY


DROPOUT = Task(
    name="p6-dropout",
    solution=dropout,
    specification=masked,
    check=kernel_check(
        _dropped,
        budget=[budgets.Limit("reads of x", 60, lambda trace: trace.counts("x", "load").total)],
        draw=lambda trace: trace.thread_figure(*range(math.prod(trace.blocks) * 32), arrays=["x"]),
    ),
    hints=[
        "Element (r, c) is number r * x.shape[1] + c. With c alone, every row would get the same mask.",
        "Draw first. Read x only in the branch that keeps it, and write 0 in the other.",
    ],
)


@cuda.jit
def mean_pool(tokens, out):
    lane = cuda.laneid
    # begin solution
    for c in range(lane, tokens.shape[1], 32):
        total = 0.0
        for i in range(len(tokens)):
            total += tokens[i, c]
        out[c] = total / max(len(tokens), 1)
    # end solution


def mean_or_zeros(tokens):
    return tokens.sum(0) / max(len(tokens), 1)


def _over_sentences(kernel, specification):
    op = labkit.op(outputs=lambda tokens: tokens.new_empty(tokens.shape[1]), grid=lambda _: (1, 32))(kernel)
    case = digits(9, 40), torch.tensor([0, 3, 3, 4, 9])
    function_check(lambda: [case], through=labkit.ragged_vmap, max_launches=1)(op, specification)


POOL = Task(
    name="p6-pool",
    solution=mean_pool,
    specification=mean_or_zeros,
    check=all_of(
        kernel_check(
            lambda: [(1, 32, digits(*shape), EMPTY) for shape in ((5, 64), (0, 3), (1, 40), (35, 2))],
            budget=[budgets.sectors(40, "load")],
            draw=lambda trace: trace.sectors.figure("tokens"),
        ),
        _over_sentences,
    ),
    hints=[
        "There are no offsets: len(tokens) is this sentence's length, and it may be 0.",
        "Give the lanes neighbouring columns, and let each walk down its own. They need not cooperate.",
        "A row may be wider than the warp: for c in range(lane, tokens.shape[1], 32).",
    ],
)


@cuda.jit
def rotate(x, angle, out):
    i = cuda.grid(1)
    if 2 * i < x.size:
        a, b = x[2 * i], x[2 * i + 1]
        turn = angle[i]
        cos, sin = math.cos(turn), math.sin(turn)
        out[2 * i], out[2 * i + 1] = a * cos - b * sin, b * cos + a * sin


def rotate_pairs(x, angle):
    turned = torch.view_as_complex(x.view(-1, 2)) * torch.exp(1j * angle)
    return torch.view_as_real(turned).flatten()


_PAIRED = """\
    if 2 * i < x.size:
        a, b = x[2 * i], x[2 * i + 1]
        turn = angle[i]
        cos, sin = math.cos(turn), math.sin(turn)
        out[2 * i], out[2 * i + 1] = a * cos - b * sin, b * cos + a * sin"""
_BY_PARITY = """\
    if i < x.size:
        turn = angle[i // 2]
        if i % 2 == 0:
            out[i] = x[i] * math.cos(turn) - x[i + 1] * math.sin(turn)
        else:
            out[i] = x[i] * math.cos(turn) + x[i - 1] * math.sin(turn)"""
ROTATE = Task(
    name="p6-rotate",
    solution=rotate,
    specification=rotate_pairs,
    check=kernel_check(
        lambda: [(math.ceil(n / 64), 64, digits(n), torch.randn(n // 2), EMPTY) for n in (128, 2, 70)],
        budget=[
            budgets.Limit("divergent branches", 0, lambda trace: trace.divergence.total().divergent),
            budgets.reads_each(3),
        ],
        draw=lambda trace: trace.divergence.figure(),
    ),
    given=Wrong(_PAIRED, _BY_PARITY, "divergent branches"),
    hints=[
        "Even and odd lanes take different sides, so every warp runs both, each half empty.",
        "Let one thread do a whole pair. Or keep a thread for each element, and turn the test into "
        "arithmetic: the partner is i ^ 1, and the sign is 2 * (i % 2) - 1.",
    ],
)

TASKS = [SOFTMAX, LOG_SUM_EXP, LAYER_NORM, NORM_BACKWARD, REVERSE, DROPOUT, POOL, ROTATE]
