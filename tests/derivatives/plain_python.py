"""Running a kernel as plain Python, thread after thread: on floats, or on torch scalars for a reference."""

import math
from types import FunctionType, SimpleNamespace

import numpy as np
import torch
from numba import cuda

from labkit.base.numba_internals.functions import python_function
from labkit.derivatives import Kind, Launch, Request, forward_mode, reverse_mode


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


def _float32(value):
    return float(np.float32(value))


def _atomic(combine):
    def update(array, index, value):
        old = array[index]
        array[index] = combine(old, value)
        return old

    return update


def run(kernel, threads, *args, on_tensors=False):
    def local_array(shape, dtype):
        return (
            np.empty(shape, object)
            if on_tensors
            else np.full(shape, 77, float if dtype is _float32 else np.dtype(getattr(dtype, "name", dtype)))
        )

    fake = SimpleNamespace(
        gridsize=lambda axes: threads,
        cbrt=np.cbrt,
        threadIdx=SimpleNamespace(x=0, y=0, z=0),
        blockIdx=SimpleNamespace(x=0, y=0, z=0),
        blockDim=SimpleNamespace(x=threads, y=1, z=1),
        gridDim=SimpleNamespace(x=1, y=1, z=1),
        selp=lambda test, a, b: a if test else b,
        local=SimpleNamespace(array=local_array),
        atomic=SimpleNamespace(
            add=_atomic(lambda a, b: a + b),
            sub=_atomic(lambda a, b: a - b),
            exch=_atomic(lambda a, b: b),
            max=_atomic(max),
        ),
    )
    # Python's floats, because NumPy would round float32 + float to float32, and numba does not.
    numbers = SimpleNamespace(**{**vars(np), "float32": _float32, "int32": int})
    replaced = {id(cuda): fake, id(np): numbers, id(math): _TORCH_MATH if on_tensors else math}

    def plain(value):
        if id(value) not in replaced and (function := python_function(value)):
            namespace = {"__builtins__": __builtins__}
            replaced[id(value)] = FunctionType(function.__code__, namespace, None, function.__defaults__)
            used = function.__globals__.keys() & function.__code__.co_names
            namespace.update({name: plain(function.__globals__[name]) for name in used})
        return float(value) if isinstance(value, np.float32) else replaced.get(id(value), value)

    function = plain(kernel)
    for thread in range(threads):
        fake.threadIdx.x = thread
        fake.grid = lambda axes, thread=thread: thread
        function(*args)


def launch(kernel, threads, *args):
    run(kernel, threads, *(arg.detach().numpy() if isinstance(arg, torch.Tensor) else arg for arg in args))


def reference(kernel, threads, inputs, starts):
    """The kernel's outputs, computed by torch so that autograd can follow."""

    def boxed(value):
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_floating_point():
            return value.numpy().copy()
        return np.array([*map(_Number, value.flatten())]).reshape(value.shape)

    outputs = [boxed(start) for start in starts]
    run(kernel, threads, *map(boxed, inputs), *outputs, on_tensors=True)
    return [torch.stack([*map(_tensor, out.flat)]).reshape(out.shape) for out in outputs]


def kinds(values):
    arrays = [value.detach().numpy() if isinstance(value, torch.Tensor) else value for value in values]
    return [Kind(np.asarray(a).dtype, a.ndim if isinstance(a, np.ndarray) else None) for a in arrays]


class Call:
    """A kernel with its arguments, whose derivatives are calls too."""

    def __init__(self, kernel, threads, inputs, starts):
        self.kernel, self.threads, self.inputs, self.starts = kernel, threads, list(inputs), list(starts)

    def outputs(self, launch=launch):
        outputs = [start.clone() for start in self.starts]
        launch(self.kernel, self.threads, *self.inputs, *outputs)
        return outputs

    def derivative(self, mode, wrt):
        arguments = [*self.inputs, *self.starts]
        sizes = tuple(tuple(each.shape) if torch.is_tensor(each) else None for each in arguments)
        launch = Launch(sizes, (1,), (self.threads,))
        made = mode(self.kernel, Request(tuple(kinds(arguments)), len(self.inputs), tuple(wrt)), [launch])
        scratch = [
            torch.from_numpy(np.zeros(made.shape(each, launch, [128] * len(made.growing)), each.dtype))
            for each in made.buffers
            if each.like is None
        ]
        return made, scratch

    def jvp(self, tangents):
        """`tangents` is by position, also for starting values. The outputs come before their tangents."""
        count = len(self.inputs)
        made, scratch = self.derivative(forward_mode, [k for k in tangents if k < count])
        given = [tangents.get(k, torch.zeros_like(self.inputs[k])) for k in made.wrt]
        floats = [(k, start) for k, start in enumerate(self.starts, count) if start.is_floating_point()]
        starts = [tangents.get(k, torch.zeros_like(start)) for k, start in floats]
        return Call(made.kernel, self.threads, self.inputs + given, self.starts + starts + scratch)

    def backward(self, grads, wrt):
        """The gradient of argument `k` is output `call.made.wrt.index(k)`."""
        made, scratch = self.derivative(reverse_mode, wrt)
        sources = {
            "zeros": [torch.zeros_like(each) if torch.is_tensor(each) else None for each in self.inputs],
            "gradient": [*self.inputs, *grads],
            "output": [*self.inputs, *self.starts],
        }
        starts = [sources[each.start][each.like].detach() for each in made.buffers if each.like is not None]
        call = Call(made.kernel, self.threads, self.inputs + list(grads), starts + scratch)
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
    values = reference(call.kernel, call.threads, arguments[:inputs], arguments[inputs:])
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
