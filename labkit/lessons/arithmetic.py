"""Rules on what an answer computes, read from the types that the engine gives it and its helpers."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from numba import types

from labkit.base.numba_internals.functions import python_function
from labkit.lessons.checks import require, show_picture
from labkit.lessons.pictures.threads import precision_figure
from labkit.lessons.task import Check
from labkit.runtime import Site, infer_types

# Operators, NumPy's names and libdevice's: truediv, itruediv, divide, reciprocal, fdividef, frcp_rn.
_DIVISION = re.compile("div|rcp|reciprocal")
_NEGATIVE_POWER = re.compile(r"\*\* *\(?-|pow\(.*, *-")


def _float_operations(answer: Any, signature: Sequence[types.Type]) -> list[tuple[Site, str, str]]:
    """The place, name and type of each. A bare constant, or its negative, computes nothing."""
    return [
        (each.site, each.callee, str(each.type))
        for each in infer_types(answer, signature, callees=True)
        if each.operation in ("binop", "inplace_binop", "call") and isinstance(each.type, types.Float)
    ]


def _require_none(sites: list[Site], complaint: str) -> None:
    quoted = "".join(f"\n{text}" for text in dict.fromkeys(site.quoted for site in sites))
    require(not sites, f"The values are right, but {complaint}.{quoted}")


def in_float32(*signature: types.Type) -> Check:
    """With arguments of these types, the answer must compute nothing in float64."""

    def check(answer: Any, specification: Callable[..., Any]) -> None:
        function, found = python_function(answer) or answer, _float_operations(answer, signature)
        lines, first = inspect.getsourcelines(function)
        own = [(site.line, kind) for site, _, kind in found if site.function == function.__name__]
        typed = [
            (text.rstrip(), [kind for at, kind in own if at == n]) for n, text in enumerate(lines, first)
        ]
        show_picture(lambda: precision_figure(typed))
        _require_none([site for site, _, kind in found if kind == "float64"], "it computes in float64")

    return check


def without_division(*signature: types.Type) -> Check:
    def check(answer: Any, specification: Callable[..., Any]) -> None:
        dividing = [
            site
            for site, name, _ in _float_operations(answer, signature)
            if _DIVISION.search(name) or ("pow" in name and _NEGATIVE_POWER.search(site.quoted))
        ]
        _require_none(dividing, "it divides")

    return check
