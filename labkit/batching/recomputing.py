"""A chunked forward pass that saves nothing, and backward passes that rerun one chunk at a time.

Checkpointing each chunk and concatenating would hold every output and every input gradient twice, and a
graph per chunk. Here results are written in place, so working memory does not depend on the number of rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.batching.budget import BudgetChunker
from labkit.batching.chunked_call import ChunkedCall, Chunker, Span, resized
from labkit.batching.closures import ModuleSnapshot
from labkit.batching.draws import RandomState
from labkit.batching.effects import Dims, StartAgain
from labkit.batching.fingerprints import summary_of
from labkit.batching.first_pass import FirstPass
from labkit.batching.stages import PASS_IT_IN, Backward, Rerun, Stage, changed, gradients
from labkit.batching.trials import Trial


def run_with_recomputation(chunker: Chunker, budget: int | None) -> list[Any]:
    """The flattened outputs for all rows."""
    call = chunker.call
    first, random_state = FirstPass(call), call.effects.draws.state()
    call.effects.journal = {} if torch.is_grad_enabled() else None
    outputs: list[Any] = []
    originals = list(call.inputs)
    for span, (pieces, rewritten) in chunker.each(lambda span: first.run(span, call.inputs)):
        if span.start == 0:
            outputs = [_room_for_all(p, dim, call.rows) for p, dim in zip(pieces, call.out_dims, strict=True)]
        for slot, dim in enumerate(call.out_dims):
            if dim is not None:
                span.of(outputs[slot], dim).copy_(pieces[slot])
        for position in rewritten:
            argument = call.inputs[position]
            if originals[position] is argument and first.needs_backward():
                originals[position] = argument.clone()  # for the rerun
                argument.copy_(originals[position])  # torch refuses a leaf here, while it is still unchanged
            span.of(argument.detach(), call.in_dims[position] or 0).copy_(rewritten[position])
        del pieces, rewritten  # or they would live through the next chunk

    if first.needs_backward():
        replay, targets = _StageRunner(call, first, random_state, budget), sorted(first.rewritten)
        results = [*outputs, *(call.inputs[position].detach() for position in targets)]
        results = _attach(replay, replay.rerun, results, first.sources(originals))
        for position, rows in zip(targets, results[len(outputs) :], strict=True):
            call.inputs[position].copy_(rows)  # The same memory: this only tells autograd.
        outputs = results[: len(outputs)]
    call.inputs.clear()  # autograd holds them from here, and frees them after backward
    return outputs


def _room_for_all(piece: Any, dim: int | None, rows: int) -> Any:
    if dim is None:
        return piece.clone() if isinstance(piece, Tensor) else piece
    return piece.new_empty(resized(piece, dim, rows))


def trial_like(call: ChunkedCall, row: Span) -> Trial:
    """A chunk's forward pass, and its backward pass if it has one."""
    first = FirstPass(call)
    # A copy of the row, which shows even a write that cannot be stopped beforehand.
    pairs = zip(call.inputs, call.in_dims, strict=True)
    copies = [tensor if dim is None else row.of(tensor, dim).clone() for tensor, dim in pairs]
    first.run(row._replace(start=0), copies)
    has_backward, rerun = first.needs_backward(), Rerun(call, first)
    sources = [*call.inputs, *first.closed_over.values()]

    def run(span: Span) -> None:
        if not has_backward:
            with torch.no_grad(), call.original_autocast():
                call.run(span.cut(sources, rerun.in_dims), span.alone)
            return
        # One thread, so that CUDA's backward pass is recorded in order.
        with torch.autograd.set_multithreading_enabled(False):
            pieces = span.cut(_leaves(sources), rerun.in_dims)
            outputs = [o for o in rerun.run(span, pieces) if isinstance(o, Tensor) and o.requires_grad]
            for output in outputs:
                summary_of(output)
            wanted = [source.requires_grad for source in sources]
            gradients([(output, torch.ones_like(output)) for output in outputs], pieces, wanted, False)

    passes = " with its backward pass" if has_backward else ""
    return _trial(call, run, sources if has_backward else [], rerun.in_dims, passes)


def _trial(
    call: ChunkedCall, run: Callable[[Span], None], sources: Sequence[Tensor], dims: Dims, passes: str
) -> Trial:
    shared = [t for t, dim in zip(sources, dims, strict=False) if t.requires_grad and dim is None]
    # Float32 totals for 16-bit gradients, and copies of the random state and of shared memory.
    held = sum(t.numel() * _sum_dtype(t).itemsize for t in shared if _sum_dtype(t) != t.dtype)
    held += 5 * sum(state.nbytes for state in call.effects.draws.state())
    held += 2 * sum(copy.nbytes() for _, copy in (call.effects.journal or {}).values()) if sources else 0
    return Trial(run, held, {id(tensor): tensor.nbytes for tensor in shared}, passes)


def _sum_dtype(tensor: Tensor) -> torch.dtype:
    """A 16-bit running total stops growing after a few hundred chunks."""
    return torch.promote_types(tensor.dtype, torch.float32)


