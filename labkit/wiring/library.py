"""Each op's entry in torch's dispatcher, which is what tracers record and the profiler names.

A graph holds an op's key, which reads "PACKAGE/MODULE:NAME#SERIAL FINGERPRINTS" and then names its form.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.wiring.definition import Call, Definition, Values
from labkit.wiring.execution import describe_outputs, execute

_SCHEMA = (
    "(str key, str kinds, Tensor[] tensors, SymInt[] integers, float[] floats, bool validate, int levels, "
    "int[] summed) -> Tensor[]"
)
_PYTHON_TYPES = {"bool": bool, "int": int, "float": float, "complex": complex}
_SYMBOLS = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}

_library = torch.library.Library("labkit", "FRAGMENT")
# Never emptied: a traced graph holds only the key, and must go on running what it was made with.
_traced: dict[str, Definition] = {}
_overloads: dict[tuple[str, str], tuple[Any, Any]] = {}


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


@functools.cache
def _packet_name(name: str) -> str:
    plain = _identifier(name)
    while hasattr(torch.ops.labkit, plain):
        plain += "_"
    return plain


def register(
    module: str,
    name: str,
    find: Callable[[str], Definition],
    apply: Callable[[Call, Values], Sequence[Tensor]],
) -> None:
    """Define `torch.ops.labkit.NAME.import_MODULE`, which is what torch says that a saved program lacks.

    `find` gives the definition for a key from another process, and `apply` calls one with gradients.
    """

    def unpacked(function: Callable[[Call, Values], Sequence[Tensor]]) -> Callable[..., list[Tensor]]:
        def run(
            key: str,
            kinds: str,
            tensors: Any,
            integers: Any,
            floats: Any,
            validate: bool,
            levels: int,
            summed: Any,
        ) -> list[Tensor]:
            op = _traced.get(key) or _traced.setdefault(key, find(key))
            inputs = _joined(kinds.split(), iter(tensors), iter(integers), iter(floats))
            return list(function(Call(op, validate, levels, tuple(summed)), inputs))

        return run

    if (module, name) in _overloads:
        return
    packet, overload = _packet_name(name), f"import_{_identifier(module)}"
    while hasattr(getattr(torch.ops.labkit, packet, None), overload):
        overload += "_"
    # An op that reads values on the host cannot be part of a CUDA graph.
    variants = {overload: (), f"{overload}_waits": (torch.Tag.cudagraph_unsafe,)}
    for variant, tags in variants.items():
        _library.define(f"{packet}.{variant}{_SCHEMA}", tags=tags)
        _library.impl(f"{packet}.{variant}", unpacked(execute), "CompositeExplicitAutograd")
        # A saved program calls the entry directly, and must still get its gradients.
        _library.impl(f"{packet}.{variant}", unpacked(apply), "Autograd")
        torch.library.register_fake(f"labkit::{packet}.{variant}", unpacked(describe_outputs), lib=_library)
    plain, waits = (getattr(getattr(torch.ops.labkit, packet), variant) for variant in variants)
    _overloads[module, name] = plain, waits


def dispatch(call: Call, inputs: Values) -> tuple[Tensor, ...]:
    """`execute`, by way of the dispatcher if a tracer, a profiler or a special tensor needs that."""
    if internals.dispatcher_can_be_skipped(inputs):
        return execute(call, inputs)
    with internals.below_autograd():
        return call_entry(call, inputs)


def call_entry(call: Call, inputs: Values) -> tuple[Tensor, ...]:
    op = call.op
    _traced[op.key] = op
    overload = _overloads[op.module, op.name][bool(call.validate and op.rules.validation)]
    return tuple(overload(op.key, *_split(inputs), call.validate, call.levels, call.summed))


def _split(inputs: Values) -> tuple[str, list[Tensor], list[Any], list[Any]]:
    """The kinds, and then the tensors, integers and floats: lists that a saved graph can hold."""
    kinds, tensors, integers, floats = [], [], [], []
    for value in inputs:
        if isinstance(value, Tensor):
            kinds.append("tensor")
            tensors.append(value)
            continue
        if isinstance(value, np.generic):
            kinds.append(value.dtype.name + "_" * (value.dtype.kind == "b"))
            value = value.item()
        else:
            kinds.append(
                _SYMBOLS.get(type(value)) or next(k for k, t in _PYTHON_TYPES.items() if isinstance(value, t))
            )
        if kinds[-1].startswith("complex"):
            floats += value.real, value.imag
        elif kinds[-1].startswith("float"):
            floats.append(value)
        else:
            integers.append(
                value - 2**64 if kinds[-1] == "uint64" and value >= 2**63 else torch.sym_int(value)
            )
    return " ".join(kinds), tensors, integers, floats


def _joined(kinds: list[str], tensors: Any, integers: Any, floats: Any) -> list[Any]:
    inputs = []
    for kind in kinds:
        if kind.startswith("complex"):
            value = complex(next(floats), next(floats))
        else:
            value = next(tensors if kind == "tensor" else floats if kind.startswith("float") else integers)
        if kind == "bool":
            value = value != 0
        elif kind != "tensor" and kind not in _PYTHON_TYPES:
            value = getattr(np, kind)(value % 2**64 if kind == "uint64" else value)
        inputs.append(value)
    return inputs
