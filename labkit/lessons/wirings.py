"""Which way of wiring a kernel into torch survives which transform, found by running them all."""

import warnings
from collections.abc import Callable, Mapping
from html import escape

import torch
from torch import Tensor
from torch.func import grad, jacrev, jvp, vmap

from labkit.base.comparing import compare
from labkit.base.torch_internals import vmap_fallback_is_quiet

Op = Callable[[Tensor, Tensor], Tensor]
# (op, tables, positions) -> tensors. Both arguments are batched on axis 0.
Transform = Callable[[Op, Tensor, Tensor], object]

RIGHT, RAISES, WRONG = "right", "raises", "silently wrong"
# Translucent, so that the theme's own text colour reads on them in light and dark.
_TINTS = {RIGHT: "#2e9e4f40", RAISES: "#f0a00040", WRONG: "#e5393580"}


def _loss(op: Op) -> Op:
    # Not a plain sum, under which a backward that ignores its incoming gradient would pass.
    return lambda table, x: op(table, x).square().sum()


def _backward(op: Op, *args: Tensor) -> object:
    leaves = [arg.clone().requires_grad_() for arg in args]
    loss = _loss(op)(*leaves)
    found = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
    return loss, found


def _plain(op: Op) -> Op:
    # As a model would call it. Handed `Function.apply` itself, a compiled vmap fails for another reason.
    return lambda table, x: op(table, x)


def _compiled(op: Op) -> Op:
    torch.compiler.reset()  # Every wiring passes through one lambda, whose compilations are rationed.
    return torch.compile(_plain(op), backend="aot_eager", fullgraph=True)


def _second_derivative(op: Op, t: Tensor, x: Tensor) -> Tensor:
    return grad(lambda table: grad(_loss(op))(table, x[0]).square().sum())(t[0])


TRANSFORMS: dict[str, Transform] = {
    "backward": lambda op, t, x: _backward(op, t[0], x[0]),
    "vmap": lambda op, t, x: (vmap(op)(t, x), vmap(op, (None, 1))(t[0], x.T)),
    "vmap(vmap)": lambda op, t, x: vmap(vmap(op, (None, 0)), (0, None))(t, x),
    "vmap, then backward": lambda op, t, x: _backward(vmap(op), t, x),
    "func.grad": lambda op, t, x: grad(_loss(op), (0, 1))(t[0], x[0]),
    "vmap(grad)": lambda op, t, x: vmap(grad(_loss(op)), (None, 0))(t[0], x),
    "jacrev": lambda op, t, x: jacrev(op)(t[0], x[0]),
    "compile, then backward": lambda op, t, x: _backward(_compiled(op), t[0], x[0]),
    "compile(vmap), then backward": lambda op, t, x: _backward(_compiled(vmap(_plain(op))), t, x),
    "jvp (forward mode)": lambda op, t, x: jvp(op, (t[0], x[0]), (t[1], x[1])),
    "grad(grad)": _second_derivative,
}


class Survival:
    """`outcomes[transform][wiring]`, shown as a table. `errors` has what was raised, by the same keys."""

    def __init__(self, outcomes: dict[str, dict[str, str]], errors: dict[str, dict[str, Exception]]) -> None:
        self.outcomes, self.errors = outcomes, errors

    def _rows(self) -> list[list[str]]:
        wirings = next(iter(self.outcomes.values()))
        return [["", *wirings], *([name, *row.values()] for name, row in self.outcomes.items())]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        header, *rows = self._rows()
        lines = ["".join(f'<th style="text-align:center">{escape(name)}</th>' for name in header)]
        for name, *outcomes in rows:
            cells = (
                f'<td style="text-align:center;background:{_TINTS[each]}">{each}</td>' for each in outcomes
            )
            lines.append(f"<th>{escape(name)}</th>{''.join(cells)}")
        return f'<table class="mathjax_ignore"><tr>{"</tr><tr>".join(lines)}</tr></table>'


def survival(
    wirings: Mapping[str, Op],
    reference: Op,
    tables: Tensor,
    positions: Tensor,
    transforms: Mapping[str, Transform] = TRANSFORMS,
) -> Survival:
    """Run each wiring under each transform, and compare with `reference` under the same transform."""
    if tables.ndim != 2 or positions.ndim != 2 or not 2 <= len(tables) == len(positions):
        raise ValueError(
            "tables and positions must be (B, K) and (B, N) with B of 2 or more, "
            f"but are {tuple(tables.shape)} and {tuple(positions.shape)}."
        )
    outcomes: dict[str, dict[str, str]] = {name: {} for name in transforms}
    errors: dict[str, dict[str, Exception]] = {name: {} for name in transforms}
    with warnings.catch_warnings(action="ignore"), vmap_fallback_is_quiet():
        for name, transform in transforms.items():
            expected = transform(reference, tables, positions)
            for wiring, op in wirings.items():
                try:
                    got = transform(op, tables, positions)
                except Exception as error:
                    outcomes[name][wiring], errors[name][wiring] = RAISES, error
                else:
                    outcomes[name][wiring] = RIGHT if compare(got, expected, 1e-4, margin=1e-4).ok else WRONG
    return Survival(outcomes, errors)
