"""`chunked_vmap`: vmap a chunk of rows at a time, with memory bounded in backward too."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from labkit.base import torch_internals as internals
from labkit.batching.budget import rows_within
from labkit.batching.chunked_call import ChunkedCall
from labkit.batching.empty import EMPTY_VMAP_ERRORS, placeholder_row
from labkit.batching.recomputing import run_with_recomputation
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
        call = ChunkedCall(
            functools.partial(fn, **kwargs) if kwargs else fn, args, in_dims, out_dims, randomness
        )
        transformed = bool(internals.running_transforms()) or internals.forward_mode_is_on()
        if budget is not None and transformed:
            raise RuntimeError(
                "memory_budget cannot be kept inside a torch.func transform or forward-mode autograd. "
                "Use chunk_size there, move the transform into fn, or take gradients with .backward()."
            )
        size = min(limit or call.rows, call.rows)
        if budget is not None and call.rows:
            size = rows_within(budget, call, size)

        if call.rows == 0:
            outputs = _run_on_no_rows(call)
        elif size == call.rows:
            outputs = call.run(call.inputs)
        elif transformed:
            outputs = _run_keeping_graphs(call, size)
        else:
            outputs = run_with_recomputation(call, size)
        return internals.tree_unflatten(outputs, call.out_structure)

    return in_chunks


def _run_on_no_rows(call: ChunkedCall) -> list[Any]:
    try:
        return call.run(call.inputs)
    except EMPTY_VMAP_ERRORS:
        inputs = zip(call.inputs, call.in_dims, strict=True)
        outputs = call.run(
            [tensor if dim is None else placeholder_row(tensor, dim) for tensor, dim in inputs]
        )
        return [
            o if dim is None else o.narrow(dim, 0, 0) for o, dim in zip(outputs, call.out_dims, strict=True)
        ]


def _run_keeping_graphs(call: ChunkedCall, chunk_size: int) -> list[Any]:
    """Only ordinary operations, which every transform can follow."""
    # One split per input: a slice per chunk would allocate a full-size gradient per chunk.
    shares = [
        t if dim is None else t.split(chunk_size, dim)
        for t, dim in zip(call.inputs, call.in_dims, strict=True)
    ]
    results = [
        call.run([share if isinstance(share, torch.Tensor) else share[number] for share in shares])
        for number, _ in enumerate(call.spans(chunk_size))
    ]
    outputs = zip(zip(*results, strict=True), call.out_dims, strict=True)
    return [pieces[0] if dim is None else torch.cat(pieces, dim) for pieces, dim in outputs]
