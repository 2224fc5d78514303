"""What every differentiable op promises, on each back end: the built-in ones and users'."""

import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.func import grad, jacrev, jvp, vjp, vmap

import labkit
from labkit.runtime import chosen_backend
from tests.ops.cases import CASES, OPTION_CASES, TOLERANCES, assert_all_close, gradients
from tests.wiring.user_ops import USER_CASES

# The others compile kernels that are generated, or are not kept on disk.
QUICK = [case for case in CASES if not case.generated_backward]
pytestmark = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=() if case in QUICK else pytest.mark.slow)
        for case in CASES + OPTION_CASES + USER_CASES
    ],
)


def floating(args):
    return tuple(i for i, t in enumerate(args) if t.is_floating_point())


def batched(case, device, in_dims, size=3):
    draws = [case.inputs(device) for _ in range(max(size, 1))]
    return [
        column[0] if dim is None else torch.stack(column, dim).narrow(dim, 0, size)
        for column, dim in zip(zip(*draws, strict=True), in_dims, strict=True)
    ]


def looped(function, in_dims):
    def run(*args):
        size = next(t.shape[dim] for t, dim in zip(args, in_dims, strict=True) if dim is not None)
        items = [
            [t if dim is None else t.select(dim, b) for t, dim in zip(args, in_dims, strict=True)]
            for b in range(size)
        ]
        return torch.stack([function(*item) for item in items])

    return run


def patterns(case, dim=0):
    count = len(case.make())
    for chosen in [(i,) for i in case.batchable] + [case.batchable] * (len(case.batchable) > 1):
        yield tuple(dim if i in chosen else None for i in range(count))


def skip_if_only_folded(case):
    """Each depth of vmap and each stacking of grids compiles anew, but is the same code for every kernel."""
    if chosen_backend.get() == "source" and case not in USER_CASES and not case.name.startswith("encode"):
        pytest.skip("users' ops, and the encoder with its own launch, take the same path")


def outcome(case, function, args, **options):
    """As `gradients`, but the output alone if the backward is generated."""
    return [function(*args)] if case.generated_backward else gradients(function, args, **options)


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.float64])
def test_values_and_gradients(case, op_device, dtype):
    args = case.inputs(op_device, dtype)
    actual = gradients(case.op, args)
    assert all(t.dtype == dtype for t in actual)
    assert_all_close(actual, gradients(case.expected, args), TOLERANCES[dtype])


@pytest.mark.slow
def test_in_the_simulator(case):
    if case.name == "norm":
        pytest.skip("numba's simulator has no warps")
    args = case.inputs(dtype=torch.float32)
    with labkit.cpu_backend("simulator"):
        assert_all_close(gradients(case.op, args), gradients(case.expected, args), TOLERANCES[torch.float32])


def test_each_gradient_alone(case, op_device):
    args = case.inputs(op_device)
    for i in floating(args)[: 1 if case.generated_backward else None]:
        assert_all_close(gradients(case.op, args, wanted=[i]), gradients(case.expected, args, wanted=[i]))


@pytest.mark.slow
def test_any_strides(case, op_device):
    args = case.inputs(op_device)
    gapped = [torch.stack([t, t], -1)[..., 1] for t in args]
    permuted = [t.movedim(0, -1).contiguous().movedim(-1, 0) for t in args]
    shape = case.op(*args).shape
    upstreams = [
        torch.ones((), dtype=torch.float64, device=op_device).expand(shape),
        torch.randn(*shape, 2).double()[..., 0],
    ]
    for strided, upstream in zip([gapped, permuted], upstreams, strict=True):
        assert_all_close(gradients(case.op, strided, upstream), gradients(case.expected, args, upstream))


def test_int32_indices(case, op_device):
    args = case.inputs(op_device)
    assert torch.allclose(case.op(*(t if t.is_floating_point() else t.int() for t in args)), case.op(*args))


def test_vmap_matches_a_loop_in_as_many_launches_as_one_call(case, op_device):
    with labkit.count_launches() as plain:
        gradients(case.op, case.inputs(op_device))
    *_, all_on_the_last_axis = patterns(case, -1)
    for in_dims in *patterns(case), all_on_the_last_axis:
        args = batched(case, op_device, in_dims)
        with labkit.count_launches() as mapped:
            actual = gradients(vmap(case.op, in_dims), args)
        assert mapped.count == plain.count > 0
        assert_all_close(actual, gradients(looped(case.expected, in_dims), args))


