"""Launching every segment's own grid at once, from tables that say what each block is."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.runtime import MAX_SHARED_BYTES, chosen_backend
from labkit.wiring.batch import Batch, sync_together
from labkit.wiring.definition import Definition, Values
from labkit.wiring.execution import kernel_dtype
from labkit.wiring.growing import Growth
from labkit.wiring.ragged.kernel import SHARED_BYTES, BlockSizes, Variant, ragged_kernel
from labkit.wiring.ragged.planning import RaggedPlan
from labkit.wiring.ragged.values import Layout, ranks_in

_WARP = 32
_MOST_GUESSED_BYTES = 2**28


def launch_ragged(
    op: Definition,
    plan: RaggedPlan,
    layouts: Sequence[Layout | None],
    batch: Batch,
    inputs: Values,
    outputs: Sequence[Tensor],
) -> None:
    """Fill the outputs. `inputs` are those that the kernel takes, flat, in these layouts."""

    def launch(plan: RaggedPlan, outputs: Sequence[Tensor]) -> list[Tensor]:
        args = [
            value.to(kernel_dtype(value.dtype, use)).contiguous() if isinstance(value, Tensor) else value
            for value, use in zip((*inputs, *outputs), plan.effects.uses, strict=True)
        ]
        if not _launch_together(op, plan, [*layouts, *plan.layouts], batch, args):
            _launch_apart(op, plan, [*layouts, *plan.layouts], batch, args)
        return args[len(inputs) :]

    if growth := op.growth:
        first = _first_room(op, growth, plan, batch)
        room = growth.fill(outputs, first, lambda room: launch(*_with_tapes(growth, room, plan, outputs)))
        if room != first:
            op.found.derived[_first_room] = room
        return
    for output, result in zip(outputs, launch(plan, outputs), strict=True):
        if result is not output:
            output.copy_(result)


def _first_room(op: Definition, growth: Growth, plan: RaggedPlan, batch: Batch) -> list[int]:
    """The turns that each loop's tape gets at first: what earlier calls needed, if that fits."""
    one_turn = [torch.empty(layout.shapes[0].tolist(), device="meta") for layout in plan.layouts]
    for k, axes in growth.tapes.items():
        sizes = np.delete(plan.layouts[k].shapes, list(axes), 1).prod(1) @ plan.layouts[k].segments.counts
        one_turn[k] = torch.empty(max(int(sizes), 1) * batch.size, dtype=plan.dtypes[k], device="meta")
    guess = growth.first_guess(one_turn)
    before = list(map(max, guess, op.found.derived.get(_first_room, guess)))
    needs = sum(
        one_turn[k].nbytes * math.prod(before[loop] for loop in axes.values())
        for k, axes in growth.tapes.items()
    )
    return before if needs <= _MOST_GUESSED_BYTES else guess


def _with_tapes(
    growth: Growth, room: Sequence[int], plan: RaggedPlan, outputs: Sequence[Tensor]
) -> tuple[RaggedPlan, list[Tensor]]:
    """With copies of the other outputs, so that a try whose tapes are too short leaves them as they were."""
    layouts, results = list(plan.layouts), [output.clone() for output in outputs]
    for k, axes in growth.tapes.items():
        layouts[k] = Layout(layouts[k].segments, layouts[k].shapes.copy())
        layouts[k].shapes[:, list(axes)] = [room[loop] for loop in axes.values()]
        results[k] = outputs[k].new_empty(*outputs[k].shape[:-1], layouts[k].size)
    return plan._replace(layouts=layouts), results


