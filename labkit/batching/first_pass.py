"""The forward pass of a chunk that will be rerun: it keeps no graph, and notes what a rerun needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from labkit.base import torch_internals as internals
from labkit.batching.chunked_call import ChunkedCall, Span
from labkit.batching.closures import leaves_behind, under_batching
from labkit.batching.effects import Mapped
from labkit.batching.fingerprints import Fingerprint, Fingerprinter
from labkit.batching.writes import tensors_among


class FirstPass:
    """Runs chunks forward, and notes what the function closes over and what it does."""

    def __init__(self, call: ChunkedCall) -> None:
        self._call = call
        # The closed-over tensors that need a gradient, by id.
        self.closed_over: dict[int, Tensor] = {}
        # Leaves that the outputs depend on by a route that cannot be watched, and so cannot be rerun.
        self.unreachable: dict[int, Tensor] = {}
        # The arguments whose rewritten rows need a gradient.
        self.rewritten: set[int] = set()
        self.fingerprinter = Fingerprinter()
        self.fingerprints: dict[Span, Fingerprint] = {}

    def sources(self, inputs: list[Tensor]) -> list[Tensor]:
        return [*inputs, *self.closed_over.values(), *self.unreachable.values()]

    def needs_backward(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in self.sources(self._call.inputs))

    def run(self, span: Span, inputs: list[Tensor]) -> Mapped:
        """The outputs of one chunk of `inputs`, with no graph.

        Every chunk is watched, because with `switch` inside, each may use other parameters.
        """
        call = self._call
        if not torch.is_grad_enabled():
            return call.run(span.cut(inputs, call.in_dims), span.alone)
        # A graph is built and dropped, so that the function meets the same conditions as in its rerun.
        first_node = internals.next_node_number()
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        chunk, own_leaves = span.cut(inputs, call.in_dims), set(map(id, inputs))
        closed_over: dict[int, Tensor] = {}
        stand_ins: dict[int, Tensor] = {}
        views: list[Tensor] = []

        def stand_in(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad or id(tensor) in own_leaves:
                return tensor
            node = tensor.grad_fn
            if node is not None and first_node <= internals.node_number(node) < internals.next_node_number():
                return tensor
            if id(tensor) not in stand_ins:
                closed_over[id(tensor)] = tensor
                with internals.transforms_paused():  # Parameter, because vmap forbids requires_grad_.
                    stand_ins[id(tensor)] = nn.Parameter(tensor.detach())
                own_leaves.add(id(stand_ins[id(tensor)]))
            return stand_ins[id(tensor)]

        def run(operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = self.fingerprinter.run(operation, args, kwargs)
            if not torch.is_grad_enabled():  # A view of a parameter then looks like a parameter itself.
                views.extend(tensor for tensor in tensors_among(result) if tensor.requires_grad)
                own_leaves.update(map(id, views))
            return result

        self.fingerprinter.start_chunk()
        with call.original_autocast(), internals.saved_tensor_hooks_paused():
            outputs, rewritten = call.run(chunk, span.alone, (under_batching(stand_in), run))
        self.closed_over |= closed_over
        self.rewritten |= {position for position, rows in rewritten.items() if rows.requires_grad}
        self.fingerprints[span] = self.fingerprinter.finish_chunk(outputs)
        for leaf in leaves_behind(t for t in (*outputs, *rewritten.values()) if isinstance(t, Tensor)):
            if id(leaf) not in own_leaves:
                self.unreachable[id(leaf)] = leaf
        return Mapped(
            [output.detach() if isinstance(output, Tensor) else output for output in outputs],
            {position: rows.detach() for position, rows in rewritten.items()},
        )
