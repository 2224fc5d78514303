# mypy: allow-untyped-defs
"""Exercises of lesson 11: merging online softmaxes, causal attention, and heads that share their keys."""

import math

import numpy as np
import torch
from numba import cuda
from torch.func import vmap

import labkit
from labkit.base.numba_internals.functions import python_function
from labkit.lessons import budgets
from labkit.lessons.checks import EMPTY, function_check, kernel_check, require
from labkit.lessons.pictures.lesson11 import scores_figure
from labkit.lessons.task import Task
from labkit.lessons.torch_work import with_budget


def merge(tops, totals, mixed):
    # begin solution
    shrink = torch.exp(tops - tops.max())
    return shrink @ mixed / (shrink @ totals)
    # end solution


def weighted_by_share(tops, totals, mixed):
    shares = (tops.double() + totals.log()).softmax(0).float()
    return shares @ (mixed / totals[:, None])


def _parts():
    for parts, width, level in ((3, 2, 0), (1, 4, 0), (5, 3, 1000), (4, 4, -1000)):
        yield level + 2 * torch.randn(parts), 1 + 4 * torch.rand(parts), torch.randn(parts, width)
    yield torch.tensor([-500.0, 500, 499]), 1 + torch.rand(3), torch.randn(3, 5)


MERGE = Task(
    name="11-merge",
    solution=merge,
    specification=weighted_by_share,
    check=function_check(_parts),
    hints=[
        "Each part's total and mixed are relative to its own top. Bring them all to one top first.",
        "The factor for part p is exp(tops[p] - tops.max()). It applies to totals[p] and to mixed[p].",
        "Add up the rescaled rows of mixed, and divide by the sum of the rescaled totals.",
    ],
)


# The notebook's own two device functions, for answers that are run outside it.
@cuda.jit(device=True)
def fetch(x, start, rows):
    t = cuda.threadIdx.x
    if start + t < len(x):
        for c in range(rows.shape[1]):
            rows[t, c] = x[start + t, c]


@cuda.jit(device=True)
def absorb(query, key, value, top, total, mixed):
    score = np.float32(0)
    for c in range(len(query)):
        score += query[c] * key[c]
    new_top = max(top, score)
    shrink, weight = math.exp(top - new_top), math.exp(score - new_top)
    for c in range(len(mixed)):
        mixed[c] = mixed[c] * shrink + weight * value[c]
    return new_top, total * shrink + weight


@cuda.jit
def causal_kernel(q, k, v, width, tile, out):
    keys = cuda.shared.array((tile, width), np.float32)
    values = cuda.shared.array((tile, width), np.float32)
    query = cuda.local.array(width, np.float32)
    mixed = cuda.local.array(width, np.float32)
    i, scale = cuda.grid(1), np.float32(width**-0.5)
    for c in range(width):
        query[c], mixed[c] = q[min(i, len(q) - 1), c] * scale, 0
    top, total = np.float32(-math.inf), np.float32(0)
    # begin solution
    end = min(len(k), (cuda.blockIdx.x + 1) * tile)
    for start in range(0, end, tile):
        fetch(k, start, keys)
        fetch(v, start, values)
        cuda.syncthreads()
        for j in range(min(tile, end - start, i + 1 - start)):
            key, value = keys[j], values[j]
            top, total = absorb(query, key, value, top, total, mixed)
        cuda.syncthreads()
    # end solution
    if i < len(q):
        for c in range(width):
            out[i, c] = mixed[c] / total


def masked_attention(q, k, v):
    scores = q @ k.T / math.sqrt(q.shape[1])
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(1) @ v


_WIDTH, _TILE = 2, 4


def _as_op(kernel):
    return labkit.op(
        outputs=lambda q, k, v, width=_WIDTH, tile=_TILE: torch.empty_like(q),
        grid=lambda q, k, v, width, tile: (math.ceil(len(q) / tile), tile),
        constants=["width", "tile"],
    )(kernel)


def _sequences():
    for length, spread in ((14, 1), (1, 1), (4, 1), (7, 30)):
        q, k, v = torch.randn(3, length, _WIDTH)
        yield math.ceil(length / _TILE), _TILE, spread * q, spread * k, v, EMPTY


def _check_causal(kernel, specification):
    require(python_function(kernel), "The answer must be a kernel: put @cuda.jit above it.")
    with_constants = _as_op(kernel).plan(*torch.zeros(3, 1, _WIDTH)).kernel
    check = kernel_check(_sequences, budget=[budgets.reads(200)], draw=scores_figure)
    check(with_constants, specification)


CAUSAL = Task(
    name="11-causal",
    solution=causal_kernel,
    specification=masked_attention,
    check=_check_causal,
    hints=[
        "Start from the loop of attention_kernel. Key j of a tile is token start + j of the sequence.",
        "Absorb a key only if start + j <= i. Every thread must still fetch, and reach both barriers.",
        "No query of this block looks past token (cuda.blockIdx.x + 1) * tile. End the outer loop there.",
    ],
)


def grouped(attend, q, k, v):
    # begin solution
    one_group = vmap(attend, in_dims=(0, None, None))
    groups = q.unflatten(0, (len(k), -1))
    return vmap(one_group)(groups, k, v).flatten(0, 1)
    # end solution


def head_by_head(attend, q, k, v):
    size = len(q) // len(k)
    heads = [attend(q[h], k[h // size], v[h // size]) for h in range(len(q))]
    return torch.stack(heads)


_ATTEND = _as_op(causal_kernel)


def _heads(heads, groups, queries, keys):
    return _ATTEND, torch.randn(heads, queries, _WIDTH), *torch.randn(2, groups, keys, _WIDTH)


GROUPED = Task(
    name="11-grouped",
    solution=grouped,
    specification=head_by_head,
    check=with_budget(
        function_check(lambda: [_heads(heads, groups, 5, 5) for heads, groups in ((6, 2), (3, 1), (3, 3))]),
        lambda: _heads(8, 2, 4, 256),  # Few queries, so that only a copy of k or v breaks the budget.
        [budgets.launches(1), budgets.allocated_bytes(2000)],
    ),
    hints=[
        "Give q an axis for the groups and one for the heads within a group: (groups, size, length, width).",
        "Within a group, map over q alone: in_dims=(0, None, None). Then map that over the groups.",
        "Flatten the two leading axes of the result back into one.",
    ],
)

TASKS = [MERGE, CAUSAL, GROUPED]
