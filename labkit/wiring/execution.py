"""One call of an op on plain tensors: check, make the outputs, choose a kernel and launch it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.base.explaining import quote_line
from labkit.base.numba_internals.functions import Jitted
from labkit.kernel import UnknownGrid, Uses, default_grid, effects_of
from labkit.runtime import record_launch, runs_tuned, use_huge_pages
from labkit.wiring.batch import ONE_SAMPLE, Batch, Extent, Grid
from labkit.wiring.definition import Call, Definition, Values
from labkit.wiring.rules import definition_of
from labkit.wiring.samples import Samples

SIXTEEN_BIT = (torch.float16, torch.bfloat16)


class LaunchPlan(NamedTuple):
    """One sample's launch. `args` are the inputs and then the outputs."""

    kernel: Jitted
    blocks: Extent
    threads: Extent
    args: Values
    shared_bytes: int


def describe_outputs(call: Call, inputs: Values) -> tuple[Tensor, ...]:
    """Empty tensors like those that `execute` returns. It takes fake tensors too."""
    batch = Batch(call.levels, inputs)
    if call.levels:
        inputs = [v.new_zeros(batch.sample_shape(v)) if isinstance(v, Tensor) else v for v in inputs]
    starts = call.op.starting_outputs(inputs)
    return tuple(t.new_empty((*call.leading_shape(batch, k), *t.shape)) for k, t in enumerate(starts))


def execute(call: Call, inputs: Values) -> tuple[Tensor, ...]:
    op = call.op
    if call.validate and op.rules.validation:
        op.rules.validation(*inputs)
    if not call.levels:
        return fill(op, ONE_SAMPLE, inputs, op.starting_outputs(inputs))
    batch = Batch(call.levels, inputs)
    if not batch.size:
        return tuple(output.zero_() for output in describe_outputs(call, inputs))
    return fill(op, batch, inputs, _batch_of_starts(call, batch, inputs))


def fill(op: Definition, batch: Batch, inputs: Values, starts: list[Tensor]) -> tuple[Tensor, ...]:
    """The outputs, from their starting values. A start that only this list holds is written in place."""
    outputs = _writable(starts)
    use_huge_pages(outputs)
    tuned = op.rules.cpu
    if tuned and runs_tuned(outputs[0]) and tuned(batch, *inputs, *outputs) is not NotImplemented:
        record_launch()
    elif not op.rules.launch or op.rules.launch(batch, *inputs, *outputs) is NotImplemented:
        kernel, blocks, threads, args, shared_bytes = plan(op, batch, inputs, outputs)
        batch.launch(kernel, blocks, threads, *args, shared_bytes=shared_bytes)
        for position, output in enumerate(outputs, -len(outputs)):
            if args[position] is not output:
                output.copy_(args[position])
    return outputs


def _batch_of_starts(call: Call, batch: Batch, inputs: Values) -> list[Tensor]:
    if not call.summed:
        # With x shared, `empty_like(x)` would make one tensor, which would then be copied for each sample.
        shared = (
            isinstance(v, Tensor) and v.is_floating_point() and v.shape[: call.levels] != batch.shape
            for v in inputs
        )
        inputs = [batch.expand(v) if is_shared else v for v, is_shared in zip(inputs, shared, strict=True)]
    with Samples(batch) as samples:
        starts = samples.show(call.op.starting_outputs(samples.hide(inputs)))
    return [samples.total(start, call.leading_shape(batch, k)) for k, start in enumerate(starts)]


def _writable(starts: list[Tensor]) -> tuple[Tensor, ...]:
    """Each start in contiguous memory that nothing else can see. It empties the list."""
    outputs = []
    while starts:
        start = starts.pop(0).detach()
        if not (start.is_contiguous() and internals.is_sole_owner(start)):
            own = start.new_empty(start.shape)
            use_huge_pages([own])
            start = own.copy_(start)
        outputs.append(start)
    return tuple(outputs)


class _Form:
    """What an op's kernel does with arguments of certain ranks."""

    def __init__(self, op: Definition, ranks: tuple[int | None, ...], inputs: int) -> None:
        self.effects = effects_of(op.reading, ranks)
        for name, use in zip(self.effects.names[:inputs], self.effects.uses, strict=False):
            if use.write:
                raise ValueError(
                    f"op {op.name} writes to its input `{name}`, which autograd and vmap would not notice. "
                    f"Write to an output instead: `outputs` may return {name}.clone().\n"
                    + quote_line(*use.write)
                )

    @functools.cached_property
    def grid(self) -> Callable[[Values], tuple[Extent, Extent]]:
        return default_grid(self.effects)


def _form(op: Definition, args: Values, outputs: int, levels: int) -> _Form:
    key = outputs, *[arg.ndim - levels if isinstance(arg, Tensor) else None for arg in args]
    return op.found.derived.get(key) or op.derived(key, lambda: _Form(op, key[1:], len(args) - outputs))


def plan(op: Definition, batch: Batch, inputs: Values, outputs: Sequence[Tensor]) -> LaunchPlan:
    args, levels = [*op.passed(inputs), *outputs], batch.levels
    form = _form(op, args, len(outputs), levels)
    if not op.grid:
        blocks, threads, shared_bytes = _default_grid(op, form, args)
    elif levels:
        with Samples(batch) as samples:
            blocks, threads, shared_bytes = op.given_grid(samples.hide(inputs))
    else:
        blocks, threads, shared_bytes = op.given_grid(inputs)
    for position, value in enumerate(args):
        if isinstance(value, Tensor) and (value.dtype in SIXTEEN_BIT or not value.is_contiguous()):
            for level in range(levels):
                if value.stride(level) == 0:  # An expanded tensor is shared after all.
                    value = value.narrow(level, 0, 1)
            dtype = kernel_dtype(value.dtype, form.effects.uses[position])
            args[position] = value.to(dtype).contiguous()
    return LaunchPlan(op.reading.kernel, blocks, threads, args, shared_bytes)


def kernel_dtype(dtype: torch.dtype, uses: Uses) -> torch.dtype:
    """The dtype in which the kernel gets a tensor. numba has no bfloat16 arrays, and no 16-bit atomics."""
    widened = dtype == torch.bfloat16 or (dtype == torch.float16 and uses.has_atomics)
    return torch.float32 if widened else dtype


def sample_grid(op: Definition, inputs: Values, outputs: Values) -> Grid:
    """One sample's blocks, threads and bytes of dynamic shared memory. Of the outputs, only shapes count."""
    if op.grid:
        return op.given_grid(inputs)
    args = [*op.passed(inputs), *outputs]
    return _default_grid(op, _form(op, args, len(outputs), 0), args)


def _default_grid(op: Definition, form: _Form, args: Values) -> Grid:
    try:
        blocks, threads = form.grid(args)
        return blocks, threads, 0
    except UnknownGrid as unknown:
        place = f"\n{quote_line(*unknown.line)}" if unknown.line else definition_of(op.reading.kernel.py_func)
        raise ValueError(
            f"labkit cannot tell how many threads op {op.name} needs, because {unknown.reason}. "
            f"Give labkit.op a grid=, which takes the inputs and returns (blocks, threads).{place}"
        ) from None
