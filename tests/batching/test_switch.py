"""`switch` against a Python loop that picks each sample's branch by hand."""

import pytest
import torch
from torch import nn, vmap
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, stack_module_state
from torch.testing import assert_close

from labkit import switch
from labkit.base.allocations import allocations

BRANCHES = [torch.sin, lambda x: x**3, lambda x: x.flip(0) * x.sum()]
LABELS = torch.tensor([2, 0, 1, 1, 0, 2, 2])


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def by_hand(index, branches, *operands):
    return branches[int(index)](*operands)


def loop(fn, in_dims=0):
    """What vmap means."""

    def looped(*args):
        dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args)
        count = next(a.shape[d] for a, d in zip(args, dims, strict=True) if d is not None)
        rows = [
            [a if d is None else a.select(d, i) for a, d in zip(args, dims, strict=True)]
            for i in range(count)
        ]
        return torch.stack([fn(*row) for row in rows])

    return looped


def pick(index, x):
    return switch(index, BRANCHES, x)


@pytest.mark.parametrize("index", [1, torch.tensor(1), torch.tensor(1, dtype=torch.int32)])
def test_unbatched(index):
    assert_close(pick(index, rand(3)), rand(3) ** 3)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
@pytest.mark.parametrize(
    ("in_dims", "shape"), [((0, 0), (7, 3)), ((0, 1), (3, 7)), ((0, None), (3,)), ((None, 1), (3, 7))]
)
def test_any_axis_or_shared(dtype, in_dims, shape):
    labels = (LABELS if in_dims[0] == 0 else LABELS[0]).to(dtype)
    assert_close(vmap(pick, in_dims)(labels, rand(*shape)), loop(pick, in_dims)(labels, rand(*shape)))


# Each takes (mapper, f) where f(label, x, w) has branches that close over both x and w.
PROGRAMS = {
    "vmap": lambda m, f: m(f, (0, 0, None)),
    "vmap(grad x)": lambda m, f: m(grad(f, 1), (0, 0, None)),
    "vmap(grad w)": lambda m, f: m(grad(f, 2), (0, 0, None)),
    "vmap(jacrev)": lambda m, f: m(jacrev(f, 2), (0, 0, None)),
    "vmap(jacfwd)": lambda m, f: m(jacfwd(f, 2), (0, 0, None)),
    "vmap(hessian)": lambda m, f: m(hessian(f, 2), (0, 0, None)),
    "vmap(jacrev(grad))": lambda m, f: m(jacrev(grad(f, 1), 2), (0, 0, None)),
    "vmap(jacfwd(jacfwd))": lambda m, f: m(jacfwd(jacfwd(f, 1), 2), (0, 0, None)),
    "vmap(jvp)": lambda m, f: m(lambda i, x, w: jvp(lambda v: f(i, x, v), (w,), (x,))[1], (0, 0, None)),
    "grad(vmap)": lambda m, f: grad(lambda *a: m(f, (0, 0, None))(*a).square().sum(), (1, 2)),
    "jacfwd(vmap)": lambda m, f: jacfwd(m(f, (0, 0, None)), (1, 2)),
    "jacfwd(jacfwd(vmap))": lambda m, f: jacfwd(jacfwd(m(f, (0, 0, None)), 2), 2),
    "jacrev(vmap(grad))": lambda m, f: jacrev(m(grad(f, 1), (0, 0, None)), 2),
    "jacfwd(vmap(grad))": lambda m, f: jacfwd(m(grad(f, 1), (0, 0, None)), 2),
}


def closing_over(choose):
    def f(label, x, w):
        scaled = w.exp()
        branches = [
            lambda y: (y * w).sin().sum(),
            lambda y: torch.cat([y * x, scaled]).square().sum(),
            lambda y: choose((y[0] > 0).long(), [lambda z: (z * w * x).sum(), lambda z: z.cos() @ scaled], y),
            lambda y: vmap(lambda v: (v * y).tanh())(w).sum(),
        ]
        return choose(label, branches, 2 * x) ** 2

    return f


