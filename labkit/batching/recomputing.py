"""A chunked forward pass that saves nothing, and a backward pass that reruns one chunk at a time.

Checkpointing each chunk and concatenating would hold every output and every input gradient twice, and a
graph per chunk. Here results are written in place, so working memory does not depend on the number of rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from labkit.base import torch_internals as internals
from labkit.batching.chunked_call import ChunkedCall
from labkit.batching.closures import Swap, leaves_behind, running_modules, state_of
from labkit.batching.fingerprints import Fingerprint, Fingerprinter

_PASS_IT_IN = "Pass such values as arguments with in_dims=None."


class FirstPass:
    """Runs chunks forward, and notes what the function closes over and what it does."""

    def __init__(self, call: ChunkedCall) -> None:
        self._call = call
        # The closed-over tensors that need a gradient, by id.
        self.closed_over: dict[int, Tensor] = {}
        # Leaves that the outputs depend on by a route that cannot be watched, and so cannot be rerun.
        self.unreachable: dict[int, Tensor] = {}
        self.fingerprinter = Fingerprinter()
        self.fingerprints: list[Fingerprint] = []

    def run(self, start: int, count: int) -> list[Any]:
        """The outputs of one chunk, with no graph.

        Every chunk is watched, because with `switch` inside, each may use other parameters.
        """
        call = self._call
        if not torch.is_grad_enabled():
            return call.run(call.cut(call.inputs, start, count))
        # A graph is built and dropped, so that the function meets the same conditions as in its rerun.
        first_node = internals.next_node_number()
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in call.inputs]
        chunk, own_leaves = call.cut(inputs, start, count), set(map(id, inputs))
        stand_ins: dict[int, Tensor] = {}

        def stand_in(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad or id(tensor) in own_leaves:
                return tensor
            node = tensor.grad_fn
            if node is not None and first_node <= internals.node_number(node) < internals.next_node_number():
                return tensor
            if id(tensor) not in stand_ins:
                self.closed_over[id(tensor)] = tensor
                with internals.transforms_paused():  # Parameter, because vmap forbids requires_grad_.
                    stand_ins[id(tensor)] = nn.Parameter(tensor.detach())
                own_leaves.add(id(stand_ins[id(tensor)]))
            return stand_ins[id(tensor)]

        with call.original_autocast(), internals.saved_tensor_hooks_paused():
            outputs = call.run(chunk, (_under_batching(stand_in), self.fingerprinter.observe))
        self.fingerprints.append(self.fingerprinter.finish_chunk(outputs))
        for leaf in leaves_behind(output for output in outputs if isinstance(output, Tensor)):
            if id(leaf) not in own_leaves:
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
    first, random_state = FirstPass(call), call.random_state()
    outputs: list[Any] = []
    for start, count in call.spans(chunk_size):
        pieces = first.run(start, count)
        if start == 0:
            outputs = [_room_for_all(p, dim, call.rows) for p, dim in zip(pieces, call.out_dims, strict=True)]
        for slot, dim in enumerate(call.out_dims):
            if dim is not None:
                outputs[slot].narrow(dim, start, count).copy_(pieces[slot])
        del pieces  # or it would live through the next chunk

    sources = [*call.inputs, *first.closed_over.values(), *first.unreachable.values()]
    slots = [slot for slot, output in enumerate(outputs) if _is_differentiable(output)]
    if slots and torch.is_grad_enabled() and any(source.requires_grad for source in sources):
        rerun = _Rerun(call, first, chunk_size, random_state, slots)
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


def _is_differentiable(output: object) -> bool:
    return isinstance(output, Tensor) and (output.is_floating_point() or output.is_complex())


class ChunkGradients:
    """Reruns chunks with autograd on, against stand-ins for the tensors that need a gradient."""

    def __init__(
        self, call: ChunkedCall, first: FirstPass, sources: Sequence[Tensor], wanted: Sequence[bool]
    ):
        self._call = call
        self._keep_graph = torch.is_grad_enabled()  # on in backward only for create_graph=True
        # Stand-ins end the inner backward pass, so the originals' hooks and graphs run once, on the total.
        self._stand_ins = [
            source.view_as(source) if self._keep_graph else source.detach().requires_grad_(want)
            for source, want in zip(sources, wanted, strict=True)
        ]
        self._closed_over = dict(zip(first.closed_over, self._stand_ins[len(call.in_dims) :], strict=True))
        self.unused = set(self._closed_over)
        self.fingerprinter = Fingerprinter()
        self.positions = [position for position, want in enumerate(wanted) if want]

    def forward(self, start: int, count: int) -> tuple[list[Tensor], list[Any]]:
        """The tensors to differentiate with respect to, and the flattened outputs of the chunk."""
        call, arguments = self._call, len(self._call.in_dims)

        def stand_in(tensor: Tensor) -> Tensor:
            self.unused.discard(id(tensor))
            return self._closed_over.get(id(tensor), tensor)

        with torch.enable_grad(), call.original_autocast(), internals.saved_tensor_hooks_paused():
            chunk = call.cut(self._stand_ins[:arguments], start, count)
            outputs = call.run(chunk, (_under_batching(stand_in), self.fingerprinter.observe))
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


def _changed(how: str) -> RuntimeError:
    return RuntimeError(
        f"chunked_vmap reruns fn in backward, but fn {how} in forward. Something that it reads has changed: "
        f"a loop variable, a closed-over tensor, or train/eval mode. {_PASS_IT_IN}"
    )


class _ModuleSnapshot(nn.ModuleList):
    """The running modules, with the tensors that they hold now, which `functional_call` may have lent."""

    def __init__(self) -> None:
        super().__init__(running_modules())
        self._states = [state_of(module) for module in self]

    def run(self, work: Callable[[], None]) -> None:
        lent: dict[str, Tensor] = {}
        for number, (module, state) in enumerate(zip(self, self._states, strict=True)):
            now = state_of(module)
            lent |= {
                f"{number}.{name}": tensor for name, tensor in state.items() if now.get(name) is not tensor
            }
        torch.func.functional_call(self, lent, (work,), tie_weights=False)

    def forward(self, work: Callable[[], None]) -> None:
        work()


class _Rerun:
    """The backward pass of one call."""

    def __init__(
        self,
        call: ChunkedCall,
        first: FirstPass,
        chunk_size: int,
        random_state: list[Tensor] | None,
        slots: list[int],
    ) -> None:
        self._call, self._first, self._chunk_size = call, first, chunk_size
        self._random_state, self._slots = random_state, slots
        self._modules = _ModuleSnapshot()

    def gradients(
        self, sources: Sequence[Tensor], wanted: Sequence[bool], grads: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        call = self._call
        if self._first.unreachable:
            raise RuntimeError(
                "chunked_vmap cannot deliver the gradient of a tensor that fn closes over and hands straight "
                f"to a torch.func derivative or to TorchScript. {_PASS_IT_IN}"
            )
        chunks = ChunkGradients(call, self._first, sources, wanted)
        upstream = {slot: grad for slot, grad in zip(self._slots, grads, strict=True) if grad is not None}
        totals: list[Tensor | None] = [None] * len(sources)

        def add_chunks() -> None:
            for start, count in call.spans(self._chunk_size):
                self._add_chunk(chunks, upstream, sources, totals, start, count)

        with call.random_state_kept():
            call.set_random_state(self._random_state)
            self._modules.run(add_chunks)
        if chunks.unused:
            raise _changed("no longer uses a tensor that it closed over")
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
        self._require_unchanged(
            chunks.fingerprinter, outputs, self._first.fingerprints[start // self._chunk_size]
        )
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

    def _require_unchanged(
        self, fingerprinter: Fingerprinter, outputs: list[Any], before: Fingerprint
    ) -> None:
        now = fingerprinter.finish_chunk(outputs)
        if len(now.sums) == len(before.sums) and not now.has_outputs_of(before):
            raise _changed("gives other values than it gave")
        if now.operations != before.operations or len(now.sums) != len(before.sums):
            raise _changed("hands torch other operations or numbers than it did")
        if not fingerprinter.constants <= self._first.fingerprinter.constants:
            raise _changed("reads other values than it read")
        fingerprinter.constants.clear()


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
