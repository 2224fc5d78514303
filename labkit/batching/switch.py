"""`switch`: a different function for each sample of a vmap."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.batching.closures import Watching, running_modules, state_of, tensors_among, written_by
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
    enclosing = _running.get()
    if isinstance(index, Tensor) and enclosing is not None:
        index = enclosing.localise(index)
    if not isinstance(index, Tensor) or not any(map(internals.is_batched, internals.layers(index))):
        _require_in_range(int(index), int(index), len(functions))
        return functions[int(index)](*operands)
    with _Running(None):
        if internals.dynamo_callback():  # torch 2.11 leaves this frame eager, yet compiles those under it.
            from labkit.batching import eager

            return eager.switch(_switch_per_sample, index, functions, operands, enclosing)
        return _switch_per_sample(index, functions, operands, enclosing)


def _switch_per_sample(
    index: Tensor, branches: list[Branch], operands: tuple[Any, ...], enclosing: "_Group | None"
) -> Any:
    samples = SampleTable(index)
    order, inverse, counts = _sort_rows(samples.stack(index), len(branches))

    # Pytrees cost as much as a cheap branch, so plain tensors skip them.
    is_flat = all(isinstance(operand, Tensor) for operand in operands)
    leaves, structure = (list(operands), None) if is_flat else internals.tree_flatten(operands)
    shares = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            leaf = leaves[position] = leaf if enclosing is None else enclosing.localise(leaf)
            if samples.differ_in(leaf):
                shares[position] = samples.stack(leaf).index_select(0, order).split_with_sizes(counts)
    modes = {vmap.randomness for vmap in samples.vmaps}
    randomness = modes.pop() if len(modes) == 1 else "error"
    # An empty batch still needs the shapes of the outputs, and the first branch supplies them.
    used = [number for number, count in enumerate(counts) if count] or [0]

    # One group moves from branch to branch, so that its contexts are entered only once.
    group = _Group(samples, enclosing, order, counts)

    def run(number: int, size: int) -> Flat:
        level = internals.enter_vmap(size, randomness)
        try:
            group.move_to(number, level)
            for position, pieces in shares.items():
                leaves[position] = internals.add_batch_dim(pieces[number], 0, level)
            own = leaves if structure is None else internals.tree_unflatten(leaves, structure)
            tensors, nesting = flatten_result(branches[number](*own), f"branches[{number}]")
            return [internals.remove_batch_dim(group.localise(t), level, size, 0) for t in tensors], nesting
        finally:
            internals.leave_vmap()

    with internals.shared_randomness(samples.vmaps) if randomness == "different" else nullcontext():
        try:
            with _Running(group), Watching(group.swap, group.observe):
                results = [run(number, counts[number]) for number in used]
        except EMPTY_VMAP_ERRORS:
            if samples.count:
                raise
            shares = {position: (placeholder_row(pieces[0], 0),) for position, pieces in shares.items()}
            group = _Group(samples, enclosing, placeholder_row(order, 0), [1])
            with _Running(group), Watching(group.swap, group.observe):
                results = [run(0, 1)]

    advice = "Every branch must return the same structure, shapes and dtypes."
    outputs = line_up(results, lambda turn: f"branches[{used[turn]}]", [1] * len(results[0][0]), advice)
    merged = [samples.unstack(torch.cat(pieces).index_select(0, inverse)) for pieces in outputs]
    return unflatten_result(merged, results[0][1])


class _Group:
    """The samples that picked the running branch, under a vmap level of their own."""

    def __init__(
        self, samples: SampleTable, enclosing: "_Group | None", order: Tensor, counts: list[int]
    ) -> None:
        self._samples, self._enclosing, self._order, self._counts = samples, enclosing, order, counts
        self._rows = order.split_with_sizes(counts)
        # Closed-over tensors that differ between samples, with each branch's share once two have asked.
        # Like every dict here it keeps the original alive, so that its id is not reused.
        self._shares: dict[int, tuple[Tensor, Sequence[Tensor]]] = {}

    def move_to(self, branch: int, level: int) -> None:
        self._branch, self._level = branch, level
        self._made: set[int] = set()
        # What the branch has read from outside, with what it got in its place.
        self._localised: dict[int, tuple[Tensor, Tensor]] = {}

    def localise(self, tensor: Tensor) -> Tensor:
        """This group's rows of a tensor that the branch closes over; any other tensor as it is."""
        level = internals.level_of(tensor)
        if level == self._level or (level == -1 and id(tensor) in self._made):
            return tensor
        if level > self._level and any(
            internals.level_of(t) == self._level for t in internals.layers(tensor)
        ):
            return tensor
        if id(tensor) not in self._localised:
            with _Running(None), torch.enable_grad():
                local = tensor if self._enclosing is None else self._enclosing.localise(tensor)
                if self._samples.differ_in(local):
                    local = self._own_rows(local)
            if local is tensor and (level > self._level or id(tensor) in self._made):
                return tensor
            self._localised[id(tensor)] = tensor, local
        return self._localised[id(tensor)][1]

    def _own_rows(self, tensor: Tensor) -> Tensor:
        rows = self._rows[self._branch]
        if id(tensor) not in self._shares:
            table = self._samples.stack_from_within(tensor)
            self._shares[id(tensor)] = tensor, ()
        else:
            # A gather for each branch would cost a full-size gradient for each: sort once, and split.
            if not self._shares[id(tensor)][1]:
                in_order = self._samples.stack_from_within(tensor).index_select(0, self._order)
                self._shares[id(tensor)] = tensor, in_order.split_with_sizes(self._counts)
            table = self._shares[id(tensor)][1][self._branch]
            with internals.transforms_paused():
                rows = torch.arange(len(rows), device=rows.device)
        # A 0-d index would be read with .item() under grad.
        return table[internals.add_batch_dim(rows, 0, self._level)[None]][0]

    def observe(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self._made.update(map(id, tensors_among(result)))
        for written in written_by(name, args, kwargs):
            address = _address(written)
            for original, local in self._localised.values() if address else ():
                if _address(local) == address and (local is not original or self._others_would_see(address)):
                    raise RuntimeError(
                        f"branches[{self._branch}] writes in place ({name}) to a tensor from outside. "
                        "A branch runs once for all its samples, so switch cannot give each sample its own "
                        "write. Return the new value from the branch instead."
                    )

    def _others_would_see(self, address: int) -> bool:
        # A module may update its own state, as spectral_norm does.
        state = (tensor for module in running_modules() for tensor in state_of(module).values())
        return self._counts[self._branch] < sum(self._counts) and address not in map(_address, state)

    def swap(self, tensor: Tensor) -> Tensor:
        # A switch inside this branch takes over, and asks for what it needs through `localise`.
        return self.localise(tensor) if _running.get() is self else tensor


def _address(tensor: Tensor) -> int:
    """Equal for all the views of one piece of memory, and 0 where there is none."""
    plain = torch.func.debug_unwrap(tensor)
    return plain.untyped_storage().data_ptr() if plain.layout == torch.strided else 0


_running: ContextVar[_Group | None] = ContextVar("running_branch", default=None)


class _Running:
    """Marks the group whose branch is running, or None while `switch` does its own work."""

    def __init__(self, group: _Group | None) -> None:
        self._group = group

    def __enter__(self) -> None:
        self._token = _running.set(self._group)

    def __exit__(self, *_: object) -> None:
        _running.reset(self._token)


def _sort_rows(labels: Tensor, branch_count: int) -> tuple[Tensor, Tensor, list[int]]:
    """The stable order that sorts `labels`, its inverse, and how often each label occurs."""
    with internals.transforms_paused():
        labels = torch.func.debug_unwrap(labels)
        if labels.is_cpu:
            from labkit_kernels.grouping_cpu import group_rows  # Here, so that only switch loads numba.

            # A label out of range falls through to the check below, which names it.
            with suppress(IndexError):
                keys = np.ascontiguousarray(labels.numpy(), np.int64)
                rows, inverse, counts = group_rows(keys, branch_count)
                return torch.from_numpy(rows), torch.from_numpy(inverse), counts.tolist()
        if labels.shape[0]:
            lowest, highest = torch.aminmax(labels)
            _require_in_range(int(lowest), int(highest), branch_count)
        order = labels.argsort(stable=True)
        return order, order.argsort(), labels.bincount(minlength=branch_count).tolist()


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
