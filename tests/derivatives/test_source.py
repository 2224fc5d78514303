"""What is generated, and what is refused."""

import importlib
import linecache
import math

import numpy as np
import pytest
import torch
from numba import njit

from labkit import derivatives
from labkit.derivatives import Kind, Launch, Request
from labkit.derivatives.rules import _SLOPES
from labkit.inspecting import compile_report, compiler_available
from tests.derivatives import kernels
from tests.derivatives.plain_python import Call
from tests.derivatives.random_kernels import defined

VECTOR, MATRIX = (Kind(np.dtype(np.float32), ndim) for ndim in (1, 2))


def kernel_of(body, before=""):
    lines = "".join(f"    {line}\n" for line in ["i = cuda.grid(1)", *body.split("\n")])
    header = "import math\nimport numpy as np\nfrom numba import cuda, njit\n"
    return defined(f"{header}{before}\n@cuda.jit\ndef kernel(x, w, out):\n{lines}")


def _asking(mode):
    def derivative(kernel, inputs, outputs, wrt, blocks=(4,), threads=(32,), shared_bytes=0):
        kinds = (*inputs, *outputs)
        launch = Launch(tuple((100,) * kind.ndim for kind in kinds), blocks, threads, shared_bytes)
        return mode(kernel, Request(kinds, len(inputs), tuple(wrt)), [launch])

    return derivative


forward_mode, reverse_mode = _asking(derivatives.forward_mode), _asking(derivatives.reverse_mode)


def backward_of(body, before="", wrt=(0, 1), out=VECTOR, **launch):
    return reverse_mode(kernel_of(body, before), [VECTOR, VECTOR], [out], wrt, **launch)


def test_only_the_gradients_that_are_needed():
    source = backward_of("a = math.exp(x[i])\nb = math.sin(w[i])\nout[i] = a + b", wrt=[1]).kernel.source
    assert "grad_w" in source and "grad_b" in source and "grad_x" not in source and "exp" not in source


def test_a_sum_needs_no_checkpoints_and_a_running_product_saves_only_itself():
    loop = "total = p = x[i]\nfor k in range(w.size):\n    total += p * w[k]\n{}out[i] = total"
    assert "local" not in backward_of(loop.format("")).kernel.source
    source = backward_of(loop.format("    p *= w[k]\n")).kernel.source
    assert "saved_p = cuda.local.array(32, np.float32)" in source and "saved_total" not in source


def test_a_shared_array_keeps_its_name():
    body = "t, tile = cuda.threadIdx.x, cuda.shared.array(32, x.dtype)\ntile[t] = x[i]\nout[i] = tile[t]"
    assert "grad_tile = cuda.shared.array(32, np.float32)" in backward_of(body).kernel.source


def test_the_source_runs_when_pasted():
    made = reverse_mode(kernels.compositing, [MATRIX], [VECTOR], [0])
    x, pasted = torch.rand(3, 4), defined(made.kernel.source, "compositing_backward")
    found = [Call(each, 3, [x, x[:, 0]], [0 * x]).outputs()[0] for each in (pasted, made.kernel)]
    assert found[0].any() and torch.equal(*found)
    # Its test for a zero gradient must not hide that gradient's tangent.
    again = forward_mode(pasted, [MATRIX, VECTOR], [MATRIX], [0, 1]).kernel.source
    assert "if nonzero(grad_through_after) or nonzero(d_grad_through_after):" in again


@pytest.mark.parametrize(
    ("body", "proved"),
    [
        ("out[i, 0] = x[i]\nout[i, 1] = w[i]", True),
        ("if x[i] > 0:\n    out[i, 0] = x[i]\nelse:\n    out[i, 0] = w[i]", True),
        ("r, c = divmod(i, x.size)\nout[r, c] = x[c]", True),
        ("r, c = cuda.grid(2)\nfor k in range(w.size):\n    out[r * w.size + k, c] = x[c]", True),
        ("for k in range(i, x.size, cuda.gridsize(1)):\n    out[k, 0] = x[k]", True),
        ("out[i, 0] += x[i]\ncuda.atomic.add(out, (0, 1), w[i])", True),
        ("for k in range(cuda.threadIdx.x, x.size, 32):\n    out[cuda.blockIdx.x, k] = x[k]", True),
        ("for k in range(cuda.threadIdx.x, x.size, 16):\n    out[cuda.blockIdx.x, k] = x[k]", False),
        ("out[0, 0] = x[0]", False),
        ("out[cuda.threadIdx.x, 0] = x[0]", False),
        ("out[i // 2, 0] = x[i // 2]", False),
        ("out[i, 0] = x[cuda.threadIdx.y]", False),
        ("i = min(i, 3)\nout[i, 0] = x[i]", False),
        ("out[i, 0] = x[i]\nout[i, -2] = w[i]", False),
        ("for k in range(3):\n    out[i, 0] = x[k]", False),
        ("for k in range(-2, 2):\n    out[i, k] = x[k]", False),
        ("for k in range(i, x.size):\n    out[k, 0] = x[k]", False),
        ("for k in range(3):\n    out[i * 2 + k, 0] = x[k]", False),
    ],
)
def test_a_copy_of_the_gradient_unless_each_element_is_surely_stored_once(body, proved):
    assert len(backward_of(body, out=MATRIX).buffers) == (2 if proved else 3)


