"""Folding a batch into a kernel's grid: a one-sample kernel in, an ordinary `@cuda.jit` kernel out.

For `lookup(table, x, out)` under one vmap, the result reads as follows, less a prefix on the new names:

    def lookup_batched(sizes, table, x, out):
        b0 = cuda.blockIdx.z
        if b0 < sizes[0]:
            lookup(table[min(b0, table.shape[0] - 1)], x[min(b0, x.shape[0] - 1)], out[min(b0, ...)])

An array that the samples share has a leading axis of size 1, which is what the `min` is for.

Blocks are untouched, so `threadIdx`, `blockDim`, warps and shared memory need no help. The samples' grids are
stacked along z. Everything is worked out from the index registers, so device functions need no new argument.
"""

import functools
from typing import NamedTuple

from labkit.base.numba_internals.functions import Jitted
from labkit.kernel import Rank, Reading
from labkit.runtime import MAX_BLOCKS
from labkit.wiring.wrapping import parameter_names, stand_ins_for, wrapper


class Stacking(NamedTuple):
    # z stops at 65,535. A taller stack lies along x, and the sample's x along z.
    swapped: bool
    # Whether a sample has several blocks along z.
    deep: bool


def stack_grids(blocks: tuple[int, int, int], samples: int) -> tuple[Stacking, tuple[int, int, int]]:
    """The stacking and the blocks of a launch that holds `samples` grids of `blocks`."""
    x, y, depth = blocks
    height = samples
    if depth > 1:
        # Threads need the depth, and no register is left for it. So the height is rounded up to a power of
        # two times 2 * depth - 1, from which they can read it. Under half the blocks are spare, and return.
        height = 2 * depth - 1
        while height < samples * depth:
            height *= 2
    if height <= MAX_BLOCKS[2]:
        return Stacking(False, depth > 1), (x, y, height)
    if height <= MAX_BLOCKS[0] and x <= MAX_BLOCKS[2]:
        return Stacking(True, depth > 1), (height, y, x)
    raise ValueError(
        f"{samples:,} samples of {blocks} blocks are more than one launch can hold. "
        "Use labkit.chunked_vmap, or fewer blocks."
    )


def batched_kernel(reading: Reading, stacking: Stacking, levels: int, ranks: tuple[Rank, ...]) -> Jitted:
    """The kernel for `levels` nested vmaps. `ranks` are those of one sample's arguments."""
    return reading.derived((stacking, levels, ranks), lambda: _fold(reading.kernel, stacking, levels, ranks))


def _fold(kernel: Jitted, stacking: Stacking, levels: int, ranks: tuple[Rank, ...]) -> Jitted:
    names, arguments = parameter_names(kernel, len(ranks)), []
    for name, rank in zip(names, ranks, strict=True):
        *outer, last = (f"labkit_min(labkit_b{k}, {name}.shape[{k}] - 1)" for k in range(levels))
        row = f"{name}[{', '.join(outer)}]" if outer else name
        if rank == 0:  # Indexing every axis would give a number, not a 0-d array.
            arguments.append(f"labkit_view_at({row}, {last}, ())")
        else:
            arguments.append(f"{name}[{', '.join([*outer, last])}]" if isinstance(rank, int) else name)
    sample, stand_ins = _sample_view(stacking)
    body = [f"labkit_b0 = {sample}"]
    for level in range(levels - 1, 0, -1):
        body.append(f"labkit_b0, labkit_b{level} = labkit_divmod(labkit_b0, labkit_sizes[{level}])")
    body.append(f"if labkit_b0 < labkit_sizes[0]: labkit_kernel({', '.join(arguments)})")
    return wrapper(kernel, "batched", ["labkit_sizes", *names], body, stand_ins)


@functools.cache
def _sample_view(stacking: Stacking) -> tuple[str, dict[str, Jitted]]:
    """The formula for a block's sample, and the functions that give that sample's view of the grid."""
    axes = "zyx" if stacking.swapped else "xyz"
    x, y, layer = (f"labkit_cuda.blockIdx.{axis}" for axis in axes)
    width, length, height = (f"labkit_cuda.gridDim.{axis}" for axis in axes)
    sample, z, depth = layer, "0", "1"
    if stacking.deep:
        depth = f"(({height} // ({height} & -{height}) + 1) >> 1)"
        sample, z = f"{layer} // {depth}", f"{layer} % {depth}"
    return sample, stand_ins_for({"blockIdx": (x, y, z), "gridDim": (width, length, depth)})
