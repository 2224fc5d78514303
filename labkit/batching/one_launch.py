"""`ragged_vmap` of an op itself, which takes one launch however many lengths there are."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from labkit.base import torch_internals as internals
from labkit.batching.grouped import describe_lengths, join
from labkit.batching.segments import RaggedArguments, spread


def _as_op(fn: Callable[..., Any], keywords: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """The op that `fn` is, or None, and its keywords."""
    if isinstance(fn, functools.partial) and not fn.args:
        keywords, fn = {**fn.keywords, **keywords}, fn.func
    wiring = sys.modules.get("labkit.wiring")  # It takes a second to load, and without it there is no op.
    return fn if wiring and isinstance(fn, wiring.Op) else None, keywords


def spread_over_inputs(
    fn: Callable[..., Any], keywords: Mapping[str, Any], arguments: RaggedArguments
) -> RaggedArguments:
    """An op that would otherwise lack inputs gets a tuple of values as its first few."""
    op, keywords = _as_op(fn, keywords)
    values, *others = internals.tree_unflatten(arguments.leaves, arguments.structure)
    if op is None or not isinstance(values, tuple | list) or not inspect.isfunction(op.outputs):
        return arguments
    required = op.outputs.__code__.co_argcount - len(op.outputs.__defaults__ or ())
    if 1 + len(others) + len(keywords.keys() & op.parameters[:required]) >= required:
        return arguments
    return arguments._replace(structure=internals.tree_flatten((*values, *others))[1])


def in_one_launch(
    fn: Callable[..., Any], keywords: Mapping[str, Any], arguments: RaggedArguments, ragged_output: Any
) -> Any:
    """The result, or None if `fn` is no op, or has to be called for each length after all."""
    op, keywords = _as_op(fn, keywords)
    if op is None or not arguments.segments:
        return None
    from labkit.wiring import Irregular, RaggedCall

    def ragged_op(leaves: Sequence[Any], cuts: Sequence[Tensor], /, **keywords: Any) -> Any:
        # A torch function mode sees one call, as it does for the op itself.
        if has_torch_function(given := [*leaves, *keywords.values()]):
            return handle_torch_function(ragged_op, given, leaves, cuts, **keywords)
        with internals.transforms_paused():
            offsets = torch.stack([torch.func.debug_unwrap(cut).long() for cut in cuts], 1)
            lengths = offsets.diff(dim=0).cpu().numpy()
        try:
            call = RaggedCall(op, leaves, arguments.structure, lengths, arguments.dims, keywords)
        except Irregular:
            return None
        is_ragged = spread(ragged_output, call.packed([0] * len(call.shapes)), "ragged_output", "fn's result")
        shapes = []
        for own, ragged in zip(call.shapes, is_ragged, strict=True):
            free = int(bool(ragged))
            if own.shape[1] < free or (own[:, free:] != own[0, free:]).any():
                _refuse(call, ragged_output, cuts[0])
            shapes.append((int(own[:, 0] @ call.counts) if ragged else len(lengths), *own[0, free:].tolist()))
        return call.packed([flat.view(shape) for flat, shape in zip(call.run(), shapes, strict=True)])

    ragged_op.__name__ = f"ragged_vmap({op.name})"
    return ragged_op(arguments.leaves, arguments.cuts, **keywords)


def _refuse(call: Any, ragged_output: Any, like: Tensor) -> None:
    """Raise what joining the results would, before there are any."""
    results = []
    for shapes in zip(*call.shapes, strict=True):
        outputs = [like.new_empty(0, *shape.tolist(), dtype=call.dtypes[k]) for k, shape in enumerate(shapes)]
        results.append(internals.tree_flatten(call.packed(outputs)))
    join(results, ragged_output, lambda kind: describe_lengths(call.lengths[kind].tolist()), like[:0].long())