def test_nested_vmap(case, op_device):
    """Each pattern is outside the next one, and the first and last are also outside themselves."""
    skip_if_only_folded(case)
    each = list(patterns(case))
    for outer, inner in sorted(
        {*itertools.pairwise([*each, each[0]]), (each[0],) * 2, (each[-1],) * 2}, key=str
    ):
        draws = [batched(case, op_device, inner) for _ in range(2)]
        args = [a if dim is None else torch.stack([a, b]) for a, b, dim in zip(*draws, outer, strict=True)]
        with labkit.count_launches() as launches:
            vmap(vmap(case.op, inner), outer)(*args)
        assert launches.count == 1
        expected = outcome(case, looped(looped(case.expected, inner), outer), args)
        assert_all_close(outcome(case, vmap(vmap(case.op, inner), outer), args), expected)


def test_empty_batch(case, op_device):
    shape = case.op(*case.inputs(op_device)).shape
    for in_dims in patterns(case):
        out, *grads = gradients(vmap(case.op, in_dims), batched(case, op_device, in_dims, size=0))
        assert out.shape == (0, *shape) and not any(g.any() for g in grads)


def test_per_sample_gradients(case, op_device):
    for in_dims in patterns(case):
        args = batched(case, op_device, in_dims)
        actual = vmap(grad(lambda *a: case.op(*a).sin().sum(), floating(args)), in_dims)(*args)
        for k, gradient in enumerate(actual, 1):
            one = looped(
                lambda *a, k=k: gradients(lambda *b: case.expected(*b).sin().sum(), a, torch.ones(()))[k],
                in_dims,
            )
            assert_all_close([gradient], [one(*args)])


def test_grad_of_vmap_and_jacrev(case, op_device):
    in_dims = next(patterns(case))
    args = batched(case, op_device, in_dims)
    actual = grad(lambda *a: vmap(case.op, in_dims)(*a).sum(), floating(args))(*args)
    assert_all_close(
        actual, gradients(lambda *a: looped(case.expected, in_dims)(*a).sum(), args, torch.ones(()))[1:]
    )
    args = case.inputs(op_device)
    for i, jacobian in zip(floating(args), jacrev(case.op, floating(args))(*args), strict=True):
        one = lambda t, i=i: case.expected(*args[:i], t, *args[i + 1 :])  # noqa: E731
        assert_all_close([jacobian], [torch.autograd.functional.jacobian(one, args[i])])


def of_floats(function, args):
    """The function with its integer arguments fixed."""

    def with_integers(*floats):
        given = iter(floats)
        return function(*(next(given) if t.is_floating_point() else t for t in args))

    return with_integers


def along_a_random_direction(case, device):
    """The op as a function of its floating inputs, those inputs, and a direction for each."""
    args = case.inputs(device)
    floats = tuple(t for t in args if t.is_floating_point())
    return of_floats(case.op, args), floats, tuple(map(torch.randn_like, floats))


def central_difference(function, floats, directions, step=1e-6):
    ahead, behind = (
        function(*(t + sign * step * d for t, d in zip(floats, directions, strict=True))) for sign in (1, -1)
    )
    return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


@pytest.mark.slow
def test_forward_mode(case, device):
    function, floats, directions = along_a_random_direction(case, device)
    expected = central_difference(lambda *a: [function(*a)], floats, directions)
    assert_all_close([jvp(function, floats, directions)[1]], expected, 1e-7)


@pytest.mark.slow
def test_second_derivatives(case, device):
    function, floats, directions = along_a_random_direction(case, device)
    slopes = grad(lambda *a: function(*a).square().sum(), tuple(range(len(floats))))
    expected = central_difference(slopes, floats, directions)
    assert_all_close(vjp(slopes, *floats)[1](directions), expected, 1e-7)
    if not case.generated_backward:  # Its own backward is its forward mode, which has just run.
        assert_all_close(jvp(slopes, floats, directions)[1], expected, 1e-7)


@pytest.mark.slow
def test_vectorised_jacobian(case, device):
    args, jacobian = case.inputs(device), torch.autograd.functional.jacobian
    floats = tuple(args[i] for i in floating(args))
    actual = jacobian(of_floats(case.op, args), floats, vectorize=True)
    assert_all_close(actual, jacobian(of_floats(case.expected, args), floats))


def test_shared_gradients_summed_inside_the_launch(case, op_device, monkeypatch):
    monkeypatch.setattr("labkit.wiring.summing.WORTH_SUMMING", 1)
    for in_dims in patterns(case):
        args = batched(case, op_device, in_dims)
        assert_all_close(
            gradients(vmap(case.op, in_dims), args), gradients(looped(case.expected, in_dims), args)
        )


