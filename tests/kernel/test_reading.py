"""However a kernel reaches a constant, a helper or an array, every part of the kit sees the same thing."""

import linecache
import random
from types import ModuleType

import numpy as np
import pytest
import torch
from numba import cuda
from torch.func import grad, vmap

import labkit
from labkit.kernel import read

pytestmark = pytest.mark.slow

HEAD = """
from collections import namedtuple
import numpy as np
from numba import cuda, njit
from numba.extending import register_jitable
Pair = namedtuple("Pair", "first second")
"""
# How to set it, and how the kernel names it.
CONSTANTS = [
    ("SCALE = {}", "SCALE"),
    ("config.SCALE = {}", "config.SCALE"),
    ("config.inner.SCALE = {}", "config.inner.SCALE"),
    ("SCALES = (1.0, {})", "SCALES[1]"),
    ("config.PAIR = Pair({}, 1.0)", "config.PAIR.first"),
    ("TABLE[1] = {}", "TABLE[1]"),
    ("set_enclosed({})", "enclosed()"),
]
DECORATORS = [
    "@cuda.jit(device=True)",
    '@cuda.jit(device=True, inline="always")',
    "@njit",
    "@register_jitable",
]
HOMES = [("", "{}"), ("config.{0} = {0}", "config.{}"), ("{0}s = ({0},)", "{}s[0]")]
# Each runs BODY with `b` a view of row 1 of `a`.
VIEWS = [
    "b = a[1]\nBODY",
    "b = (a, a)[1][1, :]\nBODY",
    "b = Pair(a[1:], 2).first[0]\nBODY",
    "for b in a[1:]:\n    BODY",
    "b = a.T[:, 1]\nBODY",
    "b = second_row((0, a))\nBODY",
]
WRITES = ["b[0] = v", "b[0] += v", "cuda.atomic.add(b, 0, v)", "b[:1] = v"]
PARTS = """
TABLE = np.zeros(2)

def enclose():
    value = 0.0

    @cuda.jit(device=True)
    def get():
        return value

    def put(new):
        nonlocal value
        value = new

    return get, put

enclosed, set_enclosed = enclose()

@cuda.jit(device=True, inline="always")
def second_row(pair):
    return pair[1][1]
"""


def indented(text):
    return "\n".join(f"    {line}" for line in text.splitlines())


def hidden_kernels(seed):
    """A namespace with `good` and `bad`, which store SCALE * x[1, 0] ** 2 in `out` and in `x`."""
    choose = random.Random(seed).choice
    setter, constant = CONSTANTS[seed % len(CONSTANTS)]
    source, call = HEAD + PARTS, f"{constant} * t * t"
    for name in ("inner", "outer"):
        home, path = choose(HOMES)
        source += f"\n{choose(DECORATORS)}\ndef {name}(t):\n    return {call}\n{home.format(name)}\n"
        call = f"{path.format(name)}(t)"
    store = VIEWS[seed % len(VIEWS)].replace("BODY", choose(WRITES))
    for name, target in ("good", "out"), ("bad", "x"):
        body = f"t = x[cuda.grid(1) + 1, 0]\nv = {call}\na = {target}\n{store}"
        source += f"\n@cuda.jit\ndef {name}(x, out):\n{indented(body)}\n"
    config = ModuleType("config")
    config.inner = ModuleType("config.inner")
    namespace, cell = {"__name__": "hidden", "config": config}, f"<cell {seed}>"
    linecache.cache[cell] = len(source), None, source.splitlines(keepends=True), cell
    exec(compile(source, cell, "exec"), namespace)
    return namespace, lambda value: exec(setter.format(value), namespace)


@pytest.mark.parametrize("seed", range(7))
def test_value_gradient_vmap_trace_and_guard_agree(seed):
    namespace, set_scale = hidden_kernels(seed)
    good, bad = (
        labkit.op(outputs=torch.zeros_like, grid=lambda x: (1, 1))(namespace[n]) for n in ("good", "bad")
    )
    x = torch.tensor([[1.0], [3.0]], dtype=torch.float64, requires_grad=True)
    set_scale(2.0)
    early = good(x)
    set_scale(5.0)
    assert early[1, 0] == 18 and torch.autograd.grad(early.sum(), x)[0][1, 0] == 12
    assert vmap(good)(x[None])[0, 1, 0] == 45 and grad(lambda x: good(x).sum())(x)[1, 0] == 30
    plan = good.plan(x)
    assert labkit.trace(plan.kernel, 1, 1, *plan.args).arrays["out"][1, 0] == 45
    with pytest.raises(ValueError, match="writes to its input `x`"):
        bad(x)


SCALE = 2.0


@cuda.jit
def scale(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = SCALE * x[i]


def test_a_launch_keeps_its_first_values_for_every_type(monkeypatch):
    kernel, outs = cuda.jit(scale.py_func), [np.zeros(1), np.zeros(1, np.float32)]
    labkit.launch(kernel, 1, 1, np.ones(1), outs[0])
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    labkit.launch(kernel, 1, 1, np.ones(1), outs[1])
    assert outs == [2, 2]


def test_equal_readings_are_one_and_others_differ(monkeypatch):
    before = read(scale)
    monkeypatch.setitem(globals(), "SCALE", float("2"))
    assert read(scale) is before
    for value in (2, np.float32(2), 2.5, (2.0,), np.array(2.0)):
        monkeypatch.setitem(globals(), "SCALE", value)
        assert read(scale).fingerprint != before.fingerprint


def test_a_registered_backward_sees_what_its_forward_saw(monkeypatch):
    forward, backward = (labkit.op(outputs=torch.empty_like)(scale) for _ in range(2))
    forward.register_backward(lambda inputs, outputs, grads: backward(grads[0]))
    x = torch.ones(1, requires_grad=True)
    y = forward(x)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert torch.autograd.grad(y, x) == (2,) and backward(x) == 5


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_model_follows_a_constant(monkeypatch, backend):
    torch.compiler.reset()
    times = labkit.op(outputs=torch.empty_like)(scale)
    compiled, x = (
        torch.compile(lambda x: times(x), fullgraph=True, backend=backend),
        torch.ones(1, requires_grad=True),
    )
    early = compiled(x)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    late = compiled(x)
    assert [(y.item(), torch.autograd.grad(y, x)[0].item()) for y in (early, late)] == [(2, 2), (5, 5)]


def test_an_overload_is_followed(monkeypatch):
    from numba.extending import overload

    def place(out): ...

    @overload(place)
    def _(out):
        def store(out):
            out[cuda.blockIdx.z] = SCALE

        return store

    @labkit.op(outputs=torch.zeros_like, grid=lambda x: (1, 1))
    @cuda.jit
    def mark(x, out):
        place(out)

    assert mark(torch.ones(2)).tolist() == [2, 0]
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert vmap(mark)(torch.ones(2, 2)).tolist() == [[5, 0]] * 2
    with pytest.raises(ValueError, match="writes to its input `x`"):
        labkit.op(outputs=torch.zeros_like)(cuda.jit(lambda x, out: place(x)))(torch.ones(2))