@pytest.mark.parametrize("name", PROGRAMS)
def test_transforms_reach_operands_and_closures(name):
    args = torch.tensor([2, 0, 1, 3, 2, 2, 1, 2]), rand(8, 3), rand(3)
    assert_close(
        PROGRAMS[name](vmap, closing_over(switch))(*args), PROGRAMS[name](loop, closing_over(by_hand))(*args)
    )


@pytest.mark.parametrize(
    "outer", [(0, 0, None), (0, None, None), (None, 0, None), (0, 0, 0), (None, None, 0)]
)
@pytest.mark.parametrize("inner", [(0, 0, None), (None, 0, None), (0, None, None)])
@pytest.mark.parametrize("derivative", ["none", "inside", "between"])
def test_nested_vmap(outer, inner, derivative):
    def shape(argument, *tail):
        return (*([2] if outer[argument] == 0 else []), *([4] if inner[argument] == 0 else []), *tail)

    labels = torch.randint(3, shape(0), generator=torch.Generator().manual_seed(1))
    args = labels, rand(*shape(1, 3)), rand(*shape(2, 3))

    def program(mapper, choose):
        def f(label, x, w):
            return choose(label, [lambda y: y @ w, lambda y: (x * y * w).sum(), lambda y: w[0]], x.sin()) ** 2

        if derivative == "between":
            return mapper(grad(lambda *a: mapper(f, inner)(*a).sin().sum(), 2), outer)
        return mapper(mapper(grad(f, 2) if derivative == "inside" else f, inner), outer)

    assert_close(program(vmap, switch)(*args), program(loop, by_hand)(*args))


def test_branches_run_once_on_their_own_rows_even_under_grad():
    seen = []

    def spy(number):
        def branch(x):
            seen.append((number, torch.func.debug_unwrap(x).tolist()))
            return x * number

        return branch

    branches = [spy(number) for number in range(4)]
    slopes = vmap(grad(lambda x, i: switch(i, branches, x)))(torch.arange(7.0), LABELS)
    assert seen == [(0, [1, 4]), (1, [2, 3]), (2, [0, 5, 6])]
    assert_close(slopes, LABELS.float())


def test_no_nan_from_the_branch_not_taken():
    x = torch.tensor([-4.0, 4.0, 0.0], requires_grad=True)

    def f(x):
        return switch((x > 0).long(), [torch.neg, torch.sqrt], x)

    vmap(f)(x).sum().backward()
    assert x.grad.tolist() == vmap(grad(f))(x).tolist() == [-1, 0.25, -1]


def test_pytrees_and_plain_operands():
    branches = [
        lambda d, k: {"y": d["a"] * k, "n": (torch.tensor(0),)},
        lambda d, k: {"y": d["a"] + d["b"][0], "n": (torch.tensor(1),)},
    ]
    labels, a, b = LABELS % 2, rand(7, 2), rand(2)
    out = vmap(lambda i, a: switch(i, branches, {"a": a, "b": [b]}, 3))(labels, a)
    assert_close(out, {"y": torch.where(labels[:, None] == 0, a * 3, a + b), "n": (labels,)})


@pytest.mark.parametrize("branch", [torch.sin, lambda x: x.reshape(-1), lambda x: x * (2 * x.sum())])
def test_empty_batch(branch):
    x = torch.empty(0, 3, requires_grad=True)
    out = vmap(lambda i, x: switch(i, [branch], x))(LABELS[:0], x)
    out.sum().backward()
    assert out.shape == x.grad.shape == (0, 3)


def test_more_branches_than_a_byte_counts():
    labels = torch.tensor([299, 43, 256, 0])
    branches = [lambda k=k: torch.tensor(k) for k in range(300)]
    assert_close(vmap(lambda i: switch(i, branches))(labels), labels)


class Experts(nn.Module):
    def __init__(self, choose=switch):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(3, 2), nn.Tanh()) for _ in range(4)).double()
        self.choose = choose

    def forward(self, label, x):
        return self.choose(label, self.experts, x).sum()


