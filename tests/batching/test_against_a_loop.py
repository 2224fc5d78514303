"""Random functions with side effects, through `chunked_vmap`, `ragged_vmap` and `switch`, against a loop."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from labkit import chunked_vmap, offsets_from_lengths, ragged_vmap, switch
from labkit.measuring import peak_bytes


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(1).sqrt()


class Program(nn.Module):
    """Some steps on one `(n, 3)` sample. Two programs with one seed start out the same."""

    PURE = ("weight", "own_buffer", "noise", "generator")
    WRITING = ("scale_", "column_", "relu_")
    STATEFUL = ("count", "spectral", "batch_norm")

    def __init__(self, seed, kinds):
        super().__init__()
        torch.manual_seed(seed)
        self.steps = random.Random(seed).choices(kinds, k=3)
        self.w, self.counting = nn.Parameter(torch.randn(3)), Counting()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.norm, self.source = nn.BatchNorm1d(1), torch.Generator().manual_seed(seed)
        self.double()

    def forward(self, x):
        for step in self.steps:
            x = {
                "weight": lambda x: (x * self.w).sin(),
                "own_buffer": lambda x: x + torch.zeros(3).add_(2),
                "noise": lambda x: x * torch.rand(3),
                "generator": lambda x: x + torch.rand(3, generator=self.source),
                "scale_": lambda x: x.mul_(3),
                "column_": lambda x: (x[:, 0].add_(self.w[0]), x)[1],
                "relu_": lambda x: nn.functional.leaky_relu(x, 0.5, inplace=True).cos(),
                "count": self.counting,
                "spectral": lambda x: self.linear(x * 1),
                "batch_norm": lambda x: self.norm(x[:, None] * 1)[:, 0],
            }[step](x)
        return x * 1


def loop(programs, picks, samples):
    """The definition. With randomness="same", every sample starts from the same random state."""
    generators = [torch.default_generator, *(program.source for program in programs)]
    states, results = [generator.get_state() for generator in generators], []
    for pick, sample in zip(picks, samples, strict=True):
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        # Its own version counter: slices of one tensor share theirs, and autograd would refuse the loop.
        own = sample.clone()
        results.append(programs[pick](own))
        sample.copy_(own)
    return torch.cat(results)


def outcome(seed, kinds, count, run):
    """Values, the input as the call leaves it, the modules' state and the gradients."""
    programs = nn.ModuleList(Program(seed * 3 + k, kinds) for k in range(count))
    leaf = torch.randn(14, 3, dtype=torch.float64, requires_grad=seed % 3 > 0)
    with torch.no_grad() if seed % 5 == 0 else nullcontext():
        x = leaf * 1
        y = run(programs, x)
    sources = [t for t in (leaf, *programs.parameters()) if t.requires_grad]
    loss = y.sin().sum() + x.cos().sum() + 0 * sum(source.sum() for source in sources)
    return y, x, torch.autograd.grad(loss, sources), programs.state_dict()


def slices(x, lengths):
    return [x[sum(lengths[:k]) : sum(lengths[: k + 1])] for k in range(len(lengths))]


def kinds_for(seed):
    """No step that writes to the input beside one with state: see the test of that refusal."""
    return Program.PURE + (Program.WRITING * 2 if seed % 2 else Program.STATEFUL)


