"""Activity analysis: which variables have a derivative."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from labkit.derivatives.dtypes import dtype_of
from labkit.derivatives.program import UNKNOWN, Program, Unsupported, arrays_under, store_in
from labkit.derivatives.rules import KNOWN, STEPS, operation
from labkit.derivatives.syntax import callee, statements_in, text

SIZES = ("size", "shape", "strides", "itemsize", "nbytes")


class Analysis:
    """A variable is *active* if it depends on one of `inputs` and one of `outputs` depends on it."""

    def __init__(self, program: Program, inputs: Iterable[str], outputs: Iterable[str]) -> None:
        self.program = program
        self.statements = list(statements_in(program.body))
        self.assignments = [
            (statement.targets[0].id, statement.value)
            for statement in self.statements
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
        ]
        self.roots = {name: {name} for name in program.arrays.keys() - {name for name, _ in self.assignments}}
        self._find_roots()
        self._find_active(set(inputs), set(outputs))

    def _find_roots(self) -> None:
        before = None
        while before != self.roots:
            before = dict(self.roots)
            for name, value in self.assignments:
                if name in self.program.arrays:
                    self.roots[name] = self.roots.get(name, set()) | self.roots_of(value)

    def roots_of(self, view: ast.expr) -> set[str]:
        """The parameters, allocations and global arrays that a view or an element may lie in."""
        return {root for name in arrays_under(view) for root in self.roots.get(name, ())}

    def sources(self, node: Any) -> Iterator[str]:
        """The variables whose small changes change the value: not those in a test, an index or an `int`."""
        name, arguments = operation(node)
        if name in STEPS or dtype_of(node).kind in "biu":
            return
        match node:
            case ast.Name(variable):
                yield variable
            case ast.Attribute(_, attribute) if attribute in SIZES:
                return
            case ast.Subscript(base) if not name:
                yield from self.sources(base)
            case ast.Call(view) if self.program.array_kind(node):
                yield from self.sources(view)
            case ast.IfExp(_, first, second):
                yield from (*self.sources(first), *self.sources(second))
            case _:
                for part in arguments if name in KNOWN or name == "cast" else ast.iter_child_nodes(node):
                    yield from self.sources(part)

    def _find_active(self, inputs: set[str], outputs: set[str]) -> None:
        flows = [(source, name) for name, value in self.assignments for source in self.sources(value)]
        # A view and its array are the same memory, and so are all dynamic shared arrays.
        flows += [(name, source) for source, name in flows if name in self.program.arrays]
        dynamic = [name for name, allocation in self.program.allocations.items() if allocation.is_dynamic]
        flows += [(one, other) for one in dynamic for other in dynamic]
        wanted = set(outputs)
        for statement in self.statements:
            if store := store_in(statement):
                flows += [
                    (source, name)
                    for source in self.sources(store.value)
                    for name in arrays_under(store.array)
                ]
        for node in ast.walk(ast.Module(self.program.body, [])):
            if callee(node) == "nonzero":  # Forward mode extends such a test to the tangent.
                wanted.update(self.sources(node.args[0]))  # type: ignore[attr-defined]
        flows = [
            pair
            for pair in flows
            if all(self.program.dtypes.get(name, UNKNOWN).kind in "fcO" for name in pair)
        ]
        self.varied = _reached(inputs | outputs, flows)
        self.active = (
            self.varied & _reached(wanted, [(to, source) for source, to in flows]) | inputs | outputs
        )

    def is_active(self, node: ast.expr) -> bool:
        return not self.active.isdisjoint(self.sources(node))

    def check(self, statement: ast.stmt, inputs: Iterable[str]) -> None:
        """Refuse a statement whose effect on memory could hide a derivative."""
        call = getattr(statement, "value", None)
        if store := store_in(statement):
            if store.how not in ("set", "add", "sub") and self.is_active(store.array):
                raise Unsupported(f"the result of `{callee(call)}` on floats depends on the other threads")
            if (
                callee(call).startswith("cuda.atomic.")
                and text(getattr(statement, "targets", [call])[0]) in self.active
            ):
                raise Unsupported("the value that an atomic returns depends on the order of the threads")
        elif isinstance(call, ast.Call) and not self.program.array_kind(call):
            for array in self.arrays_given(call):
                may_change = self.program.dtypes[array].kind == "f" and array not in inputs
                if may_change and not self.varied.isdisjoint(self.sources(call)):
                    raise Unsupported(f"it cannot see what `{callee(call)}` does with the array `{array}`")
        elif call and self.program.array_kind(call):
            for array in self.roots_of(call) & self.program.globals.keys() & self.active:
                raise Unsupported(f"one variable holds both the global array `{array}` and another array")

    def arrays_given(self, call: ast.Call) -> set[str]:
        """The arrays that a call is given, whole or in part. Single elements do not count."""
        parts = [getattr(call.func, "value", call.func), *call.args, *(each.value for each in call.keywords)]
        parts += [inner for part in parts if isinstance(part, ast.Tuple) for inner in part.elts]
        return {root for part in parts if self.program.array_kind(part) for root in self.roots_of(part)}


def _reached(start: set[str], flows: list[tuple[str, str]]) -> set[str]:
    targets = defaultdict(set)
    for source, target in flows:
        targets[source].add(target)
    reached, waiting = set(start), list(start)
    while waiting:
        new = targets[waiting.pop()] - reached
        reached |= new
        waiting += new
    return reached
