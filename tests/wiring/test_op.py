"""What `labkit.op` does beyond the promises in tests/ops/test_promises.py, which users' ops keep too."""

import copy
import pickle
import sys
from collections import namedtuple
from types import ModuleType

import numpy as np
import pytest
import torch
from numba import cuda
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, stack_module_state, vmap
from torch.testing import assert_close

import labkit
from labkit import op
from labkit.base.torch_internals import OpCounter
from tests.wiring.user_ops import USER_CASES, histogram, lookup, lookup_backward, lookup_reference

pytestmark = pytest.mark.slow


def doubles(*shape):
    return torch.rand(shape, dtype=torch.float64)


@cuda.jit
def scale_kernel(x, factor, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] * factor


def new_scale(**options):
    return op(**{"outputs": lambda x, factor: torch.empty_like(x)} | options)(scale_kernel)


@op(
    outputs=lambda o, d, n: [
        o.new_empty(len(o), n, 3),
        o.new_empty(len(o), n),
        o.new_empty(len(o), dtype=bool),
    ]
)
@cuda.jit
def march(origins, directions, n, points, distances, upward):
    ray, k = divmod(cuda.grid(1), n)
    if ray < len(origins):
        distances[ray, k] = (k + 0.5) / n
        upward[ray] = directions[ray, 2] > 0
        for axis in range(3):
            points[ray, k, axis] = origins[ray, axis] + (k + 0.5) / n * directions[ray, axis]


@march.register_backward
def _(inputs, outputs, grads):
    assert grads[2] is None
    return grads[0].sum(1), (grads[0] * outputs[1][..., None]).sum(1), None


