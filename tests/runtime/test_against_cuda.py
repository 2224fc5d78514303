"""Probes through NVIDIA's compiler and the CPU engine, which must agree on what compiles and on its type.

In a probe, each one-letter name is an argument of the type below. A warning counts as not compiling.
"""

import cmath
import math
import random
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda, types

from labkit.base.numba_internals import compiler
from labkit.inspecting import compiler_available
from labkit.runtime.cpu.builtins import BUILTINS
from labkit.runtime.cpu.complaints import Complaint
from labkit.runtime.cpu.inference import Typing
from labkit.runtime.cpu.lowering import lower
from labkit.runtime.cpu.target import target
from labkit.runtime.cpu.unit import CompilationUnit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not compiler_available(), reason="needs NVIDIA's compiler"),
]

SCALARS = {
    **{"h": types.float16, "f": types.float32, "d": types.float64, "b": types.boolean},
    **{"c": types.int8, "s": types.int16, "i": types.int32, "l": types.int64},
    **{"w": types.uint8, "u": types.uint32, "q": types.uint64},
}
ARGUMENTS = {
    **SCALARS,
    **{"z": types.complex64, "a": types.float32[::1], "m": types.float64[:, ::1]},
    **{"k": types.int32[::1], "n": types.uint64[::1], "g": types.float16[::1]},
}

CHOSEN = """
    (w + w) // 2; f * 0.5; f * i; h + h; h + c; h * 2; h // h; h ** 2; -h; h < f; h if b else 0; int(h)
    int(b); float(h); float(b); types.float16(d); np.float16(l); g[0] * g[1]; cuda.fp16.hfma(h, f, 1)
    cuda.fp16.hgt(h, h); max(f, 0); max(h, h); min(l, q); min(f, d, i); max((f, f)); round(f); round(f, 2)
    divmod(f, i); w << w; q >> c; math.floor(i); math.pow(f, i); math.pow(f, 2); math.log(f, 2); math.modf(f)
    math.frexp(d); math.ldexp(f, l); math.remainder(f, f); math.gcd(l, l); math.factorial(l); math.cbrt(f)
    math.exp(z); cmath.exp(z); abs(z); np.exp(f); np.sin(f); np.floor(f); np.sign(f); np.sqrt(d); np.log(d)
    np.minimum(f, f); np.dot(a, a); np.round(f); np.isclose(f, f); np.zeros(3)[0]; (a + a)[0]
    random.random(); hash(l); a.sum(); a.max(); sum(a); a.view(np.int32)[0]; f.view(np.int32); m.T[0, 1]
    m.reshape(-1)[0]; a.flat[1]; a[f]; a[0, 0]; a[::2].size; cuda.threadIdx.x; cuda.threadIdx[0]
    cuda.grid(2); cuda.gridsize(1); cuda.grid(4); cuda.laneid; cuda.warpsize; cuda.syncthreads_count(i)
    cuda.syncthreads_or(b); cuda.syncwarp(l); cuda.activemask(); cuda.lanemask_lt(); cuda.shfl_sync(-1, u, 0)
    cuda.shfl_up_sync(l, f, i); cuda.shfl_xor_sync(-1, h, 1); cuda.ballot_sync(-1, b); cuda.all_sync(-1, f)
    cuda.match_any_sync(-1, u); cuda.match_all_sync(-1, d); l.bit_count(); cuda.selp(b, f, d)
    cuda.selp(b, l, 0); cuda.selp(i, f, f); cuda.float32x2(f, l).y; cuda.ldcg(a, i)
    cuda.atomic.add(a, (0,), 1); cuda.atomic.add(a, idx=0, val=1); cuda.atomic.add(m, 0, 1)
    cuda.atomic.add(a[0], 1); cuda.atomic.max(m, (i, l), f); cuda.atomic.add(g, 0, h)
    cuda.atomic.exch(a, 0, 1); cuda.atomic.inc(k, 0, 1); cuda.atomic.dec(n, 0, 1)
    cuda.atomic.cas(k, 0, 1, 2); cuda.atomic.compare_and_swap(k, 0, 1); cuda.atomic.ad
    cuda.local.array(l, np.float32)[0]; cuda.local.array((2, 3), a.dtype)[0, 0]
    cuda.local.array(0, np.int8)[0]; cuda.shared.array(SIZE + 1, np.int8)[0]
    cuda.shared.array((SIZE, 2), types.float16)[0, 0]; f ** 2; l ** c; m.ravel()[0]; h.view(np.uint16)
    f.view(np.int64)
    h and h; min(b, s, w); max(l, b); min(f, b); max(b, b)
"""
BINARY = "+ - * / // % ** << >> & | ^ < == and"
FUNCTIONS = {
    1: "abs int float round bool - ~ types.int8 types.uint32 types.float32 cuda.popc cuda.clz cuda.brev "
    "cuda.ffs cuda.cbrt math.exp math.sqrt math.floor math.tanh math.erf math.isnan math.degrees "
    "math.modf math.frexp",
    2: "min max pow divmod math.pow math.atan2 math.hypot math.fmod math.copysign math.nextafter math.ldexp",
    3: "min cuda.fma cuda.selp",
}


