"""`chunked_vmap` gives what `torch.vmap` gives."""

import functools

import numpy as np
import pytest
import torch
from torch import nn, vmap
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import functional_call, grad, hessian, jacfwd, jacrev
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from labkit import chunked_vmap, switch


def rand(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def in_threes(fn, *dims, **options):
    return chunked_vmap(fn, *dims, chunk_size=3, **options)


def density(x, centres):
    return (-(x - centres).square().sum(-1)).logsumexp(0)


@pytest.mark.parametrize("rows", [0, 1, 7])
@pytest.mark.parametrize(
    "size", [{"chunk_size": 1}, {"chunk_size": 3}, {"chunk_size": 10**20}, {"memory_budget": 2e3}]
)
def test_values_and_gradients(rows, size):
    args = rand(2, rows), rand(5, 2)
    got, expected = chunked_vmap(density, (-1, None), **size)(*args), vmap(density, (-1, None))(*args)
    assert_close(got, expected)
    assert_close(torch.autograd.grad(got.sum(), args), torch.autograd.grad(expected.sum(), args))


@pytest.mark.parametrize("out_dims", [0, 1, -1, (1,)])
def test_output_axis(out_dims):
    assert_close(
        in_threes(torch.sin, 0, out_dims)(rand(7, 2, 4)), vmap(torch.sin, 0, out_dims)(rand(7, 2, 4))
    )


def test_pytrees_keywords_and_unmapped_outputs():
    def program(mapper, a, b, shift):
        def fn(data, power, *, shift):
            y = data["a"] ** power * data["b"] + shift
            return {"y": y, "best": y.argmax()}, data["b"].sin(), shift, "text"

        dims = ({"a": 1, "b": None}, None), ({"y": 1, "best": 0}, None, None, None)
        *outputs, text = mapper(fn, *dims)({"a": a, "b": b}, 2, shift=shift)
        assert text == "text"
        loss = outputs[0]["y"].cos().sum() + outputs[1].sum() + outputs[2].square().sum()
        return outputs, torch.autograd.grad(loss, (a, b, shift))

    args = rand(2, 7), rand(2), rand(1)
    assert_close(program(in_threes, *args), program(vmap, *args))


def test_no_rows_with_a_function_that_vmap_cannot_run_on_none():
    x, w = rand(3, 0), rand(1)
    out = in_threes(lambda row: (row.reshape(-1) * w).log(), 1, 1)(x)
    assert out.shape == (3, 0)
    assert_close(torch.autograd.grad(out.sum(), (x, w)), (x, 0 * w))


def test_nothing_mapped_in_the_output():
    w = rand(2)
    out = in_threes(lambda x, w: w * 2, (0, None), None)(rand(7), w)
    assert_close(torch.autograd.grad(out.sum(), w)[0], torch.full_like(w, 2))


def test_first_and_second_derivatives_of_closures_that_depend_on_each_other():
    def program(x, w):
        scale = w.exp()

        def fn(row):
            return (row * w).sin() @ scale + vmap(lambda v: (v * row).tanh())(scale).sum()

        return in_threes(fn)(x * w)

    assert gradcheck(program, (rand(4, 2), rand(2)), check_batched_grad=True, check_forward_ad=True)
    assert gradgradcheck(program, (rand(4, 2), rand(2)))


def test_module_parameters_and_their_hooks():
    model = nn.Sequential(
        nn.Embedding(7, 2, sparse=True), nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)
    ).double()
    model[1].weight.register_hook(lambda g: 2 * g)
    results = []
    for mapper in (in_threes, vmap):
        model.zero_grad()
        mapper(model)(torch.arange(7)[:, None]).mul_(3).square().sum().backward()
        results.append([p.grad.to_dense() for p in model.parameters()])
    assert_close(*results)


