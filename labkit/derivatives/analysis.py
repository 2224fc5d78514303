"""Activity analysis: which variables have a derivative."""

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from labkit.derivatives.dtypes import dtype_of
from labkit.derivatives.program import SIZES, UNKNOWN, Program, Unsupported, arrays_under, store_in
from labkit.derivatives.rules import KNOWN, STEPS, operation
from labkit.derivatives.syntax import assigned_by, callee, nodes_in, statements_in


class Analysis:
    """A variable is *varied* if it depends on `inputs` or `outputs`, and *active* if `outputs` use it too."""

    def __init__(self, program: Program, inputs: Iterable[str], outputs: Iterable[str]) -> None:
        self.program = program
        flows = [(array, root) for array, roots in program.roots.items() for root in roots]
        flows += [(root, array) for array, root in flows]  # A view and its array are the same memory.
        for statement in statements_in(program.body):
            if isinstance(statement, ast.Assign) and (variable := assigned_by(statement)):
                flows += [(source, variable) for source in self.sources(statement.value)]
            if store := store_in(statement):
                flows += itertools.product(self.sources(store.value), arrays_under(store.array))
        flows = [flow for flow in flows if all(program.dtypes.get(v, UNKNOWN).kind in "fcO" for v in flow)]
        wanted = set(outputs)
        for node in nodes_in(program.body):
            if isinstance(node, ast.Call) and callee(node) == "nonzero":
                wanted.update(self.sources(node.args[0]))  # Forward mode extends the test to the tangent.
        self.varied = _reached({*inputs, *outputs}, flows)
        useful = _reached(wanted, [(to, source) for source, to in flows])
        self.active = self.varied & useful | {*inputs, *outputs}

    def sources(self, node: ast.AST) -> Iterator[str]:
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

    def is_active(self, node: ast.expr) -> bool:
        return not self.active.isdisjoint(self.sources(node))

    def check(self, statement: ast.stmt, inputs: Iterable[str]) -> None:
        """Refuse a statement whose effect on memory could hide a derivative."""
        program, call = self.program, getattr(statement, "value", None)
        if store := store_in(statement):
            if store.how not in ("set", "add", "sub", "take") and self.is_active(store.array):
                raise Unsupported(f"the result of `{callee(call)}` on floats depends on the other threads")
            if store.how != "take" and assigned_by(statement) in self.active:
                raise Unsupported("the value that an atomic returns depends on the order of the threads")
        elif call and program.array_kind(call):
            for array in program.roots_of(call) & program.globals.keys() & self.active:
                raise Unsupported(f"one variable holds both the global array `{array}` and another array")
        elif call:
            for array in sorted(program.stored_by(statement).difference(inputs)):
                if program.dtypes[array].kind == "f" and not self.varied.isdisjoint(self.sources(call)):
                    raise Unsupported(f"it cannot see what `{callee(call)}` does with the array `{array}`")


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
