import linecache
import math

import numpy as np
import pytest
import torch
from numba import cuda, float32

import labkit
from labkit.inspecting import compiling, ptx
from labkit.inspecting.compiling import compile_report, compiler_available


@pytest.fixture
def compiler():
    if not compiler_available():
        pytest.skip("NVIDIA's compiler is not installed")


@cuda.jit
def scale(x, factor, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] * factor


def pair(dtype=torch.float32):
    return torch.ones(8, dtype=dtype), torch.empty(8, dtype=dtype)


def test_a_python_float_brings_float64_and_a_numpy_float32_does_not(compiler):
    x, out = pair()
    clean, wide = compile_report(scale, (x, np.float32(2), out)), compile_report(scale, (x, 2.0, out))
    assert (clean.loads, clean.stores, clean.atomics, clean.float64) == ({4: 1}, {4: 1}, {}, ())
    assert 4 <= clean.registers <= 32 and clean.spill_bytes == 0 and clean.cubin_bytes > 1000
    assert [(at.function, at.source) for at in wide.float64] == [("scale", "out[i] = x[i] * factor")]
    assert "out[i] = x[i] * factor" in repr(wide)


@pytest.mark.parametrize(("dtype", "width", "cc"), [(torch.int16, 2, (7, 5)), (torch.complex128, 16, (9, 0))])
def test_widths_follow_the_element_and_the_target_follows_cc(compiler, dtype, width, cc):
    @cuda.jit
    def copy(x, out):
        out[cuda.grid(1)] = x[cuda.grid(1)]

    report = compile_report(copy, pair(dtype), cc)
    assert sum(size * count for size, count in report.loads.items()) == width
    assert f".target sm_{cc[0]}{cc[1]}" in report.ptx and not report.float64


def test_float64_is_placed_in_device_functions_from_other_notebook_cells(compiler):
    cells = {
        "<cell 1>": '@cuda.jit(device=True, inline="always")\ndef half(v):\n    return v * 0.3\n',
        "<cell 2>": "@cuda.jit(device=True)\ndef shift(v):\n    return v + 0.1\n",
        "<cell 3>": "@cuda.jit\ndef kernel(x, out):\n    out[0] = half(x[0])\n    out[1] = shift(x[1])\n",
    }
    namespace = {"cuda": cuda, "__name__": "__main__"}
    for name, source in cells.items():
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        exec(compile(source, name, "exec"), namespace)
    found = {(at.function, at.line, at.source) for at in compile_report(namespace["kernel"], pair()).float64}
    assert {("half", 3, "return v * 0.3"), ("shift", 3, "return v + 0.1")} <= found
    assert not namespace["shift"].overloads


def test_fastmath_atomics_shared_memory_and_the_stack_are_reported(compiler):
    def body(x, out):
        tile, private = cuda.shared.array(32, float32), cuda.local.array(100, float32)
        private[cuda.threadIdx.x] = tile[cuda.threadIdx.x] = math.sin(x[0])
        cuda.syncthreads()
        cuda.atomic.add(out, 0, tile[0] + private[cuda.blockIdx.x])

    fast, exact = (compile_report(cuda.jit(fastmath=on)(body), pair()) for on in (True, False))
    assert "sin.approx" in fast.ptx and "sin.approx" not in exact.ptx
    assert (fast.atomics, fast.stores, fast.shared_bytes, fast.stack_bytes) == ({4: 1}, {}, 128, 400)


@pytest.mark.filterwarnings("ignore:Could not find source")
def test_spills_are_reported(compiler):
    loads = "".join(f"    v{k} = x[{k}]\n" for k in range(40))
    stores = "".join(f"    x[{k}] = v{39 - k}\n" for k in range(40))
    namespace = {"__name__": "__main__"}
    exec(f"def hungry(x):\n{loads}    x[cuda.grid(1)] = 0\n{stores}", namespace | {"cuda": cuda}, namespace)
    squeezed = cuda.jit(launch_bounds=(1024, 2))(namespace["hungry"])
    report = compile_report(squeezed, [torch.ones(64, dtype=torch.float64)])
    assert report.registers <= 32 and report.spill_bytes > 0


def test_a_kernel_that_does_not_compile_raises_numbas_error(compiler):
    @cuda.jit
    def broken(x, out):
        out[0] = x.no_such_attribute

    with pytest.raises(Exception, match="no_such_attribute"):
        compile_report(broken, pair())


def test_layouts_are_typed_as_a_launch_types_them():
    table = np.zeros((4, 6), np.float32)
    views = [table, table.T, table[:, ::2], np.broadcast_to(table[0], (4, 6))]
    assert [compiling._numba_type(view).layout for view in views] == ["C", "F", "A", "A"]


