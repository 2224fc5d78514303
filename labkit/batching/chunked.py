"""`chunked_vmap`: vmap a chunk of rows at a time, with memory bounded in backward too."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from labkit.base import torch_internals as internals
from labkit.batching.budget import BudgetChunker
from labkit.batching.chunked_call import ChunkedCall, Chunker, Span
from labkit.batching.effects import Mapped
from labkit.batching.empty import EMPTY_VMAP_ERRORS, placeholder_row
from labkit.batching.recomputing import run_with_recomputation, trial_like
from labkit.batching.validating import require_callable, require_randomness, whole_number


def chunked_vmap(
    fn: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    *,
    chunk_size: int | None = None,
    memory_budget: int | float | None = None,
    randomness: str = "error",
) -> Callable[..., Any]:
    """`torch.vmap(fn, in_dims, out_dims, randomness)`, run a chunk of rows at a time.

    Backward reruns each chunk, so working memory stays at one chunk's worth in both directions. Working
    memory is what the call holds beyond its inputs, its outputs and their gradients.

    Args:
        fn, in_dims, out_dims, randomness: As in `torch.vmap`.
        chunk_size: The rows in a chunk. Together with `memory_budget`, an upper limit.
        memory_budget: Bytes of working memory. Trial runs on a few rows turn it into a chunk size.

    >>> import torch, labkit
    >>> labkit.chunked_vmap(torch.sum, chunk_size=2)(torch.ones(5, 3))
    tensor([3., 3., 3., 3., 3.])
    """
    require_callable("fn", fn)
    require_randomness(randomness)
    if chunk_size is None and memory_budget is None:
        raise ValueError("chunked_vmap needs chunk_size (rows) or memory_budget (bytes), but got neither.")
    limit = None if chunk_size is None else whole_number("chunk_size", chunk_size, minimum=1)
    budget = None if memory_budget is None else whole_number("memory_budget", memory_budget, minimum=1)

    def in_chunks(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from labkit.batching import eager

            return eager.chunked(in_chunks, *args, **kwargs)
        call = ChunkedCall(fn, args, kwargs, in_dims, out_dims, randomness)
        transformed = bool(internals.running_transforms()) or internals.forward_mode_is_on()
        if budget is not None and transformed:
            raise RuntimeError(
                "memory_budget cannot be kept inside a torch.func transform or forward-mode autograd. "
                "Use chunk_size there, move the transform into fn, or take gradients with .backward()."
            )
        rows = min(limit or call.rows, call.rows)
        if rows == 0:
            return internals.tree_unflatten(_run_on_no_rows(call), call.out_structure)
        if budget is None:
            chunker = Chunker(call, rows)
        else:
            chunker = BudgetChunker(call, rows, budget, functools.partial(trial_like, call))
        outputs = _run_whole(chunker)
        if outputs is None:
            outputs = _run_keeping_graphs(chunker) if transformed else run_with_recomputation(chunker, budget)
        return internals.tree_unflatten(outputs, call.out_structure)

    return in_chunks


def _run_on_no_rows(call: ChunkedCall) -> list[Any]:
    with suppress(*EMPTY_VMAP_ERRORS), call.effects.attempt():
        return call.run(call.inputs, alone=False).result
    inputs = zip(call.inputs, call.in_dims, strict=True)
    row = [tensor if dim is None else placeholder_row(tensor, dim) for tensor, dim in inputs]
    with call.effects.undone():
        outputs = call.run(row, alone=True).result
    return [o if dim is None else o.narrow(dim, 0, 0) for o, dim in zip(outputs, call.out_dims, strict=True)]


def _run_whole(chunker: Chunker) -> list[Any] | None:
    """The outputs of one plain vmap, if all the rows fit in a chunk."""
    call = chunker.call
    while True:
        with call.effects.attempt():
            span = chunker.span_from(0)
            if span.rows < call.rows:
                return None
            with chunker.guarding(span):
                outputs, rewritten = call.run(call.inputs, span.alone)
            for position, rows in rewritten.items():
                call.inputs[position].copy_(rows)
            return outputs


def _run_keeping_graphs(chunker: Chunker) -> list[Any]:
    """Only ordinary operations, which every transform can follow."""
    call = chunker.call
    # One split per input: a slice per chunk would allocate a full-size gradient per chunk.
    pairs = zip(call.inputs, call.in_dims, strict=True)
    shares = [tensor if dim is None else tensor.split(chunker.limit, dim) for tensor, dim in pairs]

    def run(span: Span) -> Mapped:
        if span.alone or call.effects.rewritten:  # autograd refuses writes that reach the results of a split
            return call.run(span.cut(call.inputs, call.in_dims), span.alone)
        chunk = span.start // chunker.limit
        return call.run([own if isinstance(own, torch.Tensor) else own[chunk] for own in shares], False)

    results = []
    for span, (outputs, rewritten) in chunker.each(run):
        results.append(outputs)
        for position, rows in rewritten.items():
            span.of(call.inputs[position], call.in_dims[position] or 0).copy_(rows)
    columns = zip(zip(*results, strict=True), call.out_dims, strict=True)
    return [pieces[0] if dim is None else torch.cat(pieces, dim) for pieces, dim in columns]