class Rays(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.origins, self.sampler = torch.nn.Parameter(doubles(5, 3)), march

    def forward(self, directions):
        return self.sampler(self.origins, directions, 4)


def test_an_ensemble_of_modules_with_three_outputs():
    models, directions = (
        [Rays(), copy.deepcopy(Rays()), pickle.loads(pickle.dumps(Rays()))],
        doubles(5, 3) - 0.5,
    )
    parameters, _ = stack_module_state(models)
    with labkit.count_launches() as launches:
        result = vmap(lambda p: functional_call(models[0], p, directions))(parameters)
    assert launches.count == 1 and type(result) is list and not result[2].requires_grad
    steps = (torch.arange(4) + 0.5) / 4
    expected = parameters["origins"][:, :, None] + steps[:, None] * directions[:, None]
    assert_close(result, [expected, steps.double().expand(3, 5, 4), (directions[:, 2] > 0).expand(3, 5)])
    assert_close(*(torch.autograd.grad(y.sin().sum(), parameters["origins"]) for y in (result[0], expected)))


def test_the_ensemble_needs_no_backward_and_takes_one_launch_each_way():
    generated, origins, directions = op(outputs=march.outputs)(march.kernel), doubles(3, 5, 3), doubles(5, 3)

    def gradient(sampler):
        return grad(lambda o, d: vmap(sampler, (0, None, None))(o, d, 4)[0].sin().sum(), (0, 1))(
            origins, directions
        )

    with labkit.count_launches() as launches:
        actual = gradient(generated)
    assert launches.count == 2
    assert_close(actual, gradient(march))


@pytest.mark.parametrize("case", USER_CASES, ids=lambda case: case.name)
def test_check_passes_users_ops(case):
    backend = True if case.inductor else "aot_eager"
    report = labkit.check(case.op, *case.inputs(), reference=case.reference, compile=backend, progress=False)
    assert report.ok, report


def test_outputs_start_from_what_they_hold_and_never_alias_an_input():
    @op(outputs=lambda x: namedtuple("Pair", "first second")(x, torch.full((2,), 7.0)), grid=lambda x: (1, 1))
    @cuda.jit
    def bump(x, first, second):
        first[0] += 1
        second[1] = x[1]

    x = torch.arange(6.0).view(3, 2)
    assert bump(x[0]).first.tolist() == [1, 1]
    first, second = vmap(bump)(x)
    assert first.tolist() == [[1, 1], [3, 3], [5, 5]] and second.tolist() == [[7, 1], [7, 3], [7, 5]]
    assert x.flatten().tolist() == list(range(6))


def test_a_shared_input_is_not_copied_at_any_depth():
    table, x = doubles(2, 2, 20_000), doubles(30, 4)
    mapped = vmap(vmap(vmap(lookup, (0, None)), (None, 0)), (0, None))
    assert_close(
        mapped(table, x), vmap(vmap(vmap(lookup_reference, (0, None)), (None, 0)), (0, None))(table, x)
    )
    assert labkit.measure(mapped, table, x).peak_bytes < table.nbytes
    assert labkit.measure(vmap(lookup), table[0, 0].expand(30, -1), x).peak_bytes < table.nbytes


def table_gradient(function):
    return grad(lambda table, x: vmap(function, (None, 0))(table, x).sin().sum(), (0, 1))


def test_a_shared_table_gets_one_gradient():
    args = doubles(20_000), doubles(100, 4)
    with labkit.count_launches() as launches:
        assert_close(table_gradient(lookup)(*args), table_gradient(lookup_reference)(*args))
    assert launches.count == 2
    assert labkit.measure(table_gradient(lookup), *args).peak_bytes < 5 * args[0].nbytes
    # Per-sample gradients around it stay apart.
    args = args[0], doubles(3, 10, 4)
    assert_close(*(vmap(table_gradient(f), (None, 0))(*args) for f in (lookup, lookup_reference)))


def test_a_backward_that_computes_with_a_gradient_is_not_summed_early():
    clipped = op(outputs=lookup.outputs)(lookup.kernel)
    clipped.register_backward(lambda i, o, g: [t.clamp(max=0.5) for t in lookup_backward(*i, *g)])
    table, x = doubles(20_000), torch.zeros(8, 4).double()
    assert grad(lambda t: vmap(clipped, (None, 0))(t, x).sum())(table)[0] == 8 * 0.5


def test_vectorised_jacobians():
    jacobian = torch.autograd.functional.jacobian
    args = doubles(3, 6), doubles(3, 5)
    assert_close(jacobian(vmap(lookup), args, vectorize=True), jacobian(vmap(lookup_reference), args))


def test_a_registered_jvp_nests():
    @op(outputs=torch.empty_like)
    @cuda.jit
    def cube(x, out):
        out[()] = x[()] ** 3

    cube.register_jvp(lambda inputs, outputs, tangents: 3 * outputs[0] / inputs[0] * tangents[0])
    cube.register_backward(lambda inputs, outputs, grads: 3 * inputs[0] ** 2 * grads[0])
    x = torch.tensor([2.0, 3.0])
    for second in (jacfwd(jacfwd(cube)), jacrev(jacfwd(cube)), hessian(cube)):
        assert vmap(second)(x).tolist() == pytest.approx([12, 18])
    assert jacfwd(jacfwd(lambda t: vmap(cube)(t).sum()))(x).diag().tolist() == pytest.approx([12, 18])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_casts_the_named_inputs_and_widens_the_rest(device, dtype):
    table, x = torch.randn(6, device=device, requires_grad=True), torch.zeros(3000, device=device).to(dtype)
    with torch.autocast(device, dtype):
        out = lookup(table, x)
        assert lookup(table.double(), x.double())[0] == table[0]
        out.sum().backward()
    assert out.dtype == torch.float32 and out[0] == table[0].to(dtype)
    assert table.grad[0] == torch.tensor(3000.0).to(dtype)  # A 16-bit sum would have stopped at 2,048 or 256.


def test_compile_with_dynamic_shapes_names_each_op():
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        from torch._dynamo.backends.common import aot_autograd

        return aot_autograd(fw_compiler=lambda g, _: graphs.append(g.code) or g)(graph, inputs)

    def model(table, x):
        return histogram(vmap(lookup, (None, 0))(table, x).sum(0), torch.arange(x.shape[1]), len(table))[0]

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for n in (5, 9):
        args = doubles(n).requires_grad_(), doubles(n + 1, n + 2).requires_grad_()
        assert_close(*(torch.autograd.grad(f(*args).sin().sum(), args) for f in (compiled, model)))
    forward, backward = graphs
    assert (
        "labkit.lookup" in forward and "labkit.histogram" in forward and "labkit.lookup_backward" in backward
    )


def test_an_exported_graph_keeps_its_gradients():
    model, directions = Rays(), doubles(5, 3)
    exported = torch.export.export(model, (directions,)).module()
    exported(directions)[0].sum().backward()
    assert (exported.origins.grad == 4).all()


def test_names_in_profiles_and_in_autograds_graph():
    with torch.autograd.profiler.profile() as profile:
        out = lookup(doubles(4).requires_grad_(), doubles(4))
    assert "labkit::lookup" in {event.name for event in profile.function_events}
    assert out.grad_fn.name() == "lookupBackward"


def test_numbers_keep_their_types_through_the_dispatcher():
    scale, seen = new_scale(), []
    scale.register_cpu(lambda batch, x, factor, out: seen.append(factor))
    numbers = [True, 2, 2.5, 1j, np.float32(0.1), np.float64(3), np.uint8(3)]
    with torch.autograd.profiler.profile():
        for number in numbers:
            scale(torch.ones(2), number)
    assert [(type(n), n) for n in seen] == [(type(n), n) for n in numbers]


def test_a_torch_function_mode_sees_one_call():
    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, args = [], (doubles(4), doubles(4))
    with Watcher():
        lookup(*args)
    assert seen == [lookup]


CELL = """
@op(outputs=torch.empty_like)
@cuda.jit
def times(x, out):
    out[0] = FACTOR * x[0]

times.register_backward(lambda inputs, outputs, grads: FACTOR * grads[0])
"""


def test_running_a_cell_again(monkeypatch):
    notebook = ModuleType("notebook")
    vars(notebook).update(op=op, torch=torch, cuda=cuda)
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: notebook.times(x), fullgraph=True, backend="aot_eager")
    x, results, made = torch.ones(1, requires_grad=True), [], []
    for factor in "23":
        exec(CELL.replace("FACTOR", factor), vars(notebook))
        results += [notebook.times(x), compiled(x)]
        made.append(notebook.times)
    assert (
        [y.item() for y in results] == [torch.autograd.grad(y, x)[0].item() for y in results] == [2, 2, 3, 3]
    )
    assert pickle.loads(pickle.dumps(made[0])) is made[1]