def _leaves(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Stand-ins end a chunk's backward pass, so the originals' hooks and graphs run once, on the total."""
    return [tensor.detach().requires_grad_() if tensor.requires_grad else tensor for tensor in tensors]


class _StageRunner:
    """Runs a stage on every chunk, under the conditions of the forward pass."""

    def __init__(self, call: ChunkedCall, first: FirstPass, random_state: RandomState, budget: int | None):
        self._call, self._first, self._random_state, self._budget = call, first, random_state, budget
        self.rerun, self._modules = Rerun(call, first), ModuleSnapshot()
        draws = call.effects.draws
        self._drew = draws.randomness == "different" and draws.drew_since(random_state)

    def __call__(self, stage: Stage, tensors: Sequence[Tensor], keep_graph: bool) -> list[Tensor | None]:
        """The stage's outputs for all rows. They are gradients, of the first of `tensors`."""
        if self._first.unreachable:
            raise RuntimeError(
                "chunked_vmap cannot deliver the gradient of a tensor that fn closes over and hands straight "
                f"to a torch.func derivative or to TorchScript. {PASS_IT_IN}"
            )
        stand_ins = [t.view_as(t) for t in tensors] if keep_graph else _leaves(tensors)
        totals: list[Tensor | None] = [None] * len(stage.out_dims)

        def add_chunks() -> None:
            for span, parts in self._chunks(stage, stand_ins, keep_graph):
                for slot, dim in enumerate(stage.out_dims):
                    totals[slot] = _added(totals[slot], parts[slot], tensors[slot], span, dim)
                del parts

        effects = self._call.effects
        self._call.inputs[:] = stand_ins[: len(self._call.in_dims)]
        try:
            with effects.draws.undone(), effects.rewound():
                effects.draws.restore(self._random_state)
                self.rerun.start_pass()
                self._modules.run(add_chunks)
        except StartAgain as signal:
            if signal.effects is not effects:
                raise
            raise changed("writes in place to more than it did") from None
        finally:
            self._call.inputs.clear()
        self.rerun.finish_pass()
        return [total if total is None else total.to(tensors[k].dtype) for k, total in enumerate(totals)]

    def _chunks(
        self, stage: Stage, tensors: Sequence[Tensor], keep_graph: bool
    ) -> Iterator[tuple[Span, list[Tensor | None]]]:
        call, spans = self._call, self._first.fingerprints

        def run(span: Span, stage: Stage = stage) -> list[Tensor | None]:
            with torch.enable_grad():
                return stage(span, span.cut(tensors[: len(stage.in_dims)], stage.in_dims), keep_graph)

        def run_in_trial(span: Span) -> None:
            with torch.autograd.set_multithreading_enabled(False):
                run(span)

        def prepare(row: Span) -> Trial:
            run(row)
            return _trial(call, run_in_trial, tensors, stage.out_dims, " with its higher derivatives")

        if stage.order == 1 or self._budget is None or call.effects.one_at_a_time:
            return ((span, run(span)) for span in call.effects.draws.alike(spans))
        # The forward pass chose its chunks for first derivatives, and higher ones need more memory.
        if self._drew:
            raise RuntimeError(
                "memory_budget cannot be kept in a second derivative with randomness='different': smaller "
                "chunks would draw other numbers. Use chunk_size, or take the first derivative inside fn."
            )
        with call.effects.draws.undone():
            for span in call.effects.draws.alike(spans):
                run(span, self.rerun)  # Only these chunks have fingerprints.
        return BudgetChunker(call, max(span.rows for span in spans), self._budget, prepare).each(run)


def _added(
    total: Tensor | None, part: Tensor | None, source: Tensor, span: Span, dim: int | None
) -> Tensor | None:
    if part is None:
        return total
    if total is None:
        like = source if part.is_sparse else part  # `part` is batched when the upstream gradient is
        total = like.new_zeros(source.shape, dtype=_sum_dtype(source) if dim is None else source.dtype)
    (total if dim is None else span.of(total, dim)).add_(part)
    return total


def _attach(
    replay: _StageRunner, stage: Stage, results: Sequence[Any], sources: Sequence[Tensor]
) -> list[Any]:
    """A stage's finished results, tied to its inputs for autograd."""
    floats = [
        r if isinstance(r, Tensor) and (r.is_floating_point() or r.is_complex()) else None for r in results
    ]
    attached = _Attach.apply((replay, stage, floats), *sources)
    return [result if tied is None else tied for result, tied in zip(results, attached, strict=True)]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, held: tuple[_StageRunner, Stage, list[Tensor | None]], *sources: Tensor) -> Any:
        ctx.replay, ctx.stage, results = held
        ctx.save_for_backward(*sources)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        stage = Backward(ctx.stage, ctx.needs_input_grad[1:], [grad is not None for grad in grads])
        tensors = [*ctx.saved_tensors, *(grad for grad in grads if grad is not None)]
        create_graph = torch.is_grad_enabled()
        if create_graph and any(internals.is_wrapped(t) or internals.is_legacy_batched(t) for t in tensors):
            return None, *ctx.replay(stage, tensors, True)  # This Function has no batching rule.
        with torch.no_grad():
            results = ctx.replay(stage, tensors, False)
        return None, *(_attach(ctx.replay, stage, results, tensors) if create_graph else results)