@pytest.mark.parametrize("on_forces", [False, True])
def test_backward_reaches_module_parameters(on_forces):
    model = Experts()
    f = grad(model, 1) if on_forces else model
    results = []
    for mapper in (vmap, loop):
        model.zero_grad()
        mapper(f)(LABELS, rand(7, 3)).square().sum().backward()
        results.append([p.grad for p in model.parameters()])
    assert_close(*results)
    assert [g is None for g in results[0]] == [False] * 6 + [True] * 2


def test_per_sample_parameter_gradients_through_functional_call():
    model, x = Experts(), rand(7, 3)
    params = {name: p.detach() + 1 for name, p in model.named_parameters()}
    per_sample = grad(lambda p, i, x: functional_call(model, p, (i, x)))
    got = vmap(per_sample, (None, 0, 0))(params, LABELS, x)
    for row in range(7):
        assert_close({name: g[row] for name, g in got.items()}, per_sample(params, LABELS[row], x[row]))


def test_ensemble():
    models, x = [Experts() for _ in range(7)], rand(7, 3)
    params, _ = stack_module_state(models)
    got = vmap(lambda p, i, x: functional_call(models[0], p, (i, x)))(params, LABELS, x)
    assert_close(got, torch.stack([m(i, row) for m, i, row in zip(models, LABELS, x, strict=True)]))


class Scale(torch.autograd.Function):
    """Its rule trusts info.batch_size, as the rules of real kernels do."""

    @staticmethod
    def forward(x, w):
        return x * w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return Scale.apply(g, w), Scale.apply(g, x)

    @staticmethod
    def vmap(info, in_dims, *args):
        pairs = zip(args, in_dims, strict=True)
        return Scale.apply(
            *(a.expand(info.batch_size, *a.shape) if d is None else a.movedim(d, 0) for a, d in pairs)
        ), 0


def test_closure_handed_to_a_custom_function():
    def f(w, label, x):
        return switch(label, [lambda y: Scale.apply(y, w), torch.sin, torch.cos], x).sum()

    x = rand(7, 3)
    assert_close(vmap(grad(f), (None, 0, 0))(rand(3), LABELS, x), x * (LABELS == 0)[:, None])


def test_dropout_gradient_uses_the_forward_mask():
    def f(x, label):
        y = switch(label, [nn.Dropout(0.5), nn.Dropout(0.5), lambda v: v * torch.rand(64)], x)
        return y.sum(), y

    torch.manual_seed(0)
    slope, y = vmap(grad(f, has_aux=True), randomness="different")(torch.ones(7, 64), LABELS)
    assert_close(slope, y)
    assert len(y.unique(dim=0)) == 7
    _, y = vmap(f, randomness="same")(torch.ones(7, 64), LABELS)
    assert len(y.unique(dim=0)) == 2  # The two dropouts draw alike.
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(f)(torch.ones(7, 64), LABELS)


def test_a_failing_branch_leaves_the_enclosing_vmap_usable():
    def f(label):
        with pytest.raises(ZeroDivisionError):
            switch(label, [lambda: 1 / 0] * 3)
        return torch.rand(())

    assert len(vmap(f, randomness="different")(LABELS).unique()) == 7


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_closures_that_cannot_be_followed_raise():
    product = torch.jit.trace(lambda a, b: a * b, (rand(3), rand(3)))

    def scripted(w, label, x):
        return switch(label, [lambda y: product(y, w)] * 3, x).sum()

    def differentiated(w, label, x):
        return switch(label, [lambda y: grad(lambda v: (v * v * y).sum())(w)] * 3, x).sum()

    for f in (scripted, differentiated):
        with pytest.raises(RuntimeError, match="Pass that tensor as an operand"):
            vmap(grad(f), (None, 0, 0))(rand(3), LABELS, rand(7, 3))
        with pytest.raises(RuntimeError, match="Pass that tensor as an operand"):
            vmap(f)(rand(7, 3), LABELS, rand(7, 3))


@pytest.mark.parametrize("bad", [3, -1])
def test_index_out_of_range(bad):
    with pytest.raises(IndexError, match=rf"from 0 to len\(branches\) - 1 = 2, but got {bad}"):
        vmap(pick)(torch.tensor([0, bad]), rand(2, 3))
    with pytest.raises(IndexError, match=f"but got {bad}"):
        pick(bad, rand(3))