@pytest.mark.parametrize("seed", range(24))
def test_chunked_vmap(seed):
    size = [{"chunk_size": 3}, {"memory_budget": 1e6}, {"memory_budget": 1e6, "chunk_size": 2}][seed // 2 % 3]

    def chunked(programs, x):
        return chunked_vmap(programs[0], randomness="same", **size)(x.view(7, 2, 3)).flatten(0, 1)

    expected = outcome(
        seed, kinds_for(seed), 1, lambda programs, x: loop(programs, [0] * 7, slices(x, [2] * 7))
    )
    assert_close(outcome(seed, kinds_for(seed), 1, chunked), expected)


@pytest.mark.parametrize("seed", range(24))
def test_ragged_vmap(seed):
    lengths = random.Random(seed).sample([1, 1, 2, 2, 3, 5], 6)

    def ragged(programs, x):
        mapped = ragged_vmap(programs[0], ragged_output=True, randomness="same")
        return mapped(x, offsets_from_lengths(torch.tensor(lengths)))

    expected = outcome(
        seed, kinds_for(seed), 1, lambda programs, x: loop(programs, [0] * 6, slices(x, lengths))
    )
    assert_close(outcome(seed, kinds_for(seed), 1, ragged), expected)


@pytest.mark.parametrize("seed", range(24))
def test_switch(seed):
    picks = random.Random(seed).choices(range(3), k=7)
    kinds = tuple(kind for kind in kinds_for(seed) if kind != "batch_norm")  # vmap itself refuses that
    mapper = torch.vmap if seed % 4 < 2 else lambda f, **more: chunked_vmap(f, memory_budget=1e6, **more)

    def switched(programs, x):
        def pick(label, row):
            if seed % 3 == 0:
                return switch(label, programs, row)
            # The row by closure, and through a switch inside a branch.
            rest = [lambda: programs[1](row), lambda: programs[2](row)]
            return switch(label.clamp(max=1), [programs[0], lambda _: switch(label - 1, rest)], row)

        return mapper(pick, randomness="same")(torch.tensor(picks), x.view(7, 2, 3)).flatten(0, 1)

    expected = outcome(seed, kinds, 3, lambda programs, x: loop(programs, picks, slices(x, [2] * 7)))
    assert_close(outcome(seed, kinds, 3, switched), expected)


def cheap(v):
    return v.sum()


def costly(v):
    return (v[:, None] * v).sin().sum()


UNEVEN = {
    "one": lambda choose, i, v: choose(i[0], [cheap, costly], v),
    "in a row": lambda choose, i, v: sum(choose(i[k], [cheap, costly], v * k) for k in range(3)),
    "nested": lambda choose, i, v: choose(i[0], [cheap, lambda v: choose(i[1], [cheap, costly], v)], v),
    "under vmap": lambda choose, i, v: (
        torch.vmap(lambda j: switch(j, [cheap, costly], v))(i).sum()
        if choose is switch
        else sum(choose(j, [cheap, costly], v) for j in i)
    ),
}


@pytest.mark.parametrize("seed", range(8))
def test_a_budget_holds_wherever_the_costly_rows_are(seed):
    rng, fn, backward = random.Random(seed), list(UNEVEN.values())[seed % 4], seed // 4 != seed % 2
    torch.manual_seed(seed)
    index, x = torch.zeros(300, 3, dtype=torch.long), torch.rand(300, 64, dtype=torch.float64)
    start = rng.randrange(40, 200)
    index[start : start + 100] = (torch.rand(100, 3) < 0.8).long()
    index[rng.randrange(start)] = 1
    budget, results = 1e6, []

    def run(mapped):
        y = mapped(index, x.requires_grad_(backward))
        results.append((y.detach(), torch.autograd.grad(y.sum(), x) if backward else ()))

    run(lambda *args: torch.stack([fn(lambda i, fs, v: fs[i](v), *row) for row in zip(*args, strict=True)]))
    mapped = chunked_vmap(lambda i, v: fn(switch, i, v), memory_budget=budget)
    working = peak_bytes(lambda: run(mapped), device="cpu") - backward * x.nbytes - 2 * 300 * 8
    assert_close(results[1], results[0])
    assert 0.3 * budget < working <= budget


def rows_through(how, fn, x):
    """`fn` on each row of a 2-D `x`."""
    if how == "loop":
        return torch.stack([fn(x[row]) for row in range(len(x))])
    if how == "ragged":
        return ragged_vmap(lambda rows: fn(rows[0]))(x, torch.arange(len(x) + 1))
    if how == "switch":
        return torch.vmap(lambda label, row: switch(label, [fn, fn], row))(torch.arange(len(x)) % 2, x)
    return chunked_vmap(fn, **{how: 3 if how == "chunk_size" else 1000})(x)


@pytest.mark.parametrize("how", ["chunk_size", "memory_budget", "ragged"])
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("case", ["reads other rows", "rows overlap", "running total"])
def test_rows_that_see_each_others_writes(how, case, mode):
    def program(how):
        base, total = torch.arange(16.0), torch.zeros(2)
        x = base.unfold(0, 2, 1) if case == "rows overlap" else base.view(8, 2)
        fn = {
            "reads other rows": lambda row: row.mul_(2) + base.sum(),
            "rows overlap": lambda row: row.mul_(2) + 0,
            "running total": lambda row: total.add_(row) + 0,
        }[case]
        return rows_through(how, fn, x), base, total

    with mode():
        assert_close(program(how), program("loop"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("how", ["chunk_size", "memory_budget", "ragged", "switch"])
def test_a_write_inside_torchscript_lands_once(how):
    x, halve = torch.ones(50, 2), torch.jit.trace(lambda row: row.mul_(0.5), torch.ones(2))
    assert rows_through(how, halve, x).unique().tolist() == x.unique().tolist() == [0.5]


@pytest.mark.parametrize("how", ["chunk_size", "memory_budget", "ragged", "switch"])
def test_a_leaf_is_refused_as_in_a_loop_and_left_unchanged(how):
    x = torch.ones(50, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        rows_through(how, lambda row: row.mul_(2), x)
    assert x.unique().tolist() == [1]


def test_a_gradient_from_row_to_row_is_refused_where_rows_are_rerun():
    x, total = torch.ones(7, 2, requires_grad=True), torch.zeros(2)
    with pytest.raises(RuntimeError, match="from each row to the next"):
        rows_through("chunk_size", total.add_, x)
    assert not total.any()
    rows_through("ragged", lambda row: total.add_(row) * 1, x)[-1].sum().backward()
    assert x.grad.unique().tolist() == [1]


def test_state_that_changes_before_backward_is_rewound_and_put_back():
    counting, x = Counting(), torch.ones(7, 2, requires_grad=True)
    y = rows_through("chunk_size", counting, x)
    counting.calls.fill_(100)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert counting.calls == 100


def test_an_empty_batch_writes_nothing():
    counting = Counting()
    for how in ("chunk_size", "ragged"):
        assert rows_through(how, counting, torch.ones(0, 2)).shape == (0, 2)
    assert counting.calls == 0


def test_writes_reach_a_jagged_tensor_with_holes():
    values = torch.ones(6)
    holed = torch.nested.nested_tensor_from_jagged(
        values, torch.tensor([0, 1, 3, 6]), torch.tensor([1, 0, 2])
    )
    ragged_vmap(lambda segment: segment.add_(1).sum())(holed)
    assert values.tolist() == [2, 1, 1, 2, 2, 1]


def test_a_branch_may_write_to_one_view_beside_another_unless_they_overlap():
    def program(other):
        x = torch.ones(2, 3)
        torch.vmap(lambda i, row: switch(i, [torch.Tensor.add_] * 2, row[:1], row[other]))(torch.arange(2), x)
        return x

    assert program(1).tolist() == [[2, 1, 1]] * 2
    with pytest.raises(RuntimeError, match="another view of its memory"):
        program(0)


def test_same_draws_move_on_even_if_the_last_group_draws_nothing():
    noisy = ragged_vmap(lambda s: torch.rand(()) if len(s) == 1 else s.sum(), randomness="same")
    first, second = (noisy(torch.ones(3), torch.tensor([0, 1, 3])) for _ in range(2))
    assert first[0] != second[0]
