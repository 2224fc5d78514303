"""Folding a batch into a kernel's grid: a one-sample kernel in, an ordinary `@cuda.jit` kernel out.

For `lookup(table, x, out)` under one vmap, the result reads as follows, less a prefix on the new names:

    def lookup_batched(sizes, table, x, out):
        b0 = sample()
        if b0 < sizes[0]:
            lookup(table[min(b0, table.shape[0] - 1)], x[min(b0, x.shape[0] - 1)], out[min(b0, ...)])

An array that the samples share has a leading axis of size 1, which is what the `min` is for.
"""

import inspect

from labkit.base.numba_internals.functions import Jitted
from labkit.base.numba_internals.reshaping import reshape
from labkit.kernel import Rank, Reading, function_from_source, jit_like
from labkit.wiring.redirecting import seeing_one_sample
from labkit.wiring.sample_grid import Layout, stand_ins


def batched_kernel(reading: Reading, layout: Layout, levels: int, ranks: tuple[Rank, ...]) -> Jitted:
    """The kernel for `levels` nested vmaps. `ranks` are those of one sample's arguments."""
    return reading.derived((layout, levels, ranks), lambda: _fold(reading.kernel, layout, levels, ranks))


def _fold(kernel: Jitted, layout: Layout, levels: int, ranks: tuple[Rank, ...]) -> Jitted:
    function = kernel.py_func
    title = f"{function.__name__.strip('<>')}_batched"
    names = inspect.getfullargspec(function).args
    names = [*names, *(f"labkit_argument{k}" for k in range(len(names), len(ranks)))][: len(ranks)]
    arguments = []
    for name, rank in zip(names, ranks, strict=True):
        index = [f"labkit_min(labkit_b{level}, {name}.shape[{level}] - 1)" for level in range(levels)]
        if not isinstance(rank, int):
            arguments.append(name)
        elif rank == 0:  # Indexing every axis would give a number, not a 0-d array.
            arguments.append(f"labkit_reshape({name}[{', '.join(index)}:], ())")
        else:
            arguments.append(f"{name}[{', '.join(index)}]")
    lines = [
        f"def {title}(labkit_sizes, {', '.join(names)}):",
        "    labkit_b0 = labkit_sample()",
        *(
            f"    labkit_b0, labkit_b{level} = labkit_divmod(labkit_b0, labkit_sizes[{level}])"
            for level in range(levels - 1, 0, -1)
        ),
        "    if labkit_b0 < labkit_sizes[0]:",
        f"        labkit_kernel({', '.join(arguments)})",
    ]
    namespace = {
        "__name__": function.__module__,
        "labkit_kernel": seeing_one_sample(kernel, stand_ins(layout)),
        "labkit_sample": stand_ins(layout)["sample"],
        # The kernel may have a parameter called `min`.
        "labkit_min": min,
        "labkit_divmod": divmod,
        "labkit_reshape": reshape,
    }
    return jit_like(kernel, function_from_source(title, "\n".join(lines), namespace), device=False)