def random_probe(rng, depth):
    if not depth:
        return rng.choice([*SCALARS, "f", "l", "2", "0.5"])
    parts = [random_probe(rng, depth - 1), random_probe(rng, 0), random_probe(rng, 0)]
    if (count := rng.choice([0, 0, 1, 1, 2, 3])) == 0:
        form = rng.choice([*(f"({{}} {operator} {{}})" for operator in BINARY.split()), "({} if b else {})"])
        return form.format(*rng.sample(parts[:2], 2))
    return f"{rng.choice(FUNCTIONS[count].split())}({', '.join(parts[:count])})"


@pytest.fixture(autouse=True)
def _an_a100(monkeypatch):
    # Compiling one of its own helpers, numba-cuda asks the GPU for its generation.
    from numba.cuda import dispatcher

    monkeypatch.setattr(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(8, 0)))


def for_cuda(function, args):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return types.unliteral(cuda.compile_ptx(function, args, device=True, cc=(8, 0))[1])
    except Exception:  # It refuses with anything from a KeyError to an nvvmError.
        return None


def for_cpu(function, args):
    unit = CompilationUnit(target(), recording=False)
    try:
        with compiler.compiling(), compiler.generating(unit.context, unit):
            lower(unit, typed := Typing().typed(function, function, args))
    except Complaint:
        return None
    return None if unit.facts.rejections else types.unliteral(typed.result)


def outcomes(probes):
    """For each probe, its type on a GPU and on the CPU, or None where it does not compile."""
    found = {}
    for probe in probes:
        names = [name for name in ARGUMENTS if re.search(rf"(?<![\w.]){name}\b", probe)]
        namespace = {"cuda": cuda, "math": math, "cmath": cmath, "np": np, "random": random, "types": types}
        function = eval(f"lambda {', '.join(names)}: {probe}", {**namespace, "SIZE": 4, "__name__": __name__})
        args = tuple(ARGUMENTS[name] for name in names)
        found[probe] = for_cuda(function, args), for_cpu(function, args)
    return found


def assert_agreement(probes, least_compiling):
    found = outcomes(probes)
    assert {probe: pair for probe, pair in found.items() if pair[0] != pair[1]} == {}
    assert sum(on_gpu is not None for on_gpu, _ in found.values()) >= least_compiling * len(found)


def test_chosen_probes():
    assert_agreement([probe.strip() for probe in re.split(r"[;\n]", CHOSEN) if probe.strip()], 0.6)


def test_seeded_probes():
    rng = random.Random(0)
    assert_agreement([random_probe(rng, rng.choice([1, 1, 2])) for _ in range(100)], 0.6)


def test_every_libdevice_signature():
    from numba.cuda.libdevicefuncs import create_signature, functions

    ours = [path for path in BUILTINS if path.startswith("cuda.libdevice.")]
    assert len(ours) > 200
    for path in ours:
        theirs = create_signature(*functions["__nv_" + path.rpartition(".")[2]])
        signature = BUILTINS[path](*theirs.args)
        assert (signature.return_type, signature.args) == (theirs.return_type, theirs.args), path
