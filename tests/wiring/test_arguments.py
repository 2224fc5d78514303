"""Keywords, defaults, None, tuples and constants, and an op's travels with a model."""

import io
import os
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from numba import cuda
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import labkit
from labkit.inspecting import compile_report, compiler_available

pytestmark = pytest.mark.slow

Line = namedtuple("Line", "slope offset")


@labkit.op(outputs=lambda x, line=None, power=1: torch.empty_like(x))
@cuda.jit
def affine(x, line, power, out):
    i = cuda.grid(1)
    if i < x.size:
        if line is None:
            out[i] = x[i] ** power
        else:
            out[i] = line.slope[i] * x[i] ** power + line.offset


@labkit.op(
    outputs=lambda x, tile=4, dtype=None: torch.empty_like(x),
    grid=lambda x, tile, dtype: (len(x) // tile, tile),
    constants=["tile", "dtype"],
)
@cuda.jit
def reverse_tiles(x, tile, dtype, out):
    staged = cuda.shared.array(tile, dtype)
    staged[cuda.threadIdx.x] = x[cuda.grid(1)]
    cuda.syncthreads()
    out[cuda.grid(1)] = staged[tile - 1 - cuda.threadIdx.x]


def test_keywords_defaults_none_and_tuples():
    x, slopes = torch.rand(3).double(), torch.rand(2, 3).double()
    assert_close((affine(x), affine(power=2, x=x)), (x, x**2))

    def loss(slope):
        return affine(x, Line(slope, 0.5), power=2).square().sum()

    with labkit.count_launches() as launches:
        assert_close(vmap(grad(loss))(slopes), 2 * (slopes * x**2 + 0.5) * x**2)
    assert launches.count == 2


def test_registered_rules_get_the_inputs_as_they_were_given():
    own, x = labkit.op(outputs=affine.outputs)(affine.kernel), torch.ones(3).double()

    @own.register_backward
    def _(inputs, outputs, grads, needs):
        assert needs == (False, (True, False), False) and inputs[1].offset == 0.5
        return None, (7 * grads[0], None), None

    own.register_jvp(lambda inputs, outputs, tangents: 9 * tangents[1].slope)
    assert grad(lambda slope: own(x, Line(slope, 0.5)).sum())(x).tolist() == [7] * 3
    assert jvp(lambda slope: own(x, Line(slope, 0.5)), (x,), (x,))[1].tolist() == [9] * 3


def test_constants_size_a_shared_array():
    x = torch.arange(8.0) + 0.5
    assert_close(reverse_tiles(x, dtype=torch.float32), x.view(2, 4).flip(1).flatten())
    assert_close(vmap(lambda x: reverse_tiles(x, 8, np.int32))(x[None])[0], x.flip(0).floor())
    assert_close(
        jvp(lambda x: reverse_tiles(x, 2, torch.float32), (x,), (x,))[1], x.view(4, 2).flip(1).flatten()
    )


@pytest.mark.skipif(not compiler_available(), reason="needs NVIDIA's compiler")
def test_they_compile_for_a_gpu():
    x = torch.ones(8)
    for plan in affine.plan(x), affine.plan(x, Line(x, 2)), reverse_tiles.plan(x, 8, torch.float32):
        assert compile_report(plan.kernel, plan.args).cubin_bytes


def test_under_torch_compile():
    def model(x):
        return reverse_tiles(affine(x, line=Line(x, 1 / len(x)), power=len(x)), dtype=torch.float32)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(x := torch.rand(8)), model(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x := torch.rand(12)), model(x))


def test_a_default_that_only_captures_a_value_is_no_input():
    capturing = labkit.op(outputs=lambda x, line, power, n=3: x.new_empty(n))(affine.kernel)
    assert capturing(torch.ones(3).double(), None, 2).tolist() == [1] * 3

    @labkit.op(outputs=lambda x, k=2.0, n=3: (x.new_empty(n), x.new_empty(n)), grid=lambda x, k: (1, 3))
    @cuda.jit
    def fill(x, value, first, second):
        first[cuda.grid(1)] = second[cuda.grid(1)] = value

    assert [fill(torch.ones(1))[1].tolist() for _ in range(2)] == [[2] * 3] * 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: affine(x, x=x), "got `x` twice"),
        (lambda x: affine(x, out=x), "got `out` but has no such input"),
        (lambda x: affine(power=2), "got no `x`"),
        (lambda x: affine(x, ("a", 2)), "`line` of op affine must be .* but is a str"),
        (lambda x: reverse_tiles(x, x), "`tile` of op reverse_tiles is a constant, .* but is a Tensor"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake(torch.ones(4))


MODULE = """
import labkit, torch
from numba import cuda

@labkit.op(outputs=lambda x, shift=None, times=2: x.clone(), constants=["times"])
@cuda.jit
def square(x, shift, times, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] += times * x[i] * x[i]

class Model(torch.nn.Module):
    def forward(self, x):
        return square(x) + 1
"""
LOAD = """
import torch
try:
    torch.export.load("exported.pt2")
except RuntimeError:
    print("refused")
import squaring
exported = torch.export.load("exported.pt2").module()
for model in exported, torch.jit.load("traced.pt"), torch.load("whole.pt", weights_only=False):
    x = torch.tensor([3.0], requires_grad=True)
    y = model(x)
    print(y.item(), torch.autograd.grad(y, x)[0].item())
"""


@pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated")
def test_a_saved_model_loads_in_a_new_process_after_an_edit(tmp_path, monkeypatch):
    (tmp_path / "squaring.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    model, x = __import__("squaring").Model(), torch.ones(1)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "exported.pt2")
    torch.jit.trace(model, x).save(tmp_path / "traced.pt")
    torch.save(model, tmp_path / "whole.pt")
    (tmp_path / "squaring.py").write_text(f"# A comment moves each line.\n{MODULE}")
    result = subprocess.run(
        [sys.executable, "-c", LOAD], cwd=tmp_path, capture_output=True, text=True, env=os.environ
    )
    assert result.stdout.splitlines() == ["refused", *["22.0 13.0"] * 3], result.stderr
    assert "labkit.square.import_squaring" in result.stderr


def test_a_graphs_key_tells_what_outputs_makes():
    """torch.compile's own cache knows an op by nothing else."""

    def key_for(dtype):
        op = labkit.op(outputs=lambda x, line, power: x.new_empty(3, dtype=dtype))(affine.kernel)
        return op.definition().key.split()[1:]

    assert key_for(torch.float32) == key_for(torch.float32) != key_for(torch.float64)


def test_numbers_survive_saving():
    class Model(torch.nn.Module):
        def forward(self, x):
            return affine(x, Line(x, np.float32(0.5)), 2)

    x, file = torch.rand(3), io.BytesIO()
    torch.export.save(torch.export.export(Model(), (x,)), file)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), x**3 + 0.5)