@pytest.mark.parametrize("other", [torch.sum, lambda x: x.float(), lambda x: (x, x), lambda x: [x]])
def test_branches_must_agree(other):
    with pytest.raises(
        ValueError, match=r"branches\[0\] returned torch.float64 \[3\].*branches\[2\] returned"
    ):
        vmap(lambda i, x: switch(i, [torch.sin, torch.cos, other], x))(LABELS, rand(7, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: switch(LABELS, BRANCHES), ValueError, "index must be 0-d"),
        (lambda: switch(torch.tensor(1.0), BRANCHES), TypeError, "integer dtype"),
        (lambda: switch("1", BRANCHES), TypeError, "index must be"),
        (lambda: switch(0, []), ValueError, "at least one"),
        (lambda: switch(0, torch.sin), TypeError, "branches must be a list"),
        (lambda: switch(0, [torch.sin, 2]), TypeError, r"branches\[1\] must be a function"),
        (lambda: vmap(lambda i: switch(i, [lambda: 1.0] * 3))(LABELS), TypeError, "must return tensors"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_inside_torch_compile():
    compiled = torch.compile(vmap(pick), backend="aot_eager")
    for labels in (LABELS, LABELS.flip(0)):
        assert_close(compiled(labels, rand(7, 3)), loop(pick)(labels, rand(7, 3)))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_gpu():
    assert_close(vmap(pick)(LABELS.cuda(), rand(7, 3).cuda()).cpu(), loop(pick)(LABELS, rand(7, 3)))


@pytest.mark.parametrize("start", [torch.clone, lambda x: torch.zeros(3, dtype=x.dtype)])
@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.add_(1),
        lambda t: t[1:].mul_(2),
        lambda t: t.__setitem__(0, 1),
        lambda t: t.__iadd__(1),
        lambda t: nn.functional.relu(t, inplace=True),
        lambda t: switch(t.sum().long() * 0, [lambda: t.add_(1)]),
    ],
)
def test_a_write_to_a_closed_over_tensor_lands_if_vmap_batches_it(write, start):
    def f(label, x):
        total = start(x)
        switch(label, [lambda: (write(total), x)[1], lambda: x, lambda: x])
        return total

    if start is torch.clone:
        assert_close(vmap(f)(LABELS, rand(7, 3)), loop(f)(LABELS, rand(7, 3)))
        return
    with pytest.raises(RuntimeError, match=r"branches\[0\] writes in place.*Return the new value"):
        vmap(f)(LABELS, rand(7, 3))


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: grad(f, 1)])
def test_a_branch_may_write_to_its_own_tensors(transform):
    def program(mapper, choose):
        def f(label, x):
            def branch(y):
                mask, copy = torch.zeros(3), x.clone()
                mask[1:].add_(2)
                return (copy.mul_(3) * mask * y).sum()

            return choose(label, [branch] * 3, x + 1)

        return mapper(transform(f))(LABELS, rand(7, 3))

    assert_close(program(vmap, switch), program(loop, by_hand))


def test_a_module_may_update_its_own_state():
    experts = [nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)).double() for _ in range(3)]
    got = vmap(lambda i, x: switch(i, experts, x))(LABELS, rand(7, 3))
    assert_close(got, loop(lambda i, x: experts[i].eval()(x))(LABELS, rand(7, 3)))


@pytest.mark.parametrize("per_sample", [False, True])
def test_work_is_linear_with_a_closed_over_batched_tensor(per_sample):
    def allocated(branches):
        labels, x = torch.arange(8 * branches) % branches, rand(8 * branches, 64).requires_grad_()

        def f(label, x):
            return switch(label, [lambda: x.sin().sum()] * branches)

        def work():
            return vmap(grad(f, 1))(labels, x) if per_sample else vmap(f)(labels, x).sum().backward()

        return sum(size for size in allocations(work, x.device) if size > 0)

    assert allocated(40) < 11 * allocated(4)
