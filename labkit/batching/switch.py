"""`switch`: a different function for each sample of a vmap."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.batching import choices
from labkit.batching.branch_group import Group, Grouping, Running, running
from labkit.batching.closures import Watching
from labkit.batching.effects import SideEffects
from labkit.batching.empty import EMPTY_VMAP_ERRORS, placeholder_row
from labkit.batching.results import Flat, flatten_result, line_up, unflatten_result
from labkit.batching.sample_table import SampleTable
from labkit.batching.validating import require_callable

Branch = Callable[..., Any]

_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def switch(index: Tensor | int, branches: Sequence[Branch] | torch.nn.ModuleList, *operands: Any) -> Any:
    """`branches[index](*operands)`, also where `vmap` gives every sample its own `index`.

    The samples are sorted by index, and each branch runs once, vectorised over its own samples only. A branch
    that no sample picks does not run. Gradients reach the operands and whatever the branches close over.

    Args:
        index: A 0-d integer tensor or an int, from 0 to `len(branches) - 1`.
        branches: Functions or modules. All return tensors of the same structure, shapes and dtypes.
        operands: Passed to the branch. Tensors may be nested in tuples, lists and dicts.

    >>> import torch, labkit
    >>> def pick(label, x):
    ...     return labkit.switch(label, [torch.neg, torch.sqrt], x)
    >>> torch.vmap(pick)(torch.tensor([0, 1]), torch.tensor([4.0, 9.0]))
    tensor([-4.,  3.])
    """
    if torch.compiler.is_dynamo_compiling():
        if isinstance(index, int) and 0 <= index < len(branches):
            return branches[index](*operands)
        from labkit.batching import eager

        return eager.switch(switch, index, branches, *operands)
    functions = _checked_branches(branches)
    _require_index_form(index)
    enclosing = running.get()
    if isinstance(index, Tensor) and enclosing is not None:
        index = enclosing.localise(index)
    if not isinstance(index, Tensor) or not any(map(internals.is_batched, internals.layers(index))):
        _require_in_range(int(index), int(index), len(functions))
        return functions[int(index)](*operands)
    with Running(None):
        if internals.dynamo_callback():  # torch 2.11 leaves this frame eager, yet compiles those under it.
            from labkit.batching import eager

            return eager.switch(_switch_per_sample, index, functions, operands, enclosing)
        return _switch_per_sample(index, functions, operands, enclosing)


def _switch_per_sample(
    index: Tensor, branches: list[Branch], operands: tuple[Any, ...], enclosing: Group | None
) -> Any:
    samples = SampleTable(index)
    labels = torch.func.debug_unwrap(samples.stack(index))
    path, labels = choices.report(labels, None if enclosing is None else enclosing.next_path())
    grouping = _sort_rows(labels, len(branches))
    modes = {vmap.randomness for vmap in samples.vmaps}
    effects = SideEffects(labels.device, modes.pop() if len(modes) == 1 else "error")
    randomness = effects.draws.randomness

    # Pytrees cost as much as a cheap branch, so plain tensors skip them.
    is_flat = all(isinstance(operand, Tensor) for operand in operands)
    leaves, structure = (list(operands), None) if is_flat else internals.tree_flatten(operands)
    if enclosing is not None:
        leaves = [enclosing.localise(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    tables = {
        k: samples.stack(t) for k, t in enumerate(leaves) if isinstance(t, Tensor) and samples.differ_in(t)
    }

    def run_groups(grouping: Grouping, tables: dict[int, Tensor]) -> tuple[Group, dict[int, Flat]]:
        order, _, counts, numbers = grouping
        shares = {k: table.index_select(0, order).split_with_sizes(counts) for k, table in tables.items()}
        group, results = Group(samples, enclosing, grouping, effects, path), {}
        # An empty batch still needs the shapes of the outputs, and the first branch supplies them.
        used = [turn for turn, count in enumerate(counts) if count] or [0]
        with Running(group), Watching(group.swap, group.run):
            for turn in effects.draws.alike(used):
                size, number = counts[turn], numbers[turn]
                level = internals.enter_vmap(size, randomness)
                try:
                    group.move_to(turn, level)
                    own = list(leaves)
                    for position, pieces in shares.items():
                        own[position] = group.operand(leaves[position], pieces[turn])
                    own = own if structure is None else internals.tree_unflatten(own, structure)
                    tensors, nesting = flatten_result(branches[number](*own), f"branches[{number}]")
                    tensors = [internals.remove_batch_dim(group.localise(t), level, size, 0) for t in tensors]
                    results[turn] = tensors, nesting
                    group.finish_branch(size)
                finally:
                    internals.leave_vmap()
        return group, results

    with internals.shared_randomness(samples.vmaps) if randomness == "different" else nullcontext():
        while True:
            if effects.one_at_a_time and samples.count:
                in_order = grouping.order.sort().values
                grouping = Grouping(in_order, in_order, [1] * samples.count, labels.tolist())
            with effects.attempt():
                try:
                    group, results = run_groups(grouping, tables)
                except EMPTY_VMAP_ERRORS:
                    if samples.count:
                        raise
                    placeholder = grouping._replace(order=placeholder_row(grouping.order, 0), counts=[1])
                    rows = {position: placeholder_row(table, 0) for position, table in tables.items()}
                    group, results = run_groups(placeholder, rows)
                break

    advice = "Every branch must return the same structure, shapes and dtypes."
    numbers, flat = [grouping.branches[turn] for turn in results], list(results.values())
    outputs = line_up(flat, lambda turn: f"branches[{numbers[turn]}]", [1] * len(flat[0][0]), advice)
    merged = [samples.unstack(torch.cat(pieces).index_select(0, grouping.inverse)) for pieces in outputs]
    if samples.count:
        group.write_back()
    return unflatten_result(merged, flat[0][1])


def _sort_rows(labels: Tensor, branch_count: int) -> Grouping:
    """A group for each branch, with its samples in their order."""
    with internals.transforms_paused():
        if labels.is_cpu:
            # Here, so that only switch loads numba.
            from labkit.runtime import tuned
            from labkit_kernels.grouping_cpu import group_rows

            # A label out of range falls through to the check below, which names it.
            with suppress(IndexError):
                keys = np.ascontiguousarray(labels.numpy(), np.int64)
                rows, inverse, counts = tuned(group_rows)(keys, branch_count)
                order = torch.from_numpy(rows)
                return Grouping(order, torch.from_numpy(inverse), counts.tolist(), range(branch_count))
        if labels.shape[0]:
            lowest, highest = torch.aminmax(labels)
            _require_in_range(int(lowest), int(highest), branch_count)
        order = labels.argsort(stable=True)
        counts = labels.bincount(minlength=branch_count).tolist()
        return Grouping(order, order.argsort(), counts, range(branch_count))


def _checked_branches(branches: object) -> list[Branch]:
    if not isinstance(branches, (Sequence, torch.nn.ModuleList)):
        raise TypeError(
            f"branches must be a list, tuple or ModuleList, but got {type(branches).__name__}. "
            "The call is switch(index, branches, *operands)."
        )
    functions = list(branches)
    if not functions:
        raise ValueError("branches must hold at least one function, but is empty.")
    for number, branch in enumerate(functions):
        require_callable(f"branches[{number}]", branch)
    return functions


def _require_index_form(index: object) -> None:
    if not isinstance(index, Tensor):
        if not isinstance(index, (int, np.integer)):
            raise TypeError(f"index must be a 0-d integer tensor or an int, but got {type(index).__name__}.")
    elif index.dtype not in _INDEX_DTYPES:
        raise TypeError(f"index must have an integer dtype, but got {index.dtype}. Use index.long().")
    elif index.dim() != 0:
        raise ValueError(
            f"index must be 0-d, but has shape {tuple(index.shape)}. For one index per row, use "
            "torch.vmap(lambda i, x: switch(i, branches, x))(index, x)."
        )


def _require_in_range(lowest: int, highest: int, branch_count: int) -> None:
    if lowest < 0 or highest >= branch_count:
        raise IndexError(
            f"index must be from 0 to len(branches) - 1 = {branch_count - 1}, "
            f"but got {lowest if lowest < 0 else highest}."
        )