def _launch_together(
    op: Definition, plan: RaggedPlan, layouts: Sequence[Layout | None], batch: Batch, args: Values
) -> bool:
    """False if one launch cannot hold the segments, and nothing has changed."""
    grids, arrays = plan.grids, [layout for layout in layouts if layout]
    running = grids[grids[:, 0] > 0]
    if not len(running):
        return True
    least_bytes, shared_bytes = running[:, 6].min(), int(running[:, 6].max())
    if (
        least_bytes < 0
        or shared_bytes > MAX_SHARED_BYTES - SHARED_BYTES
        or chosen_backend.get() == "simulator"
    ):
        return False
    cooperates, outputs = (
        bool(plan.effects.cooperates or plan.effects.shared_sizes),
        args[-len(plan.layouts) :],
    )
    variant, threads, pieces = _block_size(grids, running, cooperates)
    blocks = _block_table(arrays[0].segments.kinds, grids, pieces, threads[0])
    starts = np.stack([layout.starts for layout in arrays], 1)
    kinds = np.hstack([grids, *(layout.shapes for layout in arrays)])
    shared = (None,) * batch.levels
    tables = [torch.from_numpy(table[shared]).to(plan.device) for table in (blocks, starts, kinds)]

    def launch() -> None:
        kernel = ragged_kernel(op.reading, variant, ranks_in(layouts))
        batch.launch(kernel, len(blocks), threads, *tables, *args, shared_bytes=shared_bytes)

    if plan.effects.syncs_grid:
        return sync_together(launch, batch.size * len(blocks) * math.prod(threads), args, outputs)
    launch()
    return True


def _block_size(
    grids: np.ndarray, running: np.ndarray, cooperates: bool
) -> tuple[Variant, tuple[int, ...], np.ndarray]:
    """The launch's threads, and for each kind how many of the launch's blocks make one of its own."""
    sizes, trims = running[:, 3:6], bool((running[:, 6] != running[0, 6]).any())
    if (sizes == sizes[0]).all():
        return Variant(BlockSizes.SAME, trims), tuple(sizes[0].tolist()), np.ones(len(grids), np.int64)
    # Threads that cooperate must stay in one block, whose spare threads return. Other blocks are cut up.
    threads = int(sizes.prod(1).max())
    if not cooperates:
        threads = min(threads, _WARP * int(np.gcd.reduce(-(-sizes.prod(1) // _WARP))))
    variant = Variant(BlockSizes.LINES if (sizes[:, 1:] == 1).all() else BlockSizes.BOXES, trims)
    return variant, (threads,), -(-grids[:, 3:6].prod(1) // threads)


def _block_table(kinds: np.ndarray, grids: np.ndarray, pieces: np.ndarray, threads: int) -> np.ndarray:
    """For each block of the launch: its segment, its kind, its blockIdx there, and its first thread."""
    counts = (grids[:, :3].prod(1) * pieces)[kinds]
    segment = np.repeat(np.arange(len(kinds)), counts)
    kind, number = kinds[segment], np.arange(len(segment)) - (counts.cumsum() - counts)[segment]
    number, piece = np.divmod(number, pieces[kind])
    number, x = np.divmod(number, grids[kind, 0])
    z, y = np.divmod(number, grids[kind, 1])
    return np.stack([segment, kind, x, y, z, piece * threads], 1, dtype=np.int32, casting="same_kind")


def _launch_apart(
    op: Definition, plan: RaggedPlan, layouts: Sequence[Layout | None], batch: Batch, args: Values
) -> None:
    def own(value: Any, layout: Layout | None, segment: int, kind: int) -> Any:
        if layout is None:
            return value
        piece = value.narrow(-1, int(layout.starts[segment]), int(layout.sizes[kind]))
        return piece.view((*value.shape[:-1], *layout.shapes[kind].tolist()))

    for segment, kind in enumerate(plan.layouts[0].segments.kinds.tolist()):
        *grid, shared_bytes = plan.grids[kind].tolist()
        pieces = [own(*pair, segment, kind) for pair in zip(args, layouts, strict=True)]
        batch.launch(op.reading.kernel, tuple(grid[:3]), tuple(grid[3:]), *pieces, shared_bytes=shared_bytes)