def test_ptx_widths_and_address_spaces():
    text = """
    .loc 1 7 1
    ld.param.u64 %rd1, [p];
    ld.global.nc.v4.f32 {%f1, %f2, %f3, %f4}, [%rd1];
    @%p1 ld.global.u16 %rs1, [%rd1];
    ld.f64 %fd1, [%rd1];
    ld.shared::cta.f32 %f1, [%r1];
    .loc 1 0 1
    mul.f64 %fd2, %fd1, %fd1;
    red.global.add.noftz.f16x2 [%rd1], %r1;
    .file 1 "a.py"
    """
    code = list(ptx.instructions(text))
    assert ptx.global_widths(code, "ld") == {2: 1, 8: 1, 16: 1}
    assert ptx.global_widths(code, "red") == {4: 1}
    assert [(i.file, i.line) for i in code if i.is_float64] == [("a.py", 7)]


@pytest.mark.slow
def test_inspection_has_both_halves(compiler):
    x, out = pair()
    report = labkit.inspect_kernel(scale, 1, 32, x, 2.0, out, cc=(9, 0))
    assert report.sectors.total().sectors == 2 and "sm_90" in report.ptx
    assert "registers" in repr(report) and "not measured on a GPU" in report._repr_html_()


@pytest.mark.slow
def test_a_launch_too_large_to_trace_still_gives_the_compilers_facts(compiler):
    x, out = pair()
    report = labkit.inspect_kernel(scale, 10**6, 64, x, 2.0, out, shared_bytes=40_000)
    assert not report.trace and not report.sectors and report.compiled.registers > 0
    assert (report.occupancy.blocks, report.occupancy.limited_by) == (4, ("shared memory",))
    assert repr(report).count("at most 65,536 threads") == 1 and "occupancy 12%" in repr(report)


@pytest.mark.slow
def test_a_misspelt_name_leads_the_error(compiler):
    @cuda.jit
    def broken(x, out):
        out[0] = x.sise

    with pytest.raises(Exception, match=r"(?s)^.{0,80}sise.*out\[0\] = x.sise"):
        labkit.inspect_kernel(broken, 1, 1, *pair())


@pytest.mark.slow
def test_without_a_compiler_the_tracer_half_works_and_the_rest_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(compiling, "compiler_fault", lambda: "no libnvvm")
    x, out = pair()
    report = labkit.inspect_kernel(scale, 1, 32, x, 2.0, out)
    assert report.sectors.total().sectors == 2 and not report.compiled
    assert 'pip install "numba-cuda[cu13]"' in repr(report)
    with pytest.raises(AttributeError, match="pip install"):
        _ = report.ptx
    with pytest.raises(RuntimeError, match="pip install.*no libnvvm"):
        compile_report(scale, (x, 2.0, out))


@pytest.mark.slow
def test_an_ops_inspection_says_what_became_of_each_line_on_the_cpu(monkeypatch):
    monkeypatch.setattr(compiling, "compiler_fault", lambda: "no libnvvm")

    @labkit.op(outputs=lambda x, at: torch.empty(len(at)), grid=lambda x, at: (1, len(at)))
    @cuda.jit
    def pick(x, at, out):
        i = cuda.grid(1)
        where = at[i]
        value = x[where]
        if value < 0:
            print(value)
        out[i] = value

    report = labkit.inspect_kernel(pick, torch.ones(8), torch.arange(32) % 8)
    assert report.trace.ok and {(site.source, *rest) for site, *rest in report.vectors.accesses} == {
        ("where = at[i]", "load", "contiguous"),
        ("value = x[where]", "load", "gathered"),
        ("out[i] = value", "store", "contiguous"),
    }
    assert {site.source for site, _ in report.vectors.lane_by_lane} == {"print(value)"}
    assert "gathered load" in repr(report) and "lane by lane (" in repr(report)
    alone = labkit.inspect_kernel(pick, torch.ones(8), torch.tensor([0])).vectors
    assert alone.refusal and "thread by thread" in repr(alone)


def test_cc_is_validated():
    with pytest.raises(TypeError, match="cc must be a pair"):
        labkit.inspect_kernel(scale, 1, 1, *pair(), 2.0, cc=80)


@pytest.mark.slow
def test_true_float16_arithmetic_links(compiler):
    @cuda.jit
    def square(x, out):
        i = cuda.grid(1)
        out[i] = x[i] * x[i]

    report = compile_report(square, pair(torch.float16))
    assert set(report.loads) == set(report.stores) == {2} and report.cubin_bytes > 0 and not report.float64