@pytest.mark.parametrize("size", [{"chunk_size": 3}, {"chunk_size": 3, "memory_budget": 10**6}])
def test_chunks_that_use_different_parameters(size):
    weights, labels = (rand(1), rand(2), rand(3)), torch.tensor([0, 0, 0, 1, 1, 0, 2])

    def fn(label, x):
        return switch(label, [lambda y, w=w: (y * w).sin().sum() for w in weights], x)

    results = [mapped(labels, rand(7).detach()) for mapped in (chunked_vmap(fn, **size), vmap(fn))]
    assert_close(*(torch.autograd.grad(y.sum(), weights) for y in results))


def test_a_parameter_replaced_by_an_equal_one_raises():
    w = rand(1)
    y = in_threes(lambda row: row * w)(rand(7))
    w = rand(1)
    with pytest.raises(RuntimeError, match="no longer uses a tensor"):
        y.sum().backward()


def test_training_on_forces():
    w = rand(2)
    forces = grad(lambda x: (x * w).sin().sum())
    assert_close(*(torch.autograd.grad(m(forces)(rand(7, 2)).square().sum(), w) for m in (in_threes, vmap)))


def test_inside_a_checkpoint_and_inside_itself():
    x, w = rand(7, 5), rand(1)

    def program(mapper):
        return checkpoint(lambda x: mapper(mapper(lambda v: (v * w).sin()))(x), x, use_reentrant=False)

    assert_close(*(torch.autograd.grad(program(m).sum(), (x, w)) for m in (in_threes, vmap)))


@pytest.mark.parametrize("transform", [jacrev, jacfwd, hessian, vmap])
def test_inside_transforms(transform):
    def program(mapper):
        return transform(lambda centres: mapper(lambda x: density(x, centres))(rand_rows))(rand(5, 1, 2))

    rand_rows = rand(7, 2)
    assert_close(program(in_threes), program(vmap))


def test_a_budget_inside_a_transform_says_that_it_cannot_be_kept():
    mapped = chunked_vmap(torch.sum, memory_budget=1000)
    with pytest.raises(RuntimeError, match="Use chunk_size there"):
        grad(lambda x: mapped(x).sum())(rand(7, 2))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="Use chunk_size there"):
        mapped(rand(7, 2))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_gradients_off(mode):
    x, centres = rand(7, 2), rand(5, 2)
    with mode():
        got = chunked_vmap(lambda row: density(row, centres), memory_budget=500)(x)
    assert not got.requires_grad
    assert_close(got, vmap(density, (0, None))(x, centres))


@pytest.mark.parametrize(("randomness", "distinct"), [("same", 1), ("different", 7)])
@pytest.mark.parametrize("size", [{"chunk_size": 3}, {"chunk_size": 3, "memory_budget": 10**6}])
def test_randomness_is_replayed_in_backward(randomness, distinct, size):
    x = torch.ones(7, 64, requires_grad=True)
    torch.manual_seed(0)
    y = chunked_vmap(nn.Dropout(0.5), randomness=randomness, **size)(x)
    torch.rand(1)
    state = torch.get_rng_state()
    y.sum().backward()
    assert_close(x.grad, y)
    assert len(y.unique(dim=0)) == distinct
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(0)
    assert_close(y, in_threes(nn.Dropout(0.5), randomness=randomness)(x))


def test_randomness_is_an_error_by_default():
    with pytest.raises(RuntimeError, match="randomness"):
        in_threes(nn.Dropout(0.5))(torch.ones(7, 4))


def test_autocast_is_replayed_in_backward():
    layer, x = nn.Linear(4, 4), rand(7, 4).detach().float().requires_grad_()
    results = []
    for mapper in (in_threes, vmap):
        with torch.autocast("cpu", torch.bfloat16):
            y = mapper(lambda row: (row @ layer.weight).square())(x)
        results.append((y, torch.autograd.grad(y.sum(), x)))
    assert_close(*results)