def test_the_output_can_be_changed_in_place(case):
    args = case.inputs()
    assert_all_close(
        gradients(lambda *a: case.op(*a).mul_(2), args), gradients(lambda *a: 2 * case.expected(*a), args)
    )


@pytest.mark.slow
def test_module_ensemble(case, op_device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            args = case.inputs(op_device)
            self.weights = torch.nn.ParameterList(args[i] for i in floating(args))

        def forward(self):
            weights = iter(self.weights)
            return case.op(*(next(weights) if t.is_floating_point() else t for t in shared))

    shared = case.inputs(op_device)
    models = [Model() for _ in range(3)]
    parameters, _ = torch.func.stack_module_state(models)
    vmap(lambda p: torch.func.functional_call(models[0], p, ()))(parameters).square().sum().backward()
    sum(model().square().sum() for model in models).backward()
    for name, stacked in parameters.items():
        assert_all_close([stacked.grad], [torch.stack([model.get_parameter(name).grad for model in models])])


@pytest.mark.slow
def test_compile(case, device):
    backend = "inductor" if case.inductor else "aot_eager"
    torch.compiler.reset()
    in_dims = next(patterns(case))
    for function, reference, args in [
        (case.op, case.expected, case.inputs(device)),
        (vmap(case.op, in_dims), looped(case.expected, in_dims), batched(case, device, in_dims)),
    ]:
        compiled = torch.compile(lambda *a, f=function: f(*a), fullgraph=True, backend=backend)
        assert_all_close(gradients(compiled, args), gradients(reference, args))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(case, op_device, dtype):
    if case.name == "lookup":
        pytest.skip("its first input takes the region's dtype: see tests/wiring/test_op.py")
    args = case.inputs(op_device, torch.float32)
    rounded = [t.to(dtype) if i == 0 else t for i, t in enumerate(args)]
    with torch.autocast(op_device, dtype):
        out = case.op(*rounded)
        assert case.op(*case.inputs(op_device)).dtype == torch.float64
    assert out.dtype == (dtype if case.name.startswith("encode") else torch.float32)
    assert_all_close([out], [case.expected(*rounded)], TOLERANCES.get(out.dtype, torch.finfo(dtype).eps))
    if case not in USER_CASES:
        with pytest.raises(TypeError, match="must be float32 or float64"):
            case.op(*rounded)


def large_call(case):
    in_dims = next(patterns(case))
    args = [
        t if dim is None else t.repeat(3000, *(1,) * (t.dim() - 1))
        for t, dim in zip(batched(case, "cpu", in_dims), in_dims, strict=True)
    ]
    return lambda: gradients(vmap(case.op, in_dims), args)


def test_python_threads_and_torchs_thread_count(case):
    call, threads = large_call(case), torch.get_num_threads()
    expected = call()
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: call(), range(4)):
            assert_all_close(actual, expected)
    assert torch.get_num_threads() == threads


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_dataloader_worker(case):
    in_dims = next(patterns(case))
    args = batched(case, "cpu", in_dims)
    large_call(case)()  # Starts the parent's thread pool, which the child must not wait for.
    many = [
        t if dim is None else t.repeat(3000, *(1,) * (t.dim() - 1))
        for t, dim in zip(args, in_dims, strict=True)
    ]
    loader = torch.utils.data.DataLoader(
        [0],
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
        collate_fn=lambda _: vmap(case.op, in_dims)(*many)[:3],
    )
    assert_all_close(list(loader), [looped(case.expected, in_dims)(*args)])


@pytest.mark.slow
def test_a_batch_over_65535(case, op_device):
    if case in OPTION_CASES or case.name in ("mean", "max"):
        pytest.skip("another case makes the same launches")
    skip_if_only_folded(case)
    in_dims = next(patterns(case))
    few = batched(case, op_device, in_dims, size=2)
    many, position = list(few), in_dims.index(0)
    many[position] = few[position].repeat(33_000, *(1,) * (few[position].dim() - 1))
    options = {"upstream": torch.ones(()), "wanted": [position]}
    out, *grads = outcome(case, lambda *a: vmap(case.op, in_dims)(*a)[-2:].sum(), many, **options)
    expected = outcome(case, lambda *a: looped(case.expected, in_dims)(*a).sum(), few, **options)
    assert_all_close([out, *(gradient[-2:] for gradient in grads)], expected)
