"""Flattening expressions: a side effect, or a call of a device function, becomes a statement first."""

import ast
from typing import Any

from labkit.derivatives.program import REGISTERS, BlockBuilder, Program, Unsupported
from labkit.derivatives.reading import outer_value
from labkit.derivatives.scopes import (
    AMBIGUOUS,
    Closure,
    Described,
    Flat,
    Scope,
    Symbol,
    Value,
    as_expression,
    each_part,
    like,
    outer,
    parts_of,
    same,
)
from labkit.derivatives.syntax import assignment, changed, expression, name, names_in, statements_in, text


class Expressions(BlockBuilder):
    """The first layer of `Flattener`. Each `_read_X` method turns a node of type X into a Value."""

    scope: Scope

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        # For each statement so far that may change memory, the array that it names, if it is a store.
        self.effects: list[str] = []

    def read(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Constant):
            return node
        method = getattr(self, f"_read_{type(node).__name__}", None)
        if method is None:
            raise Unsupported(f"`{text(node)}` is not an expression that it knows")
        return method(node)

    def plain(self, value: Value) -> Any:
        return as_expression(self.program, value)

    def read_all(self, nodes: list[Any]) -> list[Value]:
        """Values from left to right. One is set aside first if a later one could change it."""
        values: list[Value] = []
        for node in nodes:
            effects, starred = len(self.effects), isinstance(node, ast.Starred)
            with self.aside() as block:
                value = self.read(node.value if starred else node)
            assigned = {text(s.targets[0]) for s in statements_in(block) if isinstance(s, ast.Assign)}
            values = [self.shielded(earlier, assigned, len(self.effects) > effects) for earlier in values]
            self.block += block
            if starred and not isinstance(value, tuple):
                raise Unsupported(f"the length of `{text(node)}` is not known")
            values += value if starred else [value]
        return values

    def shielded(self, value: Value, assigned: set[str], memory_changes: bool) -> Value:
        """The value, with a copy of each part that reads those variables, or memory if that changes."""

        def shield(part: ast.expr, label: str) -> ast.expr:
            loads = any(isinstance(node, ast.Subscript) for node in ast.walk(part))
            at_risk = names_in(part) & assigned or (memory_changes and loads)
            return self.copied(part, label) if at_risk else part

        return each_part(shield, value, "value")

    def copied(self, value: Value, label: str) -> Value:
        """The value in new variables."""

        def copy(part: Any, label: str) -> ast.expr:
            if isinstance(part, ast.Constant):
                return part
            if isinstance(part, ast.Slice):
                return changed(part, **{key: v and copy(v, label) for key, v in ast.iter_fields(part)})
            variable = self.program.fresh(label)
            if kind := self.program.array_kind(part):
                self.program.arrays[variable] = kind
            self.emit(assignment(variable, part))
            return name(variable)

        return each_part(copy, value, label)

    def named(self, value: Value, label: str) -> Value:
        """The value, with a variable for each part that takes any work."""
        return each_part(lambda part, own: part if is_cheap(part) else self.copied(part, own), value, label)

    def number(self, value: Value) -> Any:
        result = self.plain(value)
        if self.program.array_kind(result):
            raise Unsupported(f"it computes with the whole array `{text(result)}`, not with one element")
        return result

    def _read_Name(self, node: ast.Name) -> Value:
        scope: Scope | None = self.scope
        while scope:
            if guessed := node.id not in scope.values and node.id in scope.assignments:
                scope.values[node.id] = name(scope.variable(self.program, node.id, None))
            if scope.values.get(node.id) is AMBIGUOUS:
                raise Unsupported(f"`{node.id}` holds different kinds of value on different paths")
            if node.id in scope.values:
                scope.reads.append((node.id, scope.values[node.id], guessed))
                return scope.values[node.id]
            scope = scope.parent
        try:
            return outer(self.program, node.id, outer_value(self.scope.function, node.id))
        except KeyError:
            raise Unsupported(f"the name `{node.id}` is not defined") from None

    def _read_Tuple(self, node: ast.Tuple) -> Value:
        return tuple(self.read_all(node.elts))

    def _read_Lambda(self, node: ast.Lambda) -> Value:
        return Closure(node, self.scope)

    def _read_Slice(self, node: ast.Slice) -> Value:
        return changed(node, **{key: part and self.read(part) for key, part in ast.iter_fields(node)})

    def _read_UnaryOp(self, node: ast.UnaryOp) -> Value:
        return changed(node, operand=self.number(self.read(node.operand)))

    def _read_BinOp(self, node: ast.BinOp) -> Value:
        left, right = self.read_all([node.left, node.right])
        if isinstance(left, tuple) and isinstance(right, tuple):
            return left + right
        return ast.BinOp(self.number(left), node.op, self.number(right))

    def _read_Compare(self, node: ast.Compare) -> Value:
        left, *others = map(self.plain, self.read_all([node.left, *node.comparators]))
        if isinstance(node.ops[0], ast.Is | ast.IsNot) and text(others[0]) == "None":
            is_given = text(left) in {*self.program.parameters, *self.program.constants}
            if is_given or isinstance(left, ast.Constant | ast.Tuple) or self.program.array_kind(left):
                return ast.Constant((text(left) == "None") == isinstance(node.ops[0], ast.Is))
        return ast.Compare(left, node.ops, others)

    def _read_BoolOp(self, node: ast.BoolOp) -> Value:
        result = self.plain(self.read(node.values[0]))
        for operand in node.values[1:]:
            if (known := self.program.constant(result)) is not None:  # As in `bias is not None and bias[i]`.
                if bool(known) != isinstance(node.op, ast.And):
                    break
                result = self.plain(self.read(operand))
                continue
            with self.aside() as block:
                value = self.plain(self.read(operand))
            if block:  # These statements run only if the answer is still open.
                so_far, result = result, name(self.program.fresh("holds"))
                self.emit(assignment(result, so_far))
                test = result if isinstance(node.op, ast.And) else ast.UnaryOp(ast.Not(), result)
                self.emit(ast.If(test, [*block, changed(assignment(result, value), origin=self.origin)], []))
            elif isinstance(result, ast.BoolOp) and type(result.op) is type(node.op):
                result = ast.BoolOp(node.op, [*result.values, value])
            else:
                result = ast.BoolOp(node.op, [result, value])
        return result

    def _read_IfExp(self, node: ast.IfExp) -> Value:
        test = self.plain(self.read(node.test))
        if (known := self.program.constant(test)) is not None:
            return self.read(node.body if known else node.orelse)
        with self.aside() as body:
            first = self.read(node.body)
        with self.aside() as orelse:
            second = self.read(node.orelse)
        if not body and not orelse and isinstance(first, ast.expr) and not self.program.array_kind(first):
            return ast.IfExp(test, first, self.plain(second))
        label = self.program.fresh("chosen")
        self.scope.reserved.add(label)
        results = []
        for block, value in [(body, first), (orelse, second)]:
            with self.aside() as ending:
                results.append(self.store(label, value))
            block += ending
        if not same(*results):
            raise Unsupported(f"the two sides of `{text(node)}` are different kinds of value")
        self.emit(ast.If(test, body, orelse))
        return results[0]

    def store(self, label: str, value: Value) -> Value:
        """Assign the value to this function's variables for `label`, and return those."""

        def variable(part: ast.expr, label: str) -> ast.expr:
            return name(self.scope.variable(self.program, label, self.program.array_kind(part)))

        # As `t` becomes `t_0` and `t_1`, keep those apart from any that the function has of its own.
        own = self.scope.assignments.keys() | self.scope.parameters
        stem = label
        while isinstance(value, tuple) and any(other.startswith(f"{stem}_") for other in own):
            stem += "_part"
        variables = each_part(variable, value, stem)
        targets = [text(part) for part in parts_of(variables)]
        values = [self.shielded(part, set(targets[:k]), False) for k, part in enumerate(parts_of(value))]
        self.emit(*map(assignment, targets, values))
        return variables

    def _read_Attribute(self, node: ast.Attribute) -> Value:
        return self.attribute(self.read(node.value), node.attr)

    def attribute(self, owner: Value, attribute: str) -> Value:
        if isinstance(owner, tuple):
            return getattr(owner, attribute)
        if isinstance(owner, Symbol):
            value = outer(self.program, attribute, getattr(owner.value, attribute, None))
            if (owner.path or "").startswith("cuda") and not (isinstance(value, Symbol) and value.dtype):
                member = Symbol(getattr(owner.value, attribute, None), f"{owner.path}.{attribute}")
                return self.plain(member) if attribute in REGISTERS else member
            return value
        result = ast.Attribute(owner, attribute, ast.Load())
        if not (kind := self.program.array_kind(owner)):
            return result
        if attribute == "flat":
            return Flat(owner)
        allocation = self.program.allocations.get(text(owner))
        if attribute == "shape" and allocation and not allocation.is_dynamic:
            return tuple(map(ast.Constant, allocation.shape))
        if attribute in ("shape", "strides"):
            return tuple(expression("sizes[k]", sizes=result, k=k) for k in range(kind.ndim or 0))
        if attribute == "size" and allocation and not allocation.is_dynamic:
            return ast.Constant(allocation.nbytes // kind.dtype.itemsize)
        return {"ndim": ast.Constant(kind.ndim), "dtype": Symbol(kind.dtype)}.get(attribute, result)

    def _read_Subscript(self, node: ast.Subscript) -> Value:
        return self.item(*self.read_all([node.value, node.slice]))

    def item(self, owner: Value, index: Value) -> Value:
        index = self.plain(index)
        if isinstance(owner, Described):
            return owner.at(index)
        if not isinstance(owner, tuple):
            return ast.Subscript(self.plain(owner), index, ast.Load())
        if isinstance(index, ast.Slice):
            bounds = (index.lower, index.upper, index.step)
            if any(bound and self.program.constant(bound) is None for bound in bounds):
                raise Unsupported("it slices a tuple at a place that is not constant")
            start, stop, step = (self.program.constant(bound) if bound else None for bound in bounds)
            return owner[start:stop:step]
        if (known := self.program.constant(index)) is not None and -len(owner) <= known < len(owner):
            return owner[known]
        if isinstance(owner[0], tuple):
            return like(owner[0], [self.item(column, index) for column in zip(*owner, strict=True)])
        return ast.Subscript(self.plain(owner), index, ast.Load())


def is_cheap(node: ast.expr) -> bool:
    """Whether an expression is a variable, a constant or an array's size."""
    match node:
        case ast.Attribute(ast.Name(), "size") | ast.Subscript(ast.Attribute(ast.Name(), "shape")):
            return True
    return isinstance(node, ast.Name | ast.Constant)