@pytest.mark.parametrize(
    ("body", "reason", "line"),
    [
        ("k = int(cuda.atomic.add(out, 0, 1))\nout[k] = x[i]", "order of the threads", 0),
        ("r = x[:]\nfor k in range(3):\n    out[i] += r[0]\n    r = r[1:]", "keeps taking views", 3),
        ("if 0 < i < x.size:\n    out[i] = out[i - 1] * x[i]", "Put a barrier between them", 1),
        ("s = cuda.shared.array(32, x.dtype)\ns[i] = x[i]\nout[i] = s[0]", "Put a barrier between them", 2),
    ],
)
def test_no_backward_where_it_cannot_be_sure(body, reason, line):
    with pytest.raises(NotImplementedError, match="register_backward") as refusal:
        backward_of(body)
    assert reason in str(refusal.value) and "In kernel, line " in str(refusal.value)
    assert str(refusal.value).endswith(body.split("\n")[line].strip())
    forward_mode(kernel_of(body), [VECTOR, VECTOR], [VECTOR], [0, 1])


HIDDEN = "exec('hidden = cuda.jit(device=True)(lambda *values: values[0])')"


@pytest.mark.parametrize("mode", [forward_mode, reverse_mode], ids=["forward", "reverse"])
@pytest.mark.parametrize(
    ("body", "before", "reason"),
    [
        ("cuda.atomic.max(out, 0, x[i])", "", "depends on the other threads"),
        ("out[i] = cuda.atomic.add(out, 0, x[i])", "", "order of the threads"),
        ("out[i] = x.view(np.float64)[i]", "", "it knows no derivative for"),
        ("out[i] = (x[i] * 1j).imag", "", "no derivative for"),
        ("out[i] = abs(x[i] + 1j)", "", "takes complex numbers"),
        ("out[i] = x[i] if random.random() < 0.5 else 0", "import random", "other random numbers"),
        ("np.sin(x, out)", "", "what `np.sin` does with the array `out`"),
        ("out[i] = hidden(x[i])", HIDDEN, "its source could not be read"),
        ("hidden(out, x[i])", HIDDEN, "what `function` does with the array `out`"),
        ("out[i] = f(x[i])", "f = cuda.jit(device=True)(lambda v: v if v < 1 else f(v / 2))", "calls itself"),
        ("row = x if i else TABLE\nout[i] = row[0]", "TABLE = np.ones(3, 'f4')", "global array `TABLE`"),
    ],
)
def test_no_derivative_at_all(mode, body, before, reason):
    with pytest.raises(NotImplementedError, match="In .*, line") as refusal:
        mode(kernel_of(body, before), [VECTOR, VECTOR], [VECTOR], [0, 1])
    assert reason in str(refusal.value)


def test_a_function_with_no_source_may_choose_an_index():
    assert "grad_w" in backward_of("out[i] = w[int(hidden(x[i]))]", HIDDEN).kernel.source


def test_a_file_that_was_edited_after_its_import_is_refused(tmp_path, monkeypatch):
    source = "from numba import cuda\n@cuda.jit\ndef kernel(x, out):\n    out[0] = x[0] * 2\n"
    (tmp_path / "edited_kernel.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    kernel = importlib.import_module("edited_kernel").kernel
    forward_mode(kernel, [VECTOR], [VECTOR], [0])
    (tmp_path / "edited_kernel.py").write_text(source.replace("* 2", "/ 2 "))
    linecache.checkcache()
    with pytest.raises(NotImplementedError, match="if its file has changed"):
        forward_mode(kernel, [VECTOR], [Kind(np.dtype(np.float64), 1)], [0])


@pytest.mark.slow
def test_a_declared_signature_converts_its_values():
    kernel = kernel_of("out[i] = whole(x[i]) * w[i]")
    kernel.py_func.__globals__["whole"] = njit("int32(float32)")(lambda value: value)
    call = Call(kernel, 1, [torch.tensor([2.5])] * 2, [torch.zeros(1)])
    assert call.backward([torch.ones(1)], [0, 1]).outputs() == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2])
def test_cubins_with_no_float64_where_the_source_has_none(order):
    if not compiler_available():
        pytest.skip("needs NVIDIA's compiler")
    # NVIDIA's own sin, cos and tan use float64 for huge arguments, and so does numba's float ** int.
    names = [name for name, slopes in _SLOPES.items() if len(slopes) == 1 and hasattr(math, name)]
    terms = [f"math.{name}(a)" for name in names if name not in ("sin", "cos", "tan", "cbrt")]
    terms += ["a ** b", "math.hypot(a, b)", "math.atan2(a, b)", "abs(a)", "a % b"]
    body = f"""
h = cuda.local.array(2, x.dtype)
h[0], h[1], a = x[i], w.flat[i], x[0]
for k in range(x.size):
    a = max(a * h[k & 1], x[k])
b = h[1]
out[i // 2] = {" + ".join(terms) if order == 1 else "math.sqrt(a) * math.lgamma(b)"}"""
    x = torch.rand(4)
    call = Call(kernel_of(body), 4, [x, x.view(2, 2)], [x]).backward([x], [0, 1])
    call = call if order == 1 else call.jvp({0: x})
    report = compile_report(call.kernel, [*call.inputs, *call.starts], (8, 0))
    assert report.cubin_bytes > 0 and report.float64_instructions == 0
