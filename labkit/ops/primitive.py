"""The one mechanism that wires every kernel into autograd, vmap and torch.compile.

A primitive is a launch with a name. It runs inside one private custom op, so that torch.compile can trace it,
and that op runs inside one autograd.Function, so that torch.func can transform it. A backward pass is made of
primitives too, which is what lets `vmap(grad(f))` batch it. Lesson 2 builds this wiring by hand.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from labkit.ops.batch import Batch
from labkit.runtime.jobs import use_huge_pages

Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class Call:
    """Everything about a call but its tensors."""

    name: str
    options: tuple[float, ...] = ()
    levels: int = 0
    # For a gradient primitive: the arguments that it returns gradients for, each shaped like its argument.
    wanted: tuple[int, ...] = ()

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _Kernel.apply(self, *tensors)

    def then(self, primitive: "Primitive", *options: float, wanted: Sequence[int] = ()) -> "Call":
        """A call of another primitive on the same batch."""
        return Call(primitive.name, options, self.levels, tuple(wanted))


@dataclass(frozen=True)
class Primitive:
    name: str
    # (call, batch, *tensors) -> empty, contiguous outputs. Runs on fake tensors too.
    allocate: Callable[..., list[Tensor]]
    # (call, batch, outputs, *tensors): checks values, then fills the outputs.
    run: Callable[..., None]
    # (call, needs, tensors, *output gradients) -> a gradient per tensor. A string says why there is none.
    backward: Callable[..., Gradients] | str
    # A string says why vmap is refused.
    no_vmap: str | None = None

    def __post_init__(self) -> None:
        _primitives[self.name] = self

    def __call__(self, *tensors: Tensor, options: tuple[float, ...] = ()) -> tuple[Tensor, ...]:
        return Call(self.name, options)(*tensors)


_primitives: dict[str, Primitive] = {}


def allocate_gradients(call: Call, batch: Batch, *tensors: Tensor) -> list[Tensor]:
    """`allocate` for a gradient primitive. Sums are kept in the first argument's dtype, never in 16 bits."""
    return [tensors[0].new_empty(tensors[position].shape) for position in call.wanted]


def gradients_from(primitive: Primitive) -> Callable[..., Gradients]:
    """`backward` by one gradient primitive, which takes the same arguments and then the output's gradient."""

    def backward(call: Call, needs: Sequence[bool], tensors: Sequence[Tensor], upstream: Tensor) -> Gradients:
        wanted = [position for position, needed in enumerate(needs) if needed]
        found = dict(
            zip(wanted, call.then(primitive, *call.options, wanted=wanted)(*tensors, upstream), strict=True)
        )
        return [found[i].to(tensor.dtype) if i in found else None for i, tensor in enumerate(tensors)]

    return backward


def _allocate(
    name: str, tensors: list[Tensor], options: list[float], levels: int, wanted: list[int]
) -> list[Tensor]:
    call = Call(name, tuple(options), levels, tuple(wanted))
    return _primitives[name].allocate(call, Batch(levels, tensors), *tensors)


@torch.compiler.disable  # After a graph break, Dynamo would otherwise trace into NumPy and numba.
def _run(
    name: str, tensors: list[Tensor], options: list[float], levels: int, wanted: list[int]
) -> list[Tensor]:
    call, batch = Call(name, tuple(options), levels, tuple(wanted)), Batch(levels, tensors)
    outputs = _primitives[name].allocate(call, batch, *tensors)
    use_huge_pages(outputs)
    _primitives[name].run(call, batch, outputs, *tensors)
    return outputs


_library = torch.library.Library("labkit", "FRAGMENT")
_library.define("run(str name, Tensor[] tensors, float[] options, int levels, int[] wanted) -> Tensor[]")
_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("labkit::run", _allocate, lib=_library)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        call, *tensors = args
        return tuple(torch.ops.labkit.run.default(call.name, tensors, call.options, call.levels, call.wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        backward = _primitives[ctx.call.name].backward
        if isinstance(backward, str):
            raise NotImplementedError(backward)
        return None, *backward(ctx.call, ctx.needs_input_grad[1:], ctx.saved_tensors, *upstream)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            f"{ctx.call.name} has no forward-mode derivative. Use backward, grad, vjp or jacrev."
        )

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], call: Call, *tensors: Tensor) -> tuple[Any, Any]:
        if reason := _primitives[call.name].no_vmap:
            raise NotImplementedError(reason)
        stacked = []
        for position, (tensor, dim) in enumerate(zip(tensors, in_dims[1:], strict=True)):
            if dim is not None:
                stacked.append(tensor.movedim(dim, 0))
            elif position in call.wanted:
                # Per-sample gradients: the argument is shared, but its gradient is not.
                stacked.append(tensor.expand(info.batch_size, *tensor.shape))
            else:
                stacked.append(tensor.unsqueeze(0))
        # Through `apply`, not the op, so that autograd and any outer vmap see the call.
        outputs = replace(call, levels=call.levels + 1)(*stacked)
        return outputs, (0,) * len(outputs)


# `apply` looks up this signature on every call, and building it takes longer than a small launch.
_Kernel.forward.__signature__ = inspect.signature(_Kernel.forward)  # type: ignore[attr-defined]
