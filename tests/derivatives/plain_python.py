"""Running a kernel as plain Python: on floats, or on torch scalars for a reference."""

import math
from types import FunctionType, SimpleNamespace

import numpy as np
import pytest
import torch
from numba import cuda

from labkit.base.numba_internals.functions import python_function
from labkit.derivatives import Kind, Launch, Request, forward_mode, reverse_mode
from tests.derivatives.plain_cuda import Grid, PlainCuda, float32


class _Number:
    """A torch scalar that acts as a float does: `+=` makes a new one, and NumPy does not look inside."""

    __array_ufunc__ = None

    def __init__(self, tensor):
        self.tensor = tensor

    def __int__(self):
        return int(self.tensor)

    def __bool__(self):
        return bool(self.tensor)


def _tensor(value):
    return value.tensor if isinstance(value, _Number) else torch.tensor(value, dtype=torch.float64)


def _lifted(function):
    return lambda *values: _Number(function(*map(_tensor, values)))


_ARITHMETIC = [side + name for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r")]
for _name in [*_ARITHMETIC, "neg", "abs", "lt", "le", "gt", "ge"]:
    setattr(_Number, f"__{_name}__", _lifted(getattr(torch.Tensor, f"__{_name}__")))

_TORCH_MATH = SimpleNamespace(
    **{name: _lifted(vars(torch)[name]) for name in vars(math) if callable(vars(torch).get(name))},
    inf=math.inf,
)


def run(kernel, grid, *args, on_tensors=False):
    fake = PlainCuda(grid, object if on_tensors else None)
    # Python's floats, because NumPy would round float32 + float to float32, and numba does not.
    numbers = SimpleNamespace(**{**vars(np), "float32": float32, "int32": int})
    replaced = {id(cuda): fake, id(np): numbers, id(math): _TORCH_MATH if on_tensors else math}

    def plain(value):
        if id(value) not in replaced and (function := python_function(value)):
            namespace = {"__builtins__": __builtins__}
            replaced[id(value)] = FunctionType(function.__code__, namespace, None, function.__defaults__)
            used = function.__globals__.keys() & function.__code__.co_names
            namespace.update({name: plain(function.__globals__[name]) for name in used})
        return float(value) if isinstance(value, np.float32) else replaced.get(id(value), value)

    fake.launch(plain(kernel), args)


def launch(kernel, grid, *args):
    run(kernel, grid, *(arg.detach().numpy() if isinstance(arg, torch.Tensor) else arg for arg in args))


def reference(kernel, grid, inputs, starts):
    """The kernel's outputs, computed by torch so that autograd can follow."""

    def boxed(value):
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_floating_point():
            return value.numpy().copy()
        return np.array([*map(_Number, value.flatten())]).reshape(value.shape)

    outputs = [boxed(start) for start in starts]
    run(kernel, grid, *map(boxed, inputs), *outputs, on_tensors=True)
    return [torch.stack([*map(_tensor, out.flat)]).reshape(out.shape) for out in outputs]


def kinds(values):
    arrays = [value.detach().numpy() if isinstance(value, torch.Tensor) else value for value in values]
    return [Kind(np.asarray(a).dtype, a.ndim if isinstance(a, np.ndarray) else None) for a in arrays]


class Call:
    """A kernel with its arguments, whose derivatives are calls too."""

    def __init__(self, kernel, grid, inputs, starts):
        self.kernel, self.inputs, self.starts = kernel, list(inputs), list(starts)
        self.grid = Grid(1, grid) if isinstance(grid, int) else Grid(*grid)

    def outputs(self, launch=launch):
        outputs = [start.clone() for start in self.starts]
        launch(self.kernel, self.grid, *self.inputs, *outputs)
        return outputs

    def derivative(self, mode, wrt):
        arguments = [*self.inputs, *self.starts]
        sizes = tuple(tuple(each.shape) if torch.is_tensor(each) else None for each in arguments)
        launch = Launch(sizes, (self.grid.blocks,), (self.grid.threads,), self.grid.shared_bytes)
        made = mode(self.kernel, Request(tuple(kinds(arguments)), len(self.inputs), tuple(wrt)), [launch])
        scratch = [
            torch.from_numpy(
                np.zeros(
                    made.shape(each, launch, [8] * len(made.growing)),
                    f"{each.dtype.kind}8" if each.dtype.kind == "i" else each.dtype,
                )
            )
            for each in made.buffers
            if each.like is None
        ]
        return made, self.grid._replace(shared_bytes=made.shared_bytes(launch.shared_bytes)), scratch

    def jvp(self, tangents):
        """`tangents` is by position, also for starting values. The outputs come before their tangents."""
        count = len(self.inputs)
        made, grid, scratch = self.derivative(forward_mode, [k for k in tangents if k < count])
        given = [tangents.get(k, torch.zeros_like(self.inputs[k])) for k in made.wrt]
        floats = [(k, start) for k, start in enumerate(self.starts, count) if start.is_floating_point()]
        starts = [tangents.get(k, torch.zeros_like(start)) for k, start in floats]
        return Call(made.kernel, grid, self.inputs + given, self.starts + starts + scratch)

    def backward(self, grads, wrt):
        """The gradient of argument `k` is output `call.made.wrt.index(k)`."""
        made, grid, scratch = self.derivative(reverse_mode, wrt)
        sources = {
            "zeros": [torch.zeros_like(each) if torch.is_tensor(each) else None for each in self.inputs],
            "gradient": [*self.inputs, *grads],
            "output": [*self.inputs, *self.starts],
        }
        starts = [sources[each.start][each.like].detach() for each in made.buffers if each.like is not None]
        call = Call(made.kernel, grid, self.inputs + list(grads), starts + scratch)
        call.made = made
        return call


def require_torchs_derivatives(call, wrt, launch=launch, order=2, seed=0):
    """Forward mode, the backward, and forward mode of each, against autograd in float64."""
    generator = torch.Generator().manual_seed(seed)

    def noise(like):
        return torch.randn(like.shape, dtype=like.dtype, generator=generator)

    def gradient(total, by):
        total = total + 0 * sum((each * each).sum() for each in by)
        return torch.autograd.grad(total, by, create_graph=True)

    def dot(first, second):
        return sum((a * b).sum() for a, b in zip(first, second, strict=True))

    def require(what, got, expected):
        scale = max(1.0, *(float(each.detach().abs().max()) for each in expected))
        for a, b in zip(got, expected, strict=True):
            torch.testing.assert_close(a, b, rtol=0, atol=1e-10 * scale, msg=lambda text: f"{what}: {text}")

    arguments = [
        v.clone().requires_grad_() if k in wrt else v for k, v in enumerate(call.inputs + call.starts)
    ]
    leaves, inputs, count = [arguments[k] for k in wrt], len(call.inputs), len(call.starts)
    values = reference(call.kernel, call.grid, arguments[:inputs], arguments[inputs:])
    grads, v, w = [noise(each).requires_grad_() for each in values], *([*map(noise, leaves)] for _ in "vw")
    gradients = gradient(dot(values, grads), leaves)
    along_v, along_w = (dict(zip(wrt, [each.detach() for each in t], strict=True)) for t in (v, w))

    def moved(derived, along):
        """The tangents of a derivative's arguments, where those of the original's are `along`."""
        copies = enumerate(call.starts if derived is forward else backward.made.buffers, len(derived.inputs))
        if derived is forward:
            places = {inputs + k - len(derived.inputs): k for k, _ in copies}
        else:
            places = {each.like: k for k, each in copies if each.start == "output"}
        return {k if k < inputs else places[k]: t for k, t in along.items() if k < inputs or k in places}

    forward, backward = call.jvp(along_v), call.backward(grads, wrt)
    require("jvp", forward.outputs(launch)[: 2 * count], [*values, *gradient(dot(gradients, v), grads)])
    found, places = backward.outputs(launch), [backward.made.wrt.index(k) for k in wrt]
    require("backward", [found[k] for k in places], gradients)
    if order == 2:
        curvature = gradient(dot(gradients, v), leaves)
        found = backward.jvp(moved(backward, along_v)).outputs(launch)[len(backward.starts) :]
        require("jvp of backward", [found[k] for k in places], curvature)
        found = forward.jvp(moved(forward, along_w)).outputs(launch)[3 * count : 4 * count]
        require("jvp of jvp", found, gradient(dot(curvature, w), grads))


def require_slopes(call, wrt, launch=launch, order=1, seed=0):
    """The backward against finite differences and, by the dot-product test, against forward mode."""
    generator, count = torch.Generator().manual_seed(seed), len(call.inputs)

    def noise(like):
        return torch.randn(like.shape, dtype=like.dtype, generator=generator)

    def dot(first, second):
        return float(sum((a * b).sum() for a, b in zip(first, second, strict=False)))

    def moved(call, along, step):
        values = [
            each + step * along[k] if k in along else each for k, each in enumerate(call.inputs + call.starts)
        ]
        return Call(call.kernel, call.grid, values[: len(call.inputs)], values[len(call.inputs) :])

    def differences(call, along, weights):
        ends = [dot(weights, moved(call, along, step).outputs(launch)) for step in (1e-7, -1e-7)]
        return pytest.approx((ends[0] - ends[1]) / 2e-7, rel=2e-5, abs=2e-5)

    along, grads = {k: noise((call.inputs + call.starts)[k]) for k in wrt}, [*map(noise, call.starts)]
    backward = call.backward(grads, wrt)
    found = dict(zip(backward.made.wrt, backward.outputs(launch), strict=False))
    slope = dot([found[k] for k in wrt], along.values())
    assert slope == differences(call, along, grads)
    assert slope == pytest.approx(
        dot(grads, call.jvp(along).outputs(launch)[len(grads) :]), rel=1e-10, abs=1e-10
    )
    if order == 2:
        along, weights = {k: along[k] for k in wrt if k < count}, [*map(noise, found.values())]
        tangents = backward.jvp(along).outputs(launch)[len(backward.starts) :]
        assert dot(weights, tangents) == differences(backward, along, weights)