FACTOR = 2


def test_every_form_of_an_op_follows_its_globals(monkeypatch):
    @cuda.jit(device=True)
    def scaled(value):
        return value * FACTOR + DEFINED_LATER  # noqa: F821

    @op(outputs=torch.empty_like, grid=lambda x: (1, 1))
    @cuda.jit
    def times(x, out):
        out[cuda.grid(1)] = scaled(x[0])

    x = torch.ones(1)
    with pytest.raises(TypeError, match="DEFINED_LATER"):
        times(x)
    monkeypatch.setitem(globals(), "DEFINED_LATER", 0)
    assert times(x) == 2
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert vmap(times)(x[None]) == grad(lambda t: times(t).sum())(x) == times(x) == 3


def test_tuned_launches_and_validation():
    scale, x = new_scale(), doubles(3, 2, 4)

    @scale.register_validation
    def _(x, factor):
        if (x < 0).any():
            raise ValueError("negative")

    @scale.register_cpu
    def _(batch, x, factor, out):
        if factor == 3:
            return NotImplemented
        assert (batch.shape, batch.size) == ((3, 2), 6)
        batch.array(out)[:] = batch.array(x)[batch.rows(x)[0]] * -factor

    with labkit.count_launches() as launches:
        assert_close(vmap(vmap(lambda t: scale(t, 2.0)))(x), -2 * x)
        assert_close(scale(-x[0, 0], 3.0, validate=False), -3 * x[0, 0])
        with labkit.cpu_backend("source"):
            assert_close(scale(x[0, 0], 2.0), 2 * x[0, 0])
        with pytest.raises(ValueError, match="negative"):
            vmap(lambda t: scale(t, 2.0))(-x[0])
    assert launches.count == 3


def backward_of(function):
    scale = new_scale()
    scale.register_backward(function)
    scale(doubles(3).requires_grad_(), 2.0).sum().backward()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: lookup(doubles(3)), r"op lookup got 1 inputs, but its `outputs` takes \(table, x\)"),
        (
            lambda: lookup(doubles(3), [0.5]),
            "`x` of op lookup must be a dense tensor, a number, None or a tuple of those, but is a list",
        ),
        (
            lambda: new_scale(outputs=lambda *a: (a[0], a[0]))(doubles(3), 2),
            "got 2 inputs and `outputs` made 2",
        ),
        (lambda: new_scale(outputs=lambda x, f: x.shape)(doubles(3), 2), "must return a tensor"),
        (lambda: new_scale(grid=lambda x, f: 4)(doubles(3), 2), r"must return \(blocks, threads\)"),
        (lambda: backward_of(lambda i, o, g: g[0]), r"for each of \(x, factor\), but returned 1"),
        (lambda: backward_of(lambda i, o, g: (g[0].sum(), None)), r"shape \(\) for `x`, .* shape \(3,\)"),
        (lambda: backward_of(lambda ctx, g: g), "must take three tuples"),
    ],
)
def test_errors_quote_the_users_line(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message) as error:
        mistake()
    assert "of test_op.py:\n" in str(error.value)


def test_bad_definitions():
    with pytest.raises(TypeError, match="Put @cuda.jit below"):
        op(outputs=torch.empty_like)(scale_kernel.py_func)
    with pytest.raises(ValueError, match="autocast names 'y'"):
        new_scale(autocast=["y"])
    with pytest.raises(TypeError, match="must be functions"):
        new_scale(grid=(1, 32))
    with pytest.raises(pickle.PicklingError, match="top level"):
        pickle.dumps(new_scale())


def test_a_write_to_an_input_is_refused_before_it_happens():
    @cuda.jit(device=True)
    def clear(row):
        row[0] = 0

    @op(outputs=torch.empty_like)
    @cuda.jit
    def careless(x, out):
        clear(out[0])
        clear(x[0])

    x = torch.ones(1, 1)
    with pytest.raises(ValueError, match=r"(?s)writes to its input `x`.*In clear, line \d+ .*row\[0\] = 0"):
        careless(x)
    assert x == 1


def test_nested_vmaps_under_a_dispatch_mode():
    scale = new_scale(outputs=lambda x, f: torch.zeros_like(x[:]), grid=lambda x, f: (1, len(x.flatten())))
    x = doubles(2, 3, 4)
    with OpCounter():
        assert_close(vmap(vmap(lambda row: scale(row, 2.0)))(x), 2 * x)
