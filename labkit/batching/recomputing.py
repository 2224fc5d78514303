"""A chunked forward pass that saves nothing, and a backward pass that reruns one chunk at a time.

Checkpointing each chunk and concatenating would hold every output and every input gradient twice, and a
graph per chunk. Here results are written in place, so working memory does not depend on the number of rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.batching.chunks import ChunkedCall, Swap
from labkit.batching.closures import leaves_behind

_PASS_IT_IN = "Pass such values as arguments with in_dims=None."


class Closure:
    """The tensors that the function closes over and that need a gradient."""

    def __init__(self) -> None:
        self.by_id: dict[int, Tensor] = {}
        # Leaves that the outputs depend on by a route that cannot be watched, and so cannot be rerun.
        self.unreachable: dict[int, Tensor] = {}

    def watch(self, call: ChunkedCall, start: int, count: int) -> list[Any]:
        """Run a chunk, note what it closes over, and return its outputs with no graph.

        Every chunk is watched, because with `switch` inside, each may use other parameters.
        """
        chunk = call.cut([tensor.detach() for tensor in call.inputs], start, count)
        if not torch.is_grad_enabled():
            return call.run(chunk)
        first_node = internals.next_node_number()

        def detach_foreign(tensor: Tensor) -> Tensor:
            node = tensor.grad_fn
            is_own = (
                node is not None and first_node <= internals.node_number(node) < internals.next_node_number()
            )
            if is_own or not tensor.requires_grad:
                return tensor
            self.by_id[id(tensor)] = tensor
            with internals.transforms_paused():
                return tensor.detach()

        outputs = call.run(chunk, _under_batching(detach_foreign))
        for leaf in leaves_behind(output for output in outputs if isinstance(output, Tensor)):
            self.unreachable[id(leaf)] = leaf
        return [output.detach() if isinstance(output, Tensor) else output for output in outputs]


def _under_batching(swap: Swap) -> Swap:
    """Extend `swap` to plain tensors that the function has handed to a vmap of its own."""

    def extended(tensor: Tensor) -> Tensor:
        if not internals.is_wrapped(tensor):
            return swap(tensor)
        if not internals.is_batched(tensor):
            return tensor
        inner = internals.unwrap_once(tensor)
        swapped = extended(inner)
        if swapped is inner:
            return tensor
        return internals.add_batch_dim(swapped, internals.batch_dim_of(tensor), internals.level_of(tensor))

    return extended


def run_with_recomputation(call: ChunkedCall, chunk_size: int) -> list[Any]:
    """The flattened outputs for all rows."""
    closure, random_state = Closure(), call.random_state()
    outputs: list[Any] = []
    for start, count in call.spans(chunk_size):
        pieces = closure.watch(call, start, count)
        if start == 0:
            outputs = [_room_for_all(p, dim, call.rows) for p, dim in zip(pieces, call.out_dims, strict=True)]
        for slot, dim in enumerate(call.out_dims):
            if dim is not None:
                outputs[slot].narrow(dim, start, count).copy_(pieces[slot])
        del pieces  # or it would live through the next chunk

    sources = [*call.inputs, *closure.by_id.values(), *closure.unreachable.values()]
    slots = [slot for slot, output in enumerate(outputs) if _is_differentiable(output)]
    if slots and torch.is_grad_enabled() and any(source.requires_grad for source in sources):
        corners = {slot: _corner(outputs[slot]) for slot in slots}
        rerun = _Rerun(call, closure, chunk_size, random_state, corners)
        attached = _Attach.apply(rerun, [outputs[slot] for slot in slots], *sources)
        for slot, output in zip(slots, attached, strict=True):
            outputs[slot] = output
    call.inputs = []  # autograd holds them from here, and frees them after backward
    return outputs


def _room_for_all(piece: Any, dim: int | None, rows: int) -> Any:
    if dim is None:
        return piece.clone() if isinstance(piece, Tensor) else piece
    shape = list(piece.shape)
    shape[dim] = rows
    return piece.new_empty(shape)


def _is_differentiable(output: Any) -> bool:
    return isinstance(output, Tensor) and (output.is_floating_point() or output.is_complex())


def _corner(output: Tensor) -> Tensor:
    """At most 64 values from the start of an output, by which to recognise it."""
    return output.detach()[tuple(slice(8 if axis < 2 else 1) for axis in range(output.dim()))].clone()


class ChunkGradients:
    """Reruns chunks with autograd on, against stand-ins for the tensors that need a gradient."""

    def __init__(
        self, call: ChunkedCall, closure: Closure, sources: Sequence[Tensor], wanted: Sequence[bool]
    ):
        self._call = call
        self._keep_graph = torch.is_grad_enabled()  # on in backward only for create_graph=True
        # Stand-ins end the inner backward pass, so the originals' hooks and graphs run once, on the total.
        self._stand_ins = [
            source.view_as(source) if self._keep_graph else source.detach().requires_grad_(want)
            for source, want in zip(sources, wanted, strict=True)
        ]
        self._closed_over = dict(zip(closure.by_id, self._stand_ins[len(call.in_dims) :], strict=True))
        self.unused = set(self._closed_over)
        self.positions = [position for position, want in enumerate(wanted) if want]

    def forward(self, start: int, count: int) -> tuple[list[Tensor], list[Any]]:
        """The tensors to differentiate with respect to, and the flattened outputs of the chunk."""
        call, arguments = self._call, len(self._call.in_dims)

        def stand_in(tensor: Tensor) -> Tensor:
            self.unused.discard(id(tensor))
            return self._closed_over.get(id(tensor), tensor)

        with torch.enable_grad(), call.original_autocast():
            chunk = call.cut(self._stand_ins[:arguments], start, count)
            outputs = call.run(chunk, _under_batching(stand_in) if self._closed_over else None)
        sources = [*chunk, *self._stand_ins[arguments:]]
        return [sources[position] for position in self.positions], outputs

    def backward(self, targets: list[Tensor], pairs: list[tuple[Tensor, Tensor]]) -> Sequence[Tensor | None]:
        """The gradients of `targets`, given (output, its gradient) pairs."""
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        if not pairs or not targets:
            return [None] * len(targets)
        outputs, grads = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, targets, grads, allow_unused=True, create_graph=self._keep_graph)


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """A 16-bit running total stops growing after a few hundred chunks."""
    return torch.promote_types(tensor.dtype, torch.float32)


def _changed(how: str) -> str:
    return (
        f"chunked_vmap reruns fn in backward, but fn {how} in forward. Something that it reads has changed: "
        f"a loop variable, train/eval mode, or parameters lent by functional_call. {_PASS_IT_IN}"
    )


class _Rerun:
    """The backward pass of one call."""

    def __init__(
        self,
        call: ChunkedCall,
        closure: Closure,
        chunk_size: int,
        random_state: list[Tensor] | None,
        corners: dict[int, Tensor],
    ) -> None:
        self._call, self._closure, self._chunk_size = call, closure, chunk_size
        self._random_state, self._corners = random_state, corners

    def gradients(
        self, sources: Sequence[Tensor], wanted: Sequence[bool], grads: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        call = self._call
        if self._closure.unreachable:
            raise RuntimeError(
                "chunked_vmap cannot deliver the gradient of a tensor that fn closes over and hands straight "
                f"to a torch.func derivative or to TorchScript. {_PASS_IT_IN}"
            )
        chunks = ChunkGradients(call, self._closure, sources, wanted)
        upstream = {slot: grad for slot, grad in zip(self._corners, grads, strict=True) if grad is not None}
        totals: list[Tensor | None] = [None] * len(sources)
        with call.random_state_kept():
            call.set_random_state(self._random_state)
            for start, count in call.spans(self._chunk_size):
                self._add_chunk(chunks, upstream, sources, totals, start, count)
        if chunks.unused:
            raise RuntimeError(_changed("no longer uses a tensor that it closed over"))
        return totals  # autograd casts each to its tensor's dtype

    def _add_chunk(
        self,
        chunks: ChunkGradients,
        upstream: dict[int, Tensor],
        sources: Sequence[Tensor],
        totals: list[Tensor | None],
        start: int,
        count: int,
    ) -> None:
        call = self._call
        targets, outputs = chunks.forward(start, count)
        if start == 0:
            self._require_same_values(outputs)
        pairs = []
        for slot, grad in upstream.items():
            if (dim := call.out_dims[slot]) is not None:
                pairs.append((outputs[slot], grad.narrow(dim, start, count)))
            elif start == 0:
                pairs.append((outputs[slot], grad))
        for position, part in zip(chunks.positions, chunks.backward(targets, pairs), strict=True):
            if part is None:
                continue
            source, total = sources[position], totals[position]
            dim = call.in_dims[position] if position < len(call.in_dims) else None
            if total is None:
                dtype = sum_dtype(source) if dim is None else source.dtype
                like = source if part.is_sparse else part  # `part` is batched when the upstream gradient is
                total = totals[position] = like.new_zeros(source.shape, dtype=dtype)
            (total if dim is None else total.narrow(dim, start, count)).add_(part)

    def _require_same_values(self, outputs: list[Any]) -> None:
        for slot, before in self._corners.items():
            if before.numel() == 0:
                continue
            # Loose, because a rerun may use other kernels or add in another order.
            eps = torch.finfo(before.dtype).eps
            tolerance = eps**0.5 * float(before.abs().nan_to_num(0, 0).max()) + 16 * eps
            now = _corner(outputs[slot])
            before = before[tuple(map(slice, now.shape))]  # a chunk may have fewer rows than the corner
            if not now.isclose(before, 0, tolerance, equal_nan=True).all():
                raise RuntimeError(_changed("gives other values than it gave"))


class _Attach(torch.autograd.Function):
    """Ties finished outputs to their sources."""

    @staticmethod
    def forward(ctx: Any, rerun: _Rerun, outputs: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.rerun = rerun
        ctx.save_for_backward(*sources)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rerun.gradients(ctx.saved_tensors, ctx.needs_input_grad[2:], grads)
