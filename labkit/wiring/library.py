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

Runner = Callable[[Call, Values], Sequence[Tensor]]

_SCHEMA = "str key, str inputs, Tensor[] tensors, Scalar[]? symbols, bool validate, int levels, int[] summed"
_PYTHON_TYPES = {"bool": bool, "int": int, "float": float, "complex": complex}
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool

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


def register(module: str, name: str, find: Callable[[str], Definition], apply: Runner) -> None:
    """Define `torch.ops.labkit.NAME.import_MODULE`, which is what torch says that a saved program lacks.

    `find` gives the definition for a key from another process, and `apply` calls one with gradients.
    """

    def unpacked(function: Runner) -> Callable[..., list[Tensor]]:
        def run(key: str, written: str, tensors: Values, symbols: Values | None, *how: Any) -> list[Tensor]:
            op, (validate, levels, summed) = _traced.get(key) or _traced.setdefault(key, find(key)), how
            lists = {"tensor": iter(tensors), "symbol": iter(symbols or ())}
            inputs = [next(lists[word]) if word in lists else _number(word) for word in written.split()]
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
        _library.define(f"{packet}.{variant}({_SCHEMA}) -> Tensor[]", tags=tags)
        _library.impl(f"{packet}.{variant}", unpacked(_execute), "CompositeExplicitAutograd")
        # A saved program calls the entry directly, and must still get its gradients.
        _library.impl(f"{packet}.{variant}", unpacked(apply), "Autograd")
        torch.library.register_fake(f"labkit::{packet}.{variant}", unpacked(describe_outputs), lib=_library)
    plain, waits = (getattr(getattr(torch.ops.labkit, packet), variant) for variant in variants)
    _overloads[module, name] = plain, waits


def _execute(call: Call, inputs: Values) -> tuple[Tensor, ...]:
    with internals.transforms_allowed():  # `outputs` and `grid` run under vmap.
        return execute(call, inputs)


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
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    symbols = [value for value in inputs if isinstance(value, _SYMBOLS)] or None
    written = " ".join(map(_word, inputs))
    return tuple(overload(op.key, written, tensors, symbols, call.validate, call.levels, call.summed))


def _word(value: Any) -> str:
    """Numbers go as text, such as "float=0.5". A saved graph cannot hold a list of mixed types."""
    if isinstance(value, (Tensor, *_SYMBOLS)):
        return "tensor" if isinstance(value, Tensor) else "symbol"
    if isinstance(value, np.generic):
        return f"np.{value.dtype.name}={_word(value.item())}"
    name, kind = next((name, kind) for name, kind in _PYTHON_TYPES.items() if isinstance(value, kind))
    return f"{name}={kind(value)!r}"


@functools.lru_cache(256)
def _number(word: str) -> object:
    kind, _, text = word.partition("=")
    if kind.startswith("np."):
        return np.dtype(kind.removeprefix("np.")).type(_number(text))
    return text == "True" if kind == "bool" else _PYTHON_TYPES[kind](text)
