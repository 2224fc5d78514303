"""What is computed on each chunk in a backward pass: a rerun of the function, and its derivatives."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.batching.chunked_call import ChunkedCall, Span
from labkit.batching.closures import under_batching
from labkit.batching.fingerprints import Fingerprint, Fingerprinter, OutputSummary
from labkit.batching.first_pass import FirstPass

PASS_IT_IN = "Pass such values as arguments with in_dims=None."


class Stage(Protocol):
    """A function of a chunk. Inputs with no axis are shared, and outputs with none are summed over chunks."""

    in_dims: list[int | None]
    out_dims: list[int | None]
    # The number of derivatives that it takes.
    order: int

    def __call__(self, span: Span, pieces: Sequence[Tensor], keep_graph: bool) -> list[Tensor | None]: ...


class Rerun:
    """The function again, from its arguments and closed-over tensors to its outputs and rewritten rows."""

    order = 0

    def __init__(self, call: ChunkedCall, first: FirstPass) -> None:
        self._call, self._first, self._rewritten = call, first, sorted(first.rewritten)
        self.in_dims = call.in_dims + [None] * len(first.closed_over)
        self.out_dims = call.out_dims + [call.in_dims[position] for position in self._rewritten]
        self.start_pass()

    def start_pass(self) -> None:
        self._fingerprinter, self._unused = Fingerprinter(), set(self._first.closed_over)

    def finish_pass(self) -> None:
        if self._unused:
            raise changed("no longer uses a tensor that it closed over")

    def run(self, span: Span, pieces: Sequence[Tensor]) -> list[object]:
        call, arguments = self._call, len(self._call.in_dims)
        closed_over = dict(zip(self._first.closed_over, pieces[arguments:], strict=True))

        def stand_in(tensor: Tensor) -> Tensor:
            self._unused.discard(id(tensor))
            return closed_over.get(id(tensor), tensor)

        self._fingerprinter.start_chunk()
        with call.original_autocast(), internals.saved_tensor_hooks_paused():
            watch = under_batching(stand_in), self._fingerprinter.run
            outputs, rewritten = call.run(pieces[:arguments], span.alone, watch)
        return [*outputs, *(rewritten.get(position, pieces[position]) for position in self._rewritten)]

    def __call__(self, span: Span, pieces: Sequence[Tensor], keep_graph: bool) -> list[Tensor | None]:
        outputs = self.run(span, pieces)
        if span in self._first.fingerprints:
            self._require_unchanged(outputs[: len(self._call.out_dims)], self._first.fingerprints[span])
        self._fingerprinter.constants.clear()
        # Every chunk gives the same unmapped output, which must count once.
        counts = [dim is not None or not span.start for dim in self.out_dims]
        return [each if isinstance(each, Tensor) and counts[k] else None for k, each in enumerate(outputs)]

    def _require_unchanged(self, outputs: Sequence[object], before: Fingerprint) -> None:
        now = self._fingerprinter.finish_chunk(outputs)
        as_many = len(now.outputs) == len(before.outputs)
        if as_many and not all(map(OutputSummary.agrees_with, before.outputs, now.outputs)):
            raise changed("gives other values than it gave")
        if now.operations != before.operations or not as_many:
            raise changed("hands torch other operations or numbers than it did")
        if not self._fingerprinter.constants <= self._first.fingerprinter.constants:
            raise changed("reads other values than it read")


def changed(how: str) -> RuntimeError:
    return RuntimeError(
        f"chunked_vmap reruns fn in backward, but fn {how} in forward. Something that it reads has changed: "
        f"a loop variable, a closed-over tensor, or train/eval mode. {PASS_IT_IN}"
    )


class Backward:
    """From a stage's inputs and the gradients of its `given` outputs, to those of its `wanted` inputs."""

    def __init__(self, stage: Stage, wanted: Sequence[bool], given: Sequence[bool]) -> None:
        self._stage, self._wanted = stage, wanted
        self._given = [slot for slot, is_given in enumerate(given) if is_given]
        self.in_dims = stage.in_dims + [stage.out_dims[slot] for slot in self._given]
        self.out_dims, self.order = stage.in_dims, stage.order + 1

    def __call__(self, span: Span, pieces: Sequence[Tensor], keep_graph: bool) -> list[Tensor | None]:
        inputs, grads = pieces[: len(self._wanted)], pieces[len(self._wanted) :]
        outputs = self._stage(span, inputs, True)
        pairs = [(outputs[slot], grad) for slot, grad in zip(self._given, grads, strict=True)]
        return gradients(pairs, inputs, self._wanted, keep_graph)


def gradients(
    pairs: Sequence[tuple[Tensor | None, Tensor]],
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    keep_graph: bool,
) -> list[Tensor | None]:
    """The gradients of the wanted inputs, given (output, its gradient) pairs."""
    tracked = [(output, grad) for output, grad in pairs if output is not None and output.requires_grad]
    targets = [tensor for tensor, want in zip(inputs, wanted, strict=True) if want]
    if not tracked or not targets:
        return [None] * len(inputs)
    outputs, grads = zip(*tracked, strict=True)
    found = iter(torch.autograd.grad(outputs, targets, grads, allow_unused=True, create_graph=keep_graph))
    return [next(found) if want else None for want in wanted]
