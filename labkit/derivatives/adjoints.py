"""Reverse mode for one expression: handing a gradient on to the variables and elements that it reads."""

import ast
from collections.abc import Callable
from functools import partial

from labkit.derivatives.analysis import Analysis
from labkit.derivatives.helpers import TAKES
from labkit.derivatives.program import BlockBuilder, Program, arrays_under, gradient_dtype, same_place
from labkit.derivatives.pruning import Liveness
from labkit.derivatives.rules import as_choice, slopes
from labkit.derivatives.syntax import (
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
from labkit.derivatives.taping import Tapes

# By the text of a variable or an element: that node, and the sum to add to its gradient.
Terms = dict[str, tuple[ast.Name | ast.Subscript, ast.expr]]


class Adjoints(BlockBuilder):
    """Emits the adjoints of expressions. `LoopAdjoints` and `ReverseMode` add those of statements."""

    read_only: set[str]  # The outputs whose gradients are only read.
    mutable_twins: set[str]  # Those of shared arrays and of the other outputs.

    def __init__(self, program: Program, analysis: Analysis, tapes: Tapes) -> None:
        super().__init__(program)
        self.analysis, self.tapes = analysis, tapes
        self.liveness, self.local = Liveness(program), program.arrays_in("local")
        self.twins = {each: program.fresh(f"grad_{each}") for each in sorted(analysis.active)}
        for array in self.twins.keys() & program.arrays.keys():
            twin, dtype = self.twins[array], gradient_dtype(program.dtypes[array])
            program.add_array(twin, program.arrays[array]._replace(dtype=dtype))
            if array in program.allocations:
                program.allocate(twin, program.allocations[array]._replace(dtype=dtype))
            program.roots[twin] = {self.twins[root] for root in program.roots[array] if root in self.twins}
        # The variables and local arrays whose adjoint has been assigned by now. Any other's is known to be 0.
        # True means that the primal may have gone unused, and be NaN: an adjoint of 0 must then be skipped.
        self.started: dict[str, bool] = {}
        self.for_atomics: set[str] = set()  # The local twins that an atomic may reach through a view.

    def emit(self, *statements: ast.stmt) -> None:
        self.block += [changed(statement, origin=self.origin, is_adjoint=True) for statement in statements]

    def held(self, value: ast.expr, wish: str = "grad") -> ast.expr:
        variable = self.program.temporary(wish)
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
        first, second = states
        self.started = {each: first.get(each, True) or second.get(each, True) for each in first | second}
        for block, other, state in zip(blocks, blocks[::-1], states, strict=True):
            for variable in sorted(self.started.keys() - state.keys()):
                twin, zero = self.twins[variable], self.zero(variable)
                if variable in before or twin in self.liveness.written(block):
                    block.append(zero)
                    continue
                self.emit(zero)  # It reads better before the `if`, where it serves the other side too.
                earliest = next(each for each in other if twin in self.liveness.written([each]))
                if text(earliest) == text(zero):
                    other.remove(earliest)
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
        terms: Terms = {}
        self._collect(node, gradient, unsure, result, terms)
        for place, term in terms.values():
            self._add(place, term, unsure)

    def _has_slope(self, node: ast.AST) -> bool:
        is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)
        if not isinstance(node, ast.BinOp | ast.Call) or is_sum or not self.analysis.is_active(node):
            return False
        return not as_choice(node)

    def _collect(
        self, node: ast.expr, gradient: ast.expr, unsure: bool, result: ast.expr | None, terms: Terms
    ) -> None:
        """Terms for one element are summed first, so that it costs one atomic."""
        if self.program.is_place(node):
            terms[text(node)] = node, plus(terms[text(node)][1] if text(node) in terms else None, gradient)
        elif choice := as_choice(node):
            gradient = self._simple(gradient)
            sides = (partial(self.pull, side, gradient, unsure) for side in (choice.body, choice.orelse))
            self.branch(choice.test, *sides)
        else:
            parts = slopes(node, result or node)
            parts = [(argument, slope) for argument, slope in parts if self.analysis.is_active(argument)]
            if sum(text(slope(name("__t"))).count("__t") for _, slope in parts) > 1:
                gradient = self._simple(gradient)
            for argument, slope in parts:
                self._collect(argument, slope(gradient), unsure, None, terms)

    def _simple(self, gradient: ast.expr) -> ast.expr:
        return gradient if isinstance(product_sign(gradient)[1], ast.Name) else self.held(gradient)

    def _add(self, place: ast.Name | ast.Subscript, term: ast.expr, unsure: bool) -> None:
        negative, size = product_sign(term)
        how = ast.Sub() if negative else ast.Add()
        if isinstance(place, ast.Name):
            twin = name(self.twins[place.id])
            self.emit(ast.AugAssign(twin, how, size) if place.id in self.started else assignment(twin, term))
            self.started[place.id] = self.started.get(place.id, True) and unsure
            return
        roots = self.program.roots_of(place)
        self.start(*roots & self.local)
        if roots <= self.local or hasattr(place, "is_owned"):
            self.emit(ast.AugAssign(self.twin_of(place), how, size))
        else:
            self.emit(ast.Expr(self._atomic("cuda.atomic.add", self.twin_of(place), term)))

    def is_accumulation(self, statement: ast.stmt) -> bool:
        """Whether it is `v = v + term` or `v = v - term`, where the term has no derivative by `v`."""
        match statement:
            case ast.Assign([ast.Name(variable)], ast.BinOp(left, ast.Add() | ast.Sub(), term)):
                return text(left) == variable and variable not in self.analysis.sources(term)
        return False

    def twin_of(self, element: ast.Subscript) -> ast.Subscript:
        """Atomics need an index, so the twin of a 0-d array has one element, unless it is only read."""
        has_index = indices(element.slice) or self.program.roots_of(element) <= self.read_only
        return same_place(element if has_index else changed(element, slice=ast.Constant(0)), self.twins)

    def taken(self, element: ast.Subscript) -> ast.expr:
        return self._atomic(TAKES[self.program.dtypes[min(arrays_under(element))]], element)

    def _atomic(self, function: str, element: ast.Subscript, *operands: ast.expr) -> ast.expr:
        """CUDA's atomics take no local array, no `.flat`, and no tuple of one index."""
        self.for_atomics |= self.program.roots_of(element) & self.program.arrays_in("local")
        array, index = element.value, indices(element.slice)
        if isinstance(array, ast.Attribute) and array.attr == "flat":
            kind = self.program.array_kind(array := array.value)
            for axis in range((kind and kind.ndim or 0) - 1, 0, -1):
                parts = "k // array.shape[axis], k % array.shape[axis]"
                index = expression(parts, k=index[0], array=array, axis=axis).elts + index[1:]
        where = index[0] if len(index) == 1 else ast.Tuple(index, ast.Load())
        return ast.Call(expression(function), [array, where, *operands], [])
