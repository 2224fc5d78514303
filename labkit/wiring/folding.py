"""Folding a batch into a kernel's grid: a one-sample kernel in, an ordinary `@cuda.jit` kernel out.

For `lookup(table, x, out)` under one vmap, the result reads as follows, less a prefix on the new names:

    def lookup_batched(sizes, table, x, out):
        b0 = sample()
        if b0 < sizes[0]:
            lookup(table[min(b0, table.shape[0] - 1)], x[min(b0, x.shape[0] - 1)], out[min(b0, ...)])

An array that the samples share has a leading axis of size 1, which is what the `min` is for.
"""

import functools
import inspect
import linecache
import zlib
from typing import Any

from numba import cuda

from labkit.wiring.copying import KERNEL_OPTIONS, options_of
from labkit.wiring.redirecting import seeing_one_sample
from labkit.wiring.sample_grid import Layout, stand_ins
from labkit.wiring.zero_d import first_as_array


@functools.cache
def batched_kernel(kernel: Any, layout: Layout, levels: int, ranks: tuple[int | None, ...]) -> Any:
    """`kernel` for `levels` nested vmaps. `ranks` has each array's number of axes, and None for a number."""
    function = kernel.py_func
    names = inspect.getfullargspec(function).args
    names = [*names, *(f"labkit_argument{k}" for k in range(len(names), len(ranks)))][: len(ranks)]
    arguments = []
    for name, rank in zip(names, ranks, strict=True):
        index = [f"labkit_min(labkit_b{level}, {name}.shape[{level}] - 1)" for level in range(levels)]
        if rank is None:
            arguments.append(name)
        elif rank == levels:  # Indexing every axis would give a number, not a 0-d array.
            arguments.append(f"labkit_zero_d({name}[{', '.join(index)}:])")
        else:
            arguments.append(f"{name}[{', '.join(index)}]")
    lines = [
        f"def batched(labkit_sizes, {', '.join(names)}):",
        "    labkit_b0 = labkit_sample()",
        *(
            f"    labkit_b0, labkit_b{level} = labkit_divmod(labkit_b0, labkit_sizes[{level}])"
            for level in range(levels - 1, 0, -1)
        ),
        "    if labkit_b0 < labkit_sizes[0]:",
        f"        labkit_kernel({', '.join(arguments)})",
    ]
    source = "\n".join(lines)
    namespace = {
        "__name__": function.__module__,
        "labkit_kernel": seeing_one_sample(kernel, layout),
        "labkit_sample": stand_ins(layout)["sample"],
        # The kernel may have a parameter called `min`.
        "labkit_min": min,
        "labkit_divmod": divmod,
        "labkit_zero_d": first_as_array,
    }
    filename = f"<labkit batched {function.__name__} {zlib.crc32(source.encode()):x}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), namespace)
    batched = namespace["batched"]
    batched.__name__ = batched.__qualname__ = f"{function.__name__}_batched"
    return cuda.jit(**options_of(kernel, KERNEL_OPTIONS))(batched)