def test_parameters_used_again_in_the_same_autocast_region_keep_their_gradient():
    layer = nn.Linear(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        in_threes(layer)(torch.ones(7, 4))
        layer(torch.ones(4)).sum().backward()
    assert_close(layer.weight.grad, torch.ones(4, 4))


def test_half_precision_gradients_are_summed_in_float32():
    w = torch.ones((), dtype=torch.bfloat16, requires_grad=True)
    chunked_vmap(lambda x: x * w, chunk_size=1)(torch.ones(288, dtype=torch.bfloat16)).sum().backward()
    assert w.grad == 288  # a bfloat16 running sum stops at 256


def test_a_function_that_changes_before_backward_raises():
    x, factor = rand(7), 2
    y = in_threes(lambda row: row * factor)(x)
    factor = 3
    with pytest.raises(RuntimeError, match="gives other values"):
        y.sum().backward()


def test_an_input_changed_in_place_raises():
    x = rand(7) * 1
    y = in_threes(torch.sin)(x)
    x[-1] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_gradient_that_cannot_be_delivered_raises_and_the_way_out_works():
    x, w = rand(7, 2), rand(2)
    slope = grad(lambda w, row: (w * row).sin().sum())
    expected = vmap(slope, (None, 0))(w, x)
    got = in_threes(lambda row: slope(w, row))(x.detach())
    assert_close(got, expected)
    with pytest.raises(RuntimeError, match="in_dims=None"):
        got.sum().backward()
    got = in_threes(slope, (None, 0))(w, x)
    assert_close(torch.autograd.grad(got.sum(), w), torch.autograd.grad(expected.sum(), w))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: chunked_vmap(torch.sin), ValueError, "got neither"),
        (lambda: chunked_vmap(3, chunk_size=1), TypeError, "fn must be a function"),
        (lambda: chunked_vmap(torch.sin, chunk_size=0), ValueError, "chunk_size must be at least 1"),
        (lambda: chunked_vmap(torch.sin, chunk_size=2.5), TypeError, "chunk_size must be a whole number"),
        (lambda: chunked_vmap(torch.sin, memory_budget="1GB"), TypeError, "memory_budget must be a whole"),
        (lambda: chunked_vmap(torch.sin, memory_budget=-1), ValueError, "memory_budget must be at least"),
        (lambda: in_threes(torch.sin, randomness="yes"), ValueError, "randomness must be"),
        (lambda: in_threes(torch.add)(rand(4), rand(5)), ValueError, r"one size.*\[4, 5\]"),
        (lambda: in_threes(torch.add)(rand(4), 2), ValueError, "Use None"),
        (lambda: in_threes(torch.sin, 1)(rand(4)), ValueError, r"axis 1 of a tensor with shape \(4,\)"),
        (lambda: in_threes(torch.sin, (0, 0))(rand(4)), ValueError, "mirrors the arguments"),
        (lambda: in_threes(torch.sin, (None,))(rand(4)), ValueError, "at least one tensor"),
        (lambda: in_threes(torch.sin, 0, None)(rand(4)), ValueError, "out_dim is None"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_inside_torch_compile():
    x, centres = rand(7, 2), rand(5, 2)
    compiled = torch.compile(
        lambda x: in_threes(lambda row: density(row, centres))(x * 2), backend="aot_eager"
    )
    results = compiled(x), vmap(density, (0, None))(x * 2, centres)
    assert_close(*((y, torch.autograd.grad(y.sum(), (x, centres))) for y in results))


@pytest.mark.parametrize("rows", [torch.zeros(7), torch.full((7,), 1e-30), torch.linspace(-1, 1, 7)])
@pytest.mark.parametrize(
    "use",
    [
        lambda row, state: (row * state["number"]).relu(),
        lambda row, state: row * torch.tensor(state["number"]),
        lambda row, state: row * (state["weight"] * state["number"]),
        lambda row, state: row * torch.from_numpy(state["array"])[0],
        lambda row, state: row * torch.tensor(state["array"])[0],
        lambda row, state: row * state["replaced"].sum(),
        lambda row, state: row * state["edited"][-1, 0],
        lambda row, state: row * state["behind torch's back"].sum(),
        lambda row, state: row + (row.detach() if state["number"] == -1 else row),
        lambda row, state: state["function"](row),
    ],
)
def test_any_change_before_backward_raises_even_where_the_outputs_agree(use, rows):
    state = {"number": -1, "array": np.ones(2), "function": torch.sin, "weight": rand(1) * 0}
    state |= {"replaced": torch.ones(2), "behind torch's back": torch.ones(4).bfloat16()}
    state["edited"] = torch.ones(3, 5000).T
    y = in_threes(lambda row: use(row, state))(rows.clone().requires_grad_())
    y.sum().backward(retain_graph=True)
    state |= {"number": -2, "replaced": torch.ones(2) * 3, "function": torch.square}
    state["array"][0] = state["edited"][-1, 0] = state["behind torch's back"].data[2:] = 5
    with pytest.raises(RuntimeError, match="Something that it reads has changed"):
        y.sum().backward()


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("changed", [[1, 2, 3, 4, 5, 6, 7.1], [1, 3, 2, 4, 5, 6, 7]])
def test_a_change_that_torch_cannot_see_raises_in_any_chunk_even_if_it_keeps_the_sums(scale, changed):
    factors = np.arange(1.0, 8)

    class Hidden(torch.autograd.Function):
        forward = staticmethod(lambda x, i: torch.from_numpy(x.numpy(force=True) * factors[i.numpy()]))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, g: (g, None))
        vmap = staticmethod(lambda info, in_dims, x, i: (Hidden.apply(x, i), 0))

    y = in_threes(Hidden.apply)(rand(1).expand(7) * scale, torch.arange(7))
    factors[:] = changed
    with pytest.raises(RuntimeError, match="gives other values"):
        y.sum().backward()


