# mypy: allow-untyped-defs
"""Puzzles 4: batching in torch. Axes, vmap rules, per-sample gradients, dispatch, offsets and chunks."""

from functools import reduce

import torch
from torch.func import grad, vmap

import labkit
from labkit.lessons import budgets
from labkit.lessons.checks import all_of, calling, function_check, noting
from labkit.lessons.row_functions import UnbatchedGap, UnbatchedRecords
from labkit.lessons.task import Task, Wrong
from labkit.lessons.torch_work import with_budget


def _randn(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


def match(signal, tune):
    return torch.dot(signal, tune) / signal.norm()


def match_all(signals, tunes):
    # begin solution
    each_signal = vmap(match, in_dims=(1, None))
    return vmap(each_signal, in_dims=(None, 0))(signals, tunes)
    # end solution


def match_in_loops(signals, tunes):
    return torch.tensor([[match(signal, tune) for signal in signals.T] for tune in tunes])


AXES = Task(
    name="p4-axes",
    solution=(match, match_all),
    specification=match_in_loops,
    check=with_budget(
        all_of(
            function_check(lambda: [_randn((7, 3), (5, 7)), _randn((4, 4), (4, 4)), _randn((2, 1), (1, 2))]),
            calling("match", lambda: _randn((7, 3), (5, 7))),
        ),
        lambda: _randn((50, 30), (20, 50)),
        [budgets.operations(12)],
    ),
    hints=[
        "in_dims has an entry for each argument: the axis to map over, or None to pass it whole.",
        "vmap(match, in_dims=(1, None)) matches every signal against one tune. Map that over the tunes.",
        "The outer vmap's axis comes first in the result.",
    ],
)


class Records(UnbatchedRecords):
    @staticmethod
    def vmap(info, in_dims, x):
        # begin solution
        x = x.movedim(in_dims[0], 0)
        out = Records.apply(x.flatten(0, 1))
        return out.view(x.shape), 0
        # end solution


def highest_so_far(x):
    return x.cummax(1).values


def _under(in_dims, *shapes):
    """Under a vmap for each entry of `in_dims`, the innermost first."""

    def check(answer, specification):
        with noting(f"It ran as {reduce('vmap({}, in_dims={})'.format, in_dims, 'f')}."):
            compare = function_check(lambda: [_randn(*shapes)], through=lambda f: reduce(vmap, in_dims, f))
            compare(answer, specification)

    return check


ANY_AXIS = Task(
    name="p4-any-axis",
    solution=Records,
    specification=highest_so_far,
    check=with_budget(
        all_of(
            *(_under([axis], (3, 5, 7)) for axis in range(3)),
            _under([2, 1], (3, 2, 5, 4)),
        ),
        lambda: _randn((6, 40, 25)),
        [budgets.launches(1)],
        through=lambda f: vmap(f, 2),
    ),
    hints=[
        "Here x is the whole batch, with three axes, and in_dims[0] says which of them is the batch.",
        "Move that axis to the front. B matrices of R rows are then one matrix of B * R rows.",
        "Call Records.apply on it, restore the shape, and return the result with its "
        "batch axis, which is now 0.",
    ],
)


class Gap(UnbatchedGap):
    @staticmethod
    def vmap(info, in_dims, a, b):
        # begin solution
        def rows(x, axis):
            if axis is None:
                return x.expand(info.batch_size, -1)
            return x.movedim(axis, 0)

        return Gap.apply(rows(a, in_dims[0]), rows(b, in_dims[1])), 0
        # end solution


def total_difference(a, b):
    return (a - b).abs().sum()


NO_COPIES = Task(
    name="p4-no-copies",
    solution=Gap,
    specification=total_difference,
    check=with_budget(
        all_of(
            _under([(None, 0)], (7,), (3, 7)),
            _under([(1, None)], (5, 5), (5,)),
            _under([(0, 1)], (2, 9), (9, 2)),
        ),
        lambda: _randn((500, 200), (500,)),
        [budgets.launches(1), budgets.peak_bytes(10_000)],
        through=lambda f: vmap(f, (1, None)),
    ),
    hints=[
        "in_dims has None for a vector that all samples share. "
        "info.batch_size says how many samples there are.",
        "Make each argument (B, N), call Gap.apply once, and return the result with its batch axis.",
        "expand repeats a vector with a stride of 0, and movedim only swaps strides. Neither copies.",
    ],
)


def loss(w, x, y):
    return (torch.tanh(x @ w) - y) ** 2


def clipped_gradient(w, xs, ys):
    # begin solution
    each = vmap(grad(loss), in_dims=(None, 0, 0))(w, xs, ys)
    lengths = each.norm(dim=1, keepdim=True)
    return (each / lengths.clamp(min=1)).mean(0)
    # end solution


def clip_in_a_loop(w, xs, ys):
    each = [grad(loss)(w, x, y) for x, y in zip(xs, ys, strict=True)]
    return torch.stack([g / g.norm() if g.norm() > 1 else g for g in each]).mean(0)


def _samples():
    for count, width in ((11, 4), (1, 3), (5, 5)):
        w, xs, ys = _randn((width,), (count, width), (count,))
        xs[1:2] = 0  # This sample's gradient has no length at all.
        yield w / 2, xs, ys


CLIPPING = Task(
    name="p4-clipping",
    solution=(loss, clipped_gradient),
    specification=clip_in_a_loop,
    check=with_budget(
        function_check(_samples), lambda: _randn((16,), (200, 16), (200,)), [budgets.operations(40)]
    ),
    hints=[
        "grad(loss) is one sample's gradient in w. Map it over xs and ys, and share w.",
        "That gives a row for each sample. Divide each by its length, but only where the length is over 1.",
    ],
)


def gradient_lengths(xs, grads):
    return grads.norm(dim=1) * (xs.square().sum(1) + 1).sqrt()


def lengths_by_autograd(xs, grads):
    def length(x, g):
        weight, bias = torch.zeros(len(g), len(x)), torch.zeros(len(g))
        parts = grad(lambda weight, bias: (weight @ x + bias) @ g, (0, 1))(weight, bias)
        return torch.cat([part.flatten() for part in parts]).norm()

    return torch.stack([length(x, g) for x, g in zip(xs, grads, strict=True)])


LENGTHS = Task(
    name="p4-lengths",
    solution=gradient_lengths,
    specification=lengths_by_autograd,
    check=with_budget(
        function_check(lambda: [_randn((5, 3), (5, 7)), _randn((1, 1), (1, 2)), _randn((4, 4), (4, 4))]),
        lambda: _randn((64, 128), (64, 96)),
        [budgets.operations(20), budgets.peak_bytes(100_000)],
    ),
    given=Wrong(
        "return grads.norm(dim=1) * (xs.square().sum(1) + 1).sqrt()",
        "of_weight = vmap(torch.outer)(grads, xs).flatten(1)\n"
        "    of_bias = grads\n"
        "    return torch.cat([of_weight, of_bias], 1).norm(dim=1)",
        "bytes held at once",
    ),
    hints=[
        "One sample's weight gradient has the entries g[i] * x[j]. "
        "Write the sum of their squares as a product.",
        "It is sum(g**2) * sum(x**2). The bias adds sum(g**2), and then comes the square root.",
    ],
)


def experts(x, labels, weights):
    # begin solution
    out = torch.empty_like(x)
    for label, weight in enumerate(weights):
        chosen = labels == label
        out[chosen] = x[chosen] @ weight
    return out
    # end solution


def one_row_at_a_time(x, labels, weights):
    return torch.stack([row @ weights[label] for row, label in zip(x, labels, strict=True)])


def _routed(count, width, choices):
    return torch.randn(count, width), torch.randint(choices, (count,)), torch.randn(choices, width, width)


EXPERTS = Task(
    name="p4-experts",
    solution=experts,
    specification=one_row_at_a_time,
    check=with_budget(
        function_check(lambda: [_routed(13, 4, 3), _routed(2, 3, 6), _routed(1, 1, 1)], gradients=True),
        lambda: _routed(512, 32, 8),
        [budgets.operations(100), budgets.allocated_bytes(500_000)],
    ),
    hints=[
        "weights[labels] copies a whole matrix for each row. "
        "Running every expert on every row wastes as much.",
        "There are few experts and many rows, so loop over the experts.",
        "labels == label picks an expert's rows, both to read from x and to write into the result.",
    ],
)


def odometers(legs, offsets):
    # begin solution
    so_far = torch.cat([legs.new_zeros(1), legs.cumsum(0)])
    at_start = so_far[offsets[:-1]]
    return so_far[1:] - at_start.repeat_interleave(offsets.diff())
    # end solution


def one_trip_at_a_time(legs, offsets):
    return torch.cat([trip.cumsum(0) for trip in legs.split(offsets.diff().tolist())])


def _trips(*lengths):
    return torch.randint(1, 10, (sum(lengths),)).float(), labkit.offsets_from_lengths(torch.tensor(lengths))


ODOMETERS = Task(
    name="p4-odometers",
    solution=odometers,
    specification=one_trip_at_a_time,
    check=with_budget(
        function_check(lambda: [_trips(3, 1, 5), _trips(0, 4, 0, 0, 2, 0), _trips(1)], gradients=True),
        lambda: _trips(*(0, 1, 2) * 100, 1000),
        [budgets.operations(100), budgets.peak_bytes(150_000)],
    ),
    hints=[
        "One cumsum over all the legs is nearly right. "
        "Each trip is too high by what the earlier trips added.",
        "Put a 0 in front of that cumsum. "
        "Indexed by offsets[:-1], it then gives the reading at each trip's start.",
        "repeat_interleave(offsets.diff()) turns a value for each trip into one for each leg.",
    ],
)


def soft_best(queries, keys):
    # begin solution
    best = torch.full((len(queries),), -torch.inf)
    for part in keys.split(2048):
        best = torch.logaddexp(best, (queries @ part.T).logsumexp(1))
    return best
    # end solution


def all_at_once(queries, keys):
    return (queries @ keys.T).logsumexp(1)


def _queries_and_keys():
    queries, keys = _randn((4, 8), (50_001, 8))
    keys[-1] = 50 * queries[0]  # It is left over by any round chunk size, and its exponential overflows.
    return queries, keys


SOFT_BEST = Task(
    name="p4-soft-best",
    solution=soft_best,
    specification=all_at_once,
    check=with_budget(
        function_check(lambda: [_queries_and_keys(), _randn((3, 2), (1, 2)), _randn((7, 3), (5000, 3))]),
        _queries_and_keys,
        [budgets.operations(500), budgets.peak_bytes(150_000)],
    ),
    hints=[
        "One query's scores are already 200 kB, so it is the keys that must be split: keys.split(2048).",
        "Each part gives a logsumexp for every query. The logsumexp of those is the whole answer.",
        "torch.logaddexp(a, b) merges two of them without overflow. Start from minus infinity.",
    ],
)

TASKS = [AXES, ANY_AXIS, NO_COPIES, CLIPPING, LENGTHS, EXPERTS, ODOMETERS, SOFT_BEST]
