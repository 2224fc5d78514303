"""Each op's entry in torch's dispatcher, which is what torch.compile traces and the profiler names."""

import functools
import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.wiring.execution import Call, describe_outputs, execute

if TYPE_CHECKING:
    from labkit.wiring.op import Op

_SCHEMA = "(str key, str kinds, Tensor[] tensors, Scalar[] numbers, bool validate, int levels, int[] summed)"
_KINDS = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
_PYTHON_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex)}

_library = torch.library.Library("labkit", "FRAGMENT")
_lock = threading.Lock()
# Never emptied: a compiled graph holds only the key, and must go on running the op that it was made with.
OPS: dict[str, "Op"] = {}


def register(op: "Op") -> str:
    """The op's key. Ops of one name share `torch.ops.labkit.<name>`, and differ in their keys."""
    with _lock:
        version = 0
        while f"{op.name}#{version}" in OPS:
            version += 1
        _entry(op.name)
        OPS[key := f"{op.name}#{version}"] = op
    return key


@functools.cache
def _entry(name: str) -> Any:
    plain = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    while hasattr(torch.ops.labkit, plain):
        plain += "_"
    # An op that reads values on the host cannot be part of a CUDA graph.
    for overload, tags in [(plain, ()), (f"{plain}.waits", (torch.Tag.cudagraph_unsafe,))]:
        _library.define(f"{overload}{_SCHEMA} -> Tensor[]", tags=tags)
        _library.impl(overload, _execute, "CompositeExplicitAutograd")
        _library.impl(overload, _differentiate, "Autograd")
        torch.library.register_fake(f"labkit::{overload}", _describe, lib=_library)
    return getattr(torch.ops.labkit, plain)


def dispatch(call: Call, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
    """`execute`, by way of the dispatcher if a tracer, a profiler or a special tensor needs that."""
    if internals.dispatcher_can_be_skipped(inputs):
        return execute(call, inputs)
    kinds, tensors, numbers = [], [], []
    for value in inputs:
        if isinstance(value, Tensor):
            kinds.append("tensor")
            tensors.append(value)
        elif isinstance(value, np.generic):
            kinds.append(value.dtype.str)
            numbers.append(value.item())
        else:
            python_kind = next(
                (name for name, kind in _PYTHON_TYPES.items() if isinstance(value, kind)), None
            )
            kinds.append(python_kind or _KINDS[type(value)])
            numbers.append(value)
    overloads = _entry(call.op.name)
    overload = overloads.waits if call.validate and call.op.rules.validation else overloads.default
    with internals.below_autograd():
        return tuple(
            overload(call.op.key, " ".join(kinds), tensors, numbers, call.validate, call.levels, call.summed)
        )


def _unpack(
    key: str, kinds: str, tensors: list[Tensor], numbers: list[Any], validate: bool, levels: int, summed: Any
) -> tuple[Call, list[Any]]:
    tensors_left, numbers_left = iter(tensors), iter(numbers)
    inputs = []
    for kind in kinds.split():
        value = next(tensors_left if kind == "tensor" else numbers_left)
        inputs.append(value if kind == "tensor" or kind in _PYTHON_TYPES else np.dtype(kind).type(value))
    return Call(OPS[key], validate, levels, tuple(summed)), inputs


def _execute(*args: Any) -> list[Tensor]:
    return list(execute(*_unpack(*args)))


def _describe(*args: Any) -> list[Tensor]:
    return list(describe_outputs(*_unpack(*args)))


def _differentiate(*args: Any) -> list[Tensor]:
    """A graph from torch.export calls the entry directly, and must still get its gradients."""
    call, inputs = _unpack(*args)
    return list(call.op.apply(call, inputs))