def test_caches_counters_and_equal_tensors_are_no_change():
    calls, x, table = torch.zeros(()), rand(7), torch.arange(3.0)
    ramp = functools.cache(lambda: torch.arange(3.0) * 2)

    def fn(row):
        calls.add_(1)
        scratch = torch.empty(3, dtype=row.dtype).copy_(table)
        return (row * ramp() * scratch).sum()

    y = in_threes(fn)(x)
    table = table.clone()
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 10))
    assert calls == 7


@pytest.mark.parametrize("size", [{"chunk_size": 3}, {"chunk_size": 3, "memory_budget": 10**6}])
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_parameters_and_buffers_lent_by_functional_call(size, where):
    class Field(nn.Module):
        def __init__(self, mapper):
            super().__init__()
            self.mapper, self.layers = mapper, nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
            self.layers[2].weight = self.layers[0].weight
            self.register_buffer("shift", torch.zeros(2))

        def forward(self, x):
            return self.mapper(lambda row: self.layers(row + self.shift) @ self.layers[0].bias)(x)

    def gradients(mapper):
        model, x = nn.Sequential(Field(mapper)).to(where), rand(7, 2)
        own = model.state_dict(keep_vars=True)
        members = [
            {name: (rand(*p.shape) + k).detach().requires_grad_() for name, p in model.named_parameters()}
            for k in range(2)
        ]
        loss = sum(
            functional_call(model, (member, {"0.shift": torch.full((2,), k + 1.0)}), x).sin().sum()
            for k, member in enumerate(members)
        )
        lent = [x, *(p for member in members for p in member.values())]
        first = torch.autograd.grad(loss, lent, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), lent)
        assert all(tensor is own[name] for name, tensor in model.state_dict(keep_vars=True).items())
        return first, second

    assert_close(gradients(lambda fn: chunked_vmap(fn, **size)), gradients(vmap))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("budget", [1200, 1e7])
def test_a_budget_inside_a_checkpoint(budget, reentrant):
    x, w = rand(40, 5), rand(1)
    mapped = chunked_vmap(lambda row: (row * w).sin(), memory_budget=budget)
    checkpoint(lambda x: mapped(x.exp()).exp(), x, use_reentrant=reentrant).sum().backward()
    assert_close((x.grad, w.grad), torch.autograd.grad((x.exp() * w).sin().exp().sum(), (x, w)))
