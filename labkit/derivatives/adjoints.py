"""Reverse mode for one expression: handing a gradient on to the variables and elements that it reads."""

import ast
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from labkit.derivatives.analysis import Analysis
from labkit.derivatives.program import Origin, Program, Unsupported, same_place
from labkit.derivatives.pruning import Liveness
from labkit.derivatives.rules import as_choice, slopes
from labkit.derivatives.syntax import (
    Block,
    assignment,
    changed,
    code,
    expression,
    indices,
    name,
    plus,
    product_sign,
    text,
)

READ_BACK = "it reads its output `{}` back, and the backward does not have that value"


class Adjoints:
    """Emits the adjoints of expressions. `Backward` adds those of statements."""

    origin: Origin | None = None

    def __init__(self, program: Program, inputs: list[str], wrt: list[str]) -> None:
        self.program, self.inputs = program, inputs
        self.outputs = [each for each in program.parameters if each not in inputs]
        self.float_outputs = [each for each in self.outputs if program.arrays[each].dtype.kind == "f"]
        self.analysis = Analysis(program, wrt, self.float_outputs)
        self.liveness = Liveness(self.analysis, set(self.outputs))
        self.twins = {each: program.fresh(f"grad_{each}") for each in sorted(self.analysis.active)}
        self.block: Block = []
        # The variables and local arrays whose adjoint has been assigned by now. Any other's is known to be 0.
        # True means that the primal may have gone unused, and be NaN: an adjoint of 0 must then be skipped.
        self.started: dict[str, bool] = {}
        self.temporaries: dict[str, str] = {}
        self._numbers = itertools.count()

    def emit(self, *statements: ast.stmt) -> None:
        self.block += [changed(statement, origin=self.origin, is_adjoint=True) for statement in statements]

    @contextlib.contextmanager
    def aside(self) -> Iterator[Block]:
        around, self.block = self.block, []
        yield self.block
        self.block = around

    def temporary(self, wish: str) -> str:
        """A stand-in name. Most are pruned, so those that remain get their real names at the end."""
        stand_in = f"{wish}__{next(self._numbers)}"
        self.temporaries[stand_in] = wish
        return stand_in

    def held(self, value: ast.expr, wish: str = "grad") -> ast.expr:
        variable = self.temporary(wish)
        self.emit(assignment(variable, value))
        return name(variable)

    def zero(self, variable: str) -> ast.stmt:
        template = "clear(gradient)" if variable in self.program.allocations else "gradient = ZERO"
        return code(template, gradient=self.twins[variable])[0]

    def start(self, *variables: str) -> None:
        for variable in sorted(set(variables) - self.started.keys()):
            self.emit(self.zero(variable))
            self.started[variable] = True

    def branch(self, test: ast.expr, *sides: Callable[[], object]) -> None:
        """An `if`, after which a gradient that either side started exists on both."""
        before, blocks, states = self.started, [], []
        for side in (*sides, lambda: None)[:2]:
            self.started = dict(before)
            with self.aside() as block:
                side()
            blocks.append(block)
            states.append(self.started)
        self.started = {
            each: any(state.get(each, True) for state in states) for each in states[0] | states[1]
        }
        for block, other, state in zip(blocks, blocks[::-1], states, strict=True):
            for variable in sorted(self.started.keys() - state.keys()):
                twin, zero = self.twins[variable], self.zero(variable)
                if variable in before or twin in self.liveness.written(block):
                    block.append(zero)
                    continue
                self.emit(zero)  # It reads better before the `if`, where it serves the other side too.
                first = next(each for each in other if twin in self.liveness.written([each]))
                if text(first) == text(zero):
                    other.remove(first)
        self.emit(ast.If(test, *blocks))

    def pull(
        self, node: ast.expr, gradient: ast.expr, unsure: bool = False, result: ast.expr | None = None
    ) -> None:
        """Add `gradient` times the slope of `node` to the gradient of everything that it reads."""
        if not self.analysis.is_active(node):
            return
        if unsure and any(map(self._has_slope, ast.walk(node))):
            test = expression("nonzero(gradient)", gradient=gradient)
            return self.branch(test, lambda: self.pull(node, gradient, False, result))
        terms: dict[str, tuple[ast.expr, ast.expr]] = {}
        self._collect(node, gradient, unsure, result, terms)
        for place, term in terms.values():
            self._add(place, term, unsure)

    def _has_slope(self, node: Any) -> bool:
        is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)
        if not isinstance(node, ast.BinOp | ast.Call) or is_sum or not self.analysis.is_active(node):
            return False
        return not as_choice(node)

    def _collect(
        self, node: ast.expr, gradient: ast.expr, unsure: bool, result: ast.expr | None, terms: dict[str, Any]
    ) -> None:
        """Terms for one element are summed first, so that it costs one atomic."""
        if isinstance(node, ast.Name) or (
            isinstance(node, ast.Subscript) and self.program.array_kind(node.value)
        ):
            terms[text(node)] = node, plus(terms.get(text(node), (None, None))[1], gradient)
        elif choice := as_choice(node):
            gradient = self._simple(gradient)
            first, second = choice.body, choice.orelse
            self.branch(
                choice.test,
                lambda: self.pull(first, gradient, unsure),
                lambda: self.pull(second, gradient, unsure),
            )
        else:
            parts = slopes(node, result or node)
            parts = [(argument, slope) for argument, slope in parts if self.analysis.is_active(argument)]
            if sum(text(slope(name("__t"))).count("__t") for _, slope in parts) > 1:
                gradient = self._simple(gradient)
            for argument, slope in parts:
                self._collect(argument, slope(gradient), unsure, None, terms)

    def _simple(self, gradient: ast.expr) -> ast.expr:
        return gradient if isinstance(product_sign(gradient)[1], ast.Name) else self.held(gradient)

    def _add(self, place: Any, term: ast.expr, unsure: bool) -> None:
        twin, roots = same_place(place, self.twins), self.analysis.roots_of(place)
        negative, size = product_sign(term)
        addition = ast.AugAssign(twin, ast.Sub() if negative else ast.Add(), size)
        if isinstance(place, ast.Name):
            self.emit(addition if place.id in self.started else assignment(twin, term))
            self.started[place.id] = self.started.get(place.id, True) and unsure
        elif roots <= self.program.allocations.keys():
            self.start(*roots)
            self.emit(addition)
        elif roots <= set(self.inputs):
            self.emit(ast.Expr(self.atomic("add", twin, term)))
        elif outputs := roots.intersection(self.outputs):
            raise Unsupported(READ_BACK.format(min(outputs)))
        else:
            raise Unsupported(f"`{text(place.value)}` is sometimes an input and sometimes a local array")

    def atomic(self, operation: str, element: ast.Subscript, value: ast.expr) -> ast.expr:
        """An atomic on `array[index]`. CUDA's take no `.flat`, no tuple of one index, and no 0-d array."""
        array, index = element.value, indices(element.slice) or [ast.Constant(0)]
        if isinstance(array, ast.Attribute) and array.attr == "flat":
            array = array.value
            for axis in range((self.program.array_kind(array) or (0, 0))[1] - 1, 0, -1):  # type: ignore[operator]
                parts = "k // array.shape[axis], k % array.shape[axis]"
                index = expression(parts, k=index[0], array=array, axis=axis).elts + index[1:]
        where = index[0] if len(index) == 1 else ast.Tuple(index, ast.Load())
        return expression(
            f"cuda.atomic.{operation}(array, where, value)", array=array, where=where, value=value
        )
