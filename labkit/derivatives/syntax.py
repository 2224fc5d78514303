"""Building and searching Python syntax trees. Nodes are shared, so nothing here changes one in place."""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Block = list[ast.stmt]
Node = TypeVar("Node", bound=ast.AST)
Loop = ast.For | ast.While


def rewrite(node: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of a node or list, with `replace(part)` for each outermost part for which that is not None."""
    if isinstance(node, list):
        parts = (rewrite(part, replace) for part in node)
        return [each for part in parts for each in (part if isinstance(part, list) else [part])]
    if not isinstance(node, ast.expr | ast.stmt | ast.keyword):
        return node
    if (replacement := replace(node)) is not None:
        return replacement
    if isinstance(node, ast.Name | ast.Constant):
        return node
    return rewrite_parts(node, replace)


def rewrite_parts(node: Node, replace: Callable[[Any], Any]) -> Node:
    """As `rewrite`, but never replacing the node itself."""
    return changed(node, **{field: rewrite(part, replace) for field, part in ast.iter_fields(node)})


def with_blocks(statement: ast.If | Loop, change: Callable[[Block], Block]) -> Any:
    """A branch or a loop, with `change` applied to each of its blocks."""
    return changed(statement, body=change(statement.body), orelse=change(statement.orelse))


def changed(node: Node, **fields: object) -> Node:
    copy = ast.AST.__new__(type(node))
    vars(copy).update(vars(node), **fields)
    return copy


def name(identifier: str) -> ast.Name:
    return ast.Name(identifier, ast.Load())


_parse = functools.cache(ast.parse)


def code(template: str, **parts: object) -> Block:
    """Statements, in which each name among `parts` stands for a node, a block, a variable or a number."""

    def fill(node: ast.AST) -> object:
        match node:
            case ast.Expr(ast.Name(key)) if isinstance(parts.get(key), list):
                return parts[key]
            case ast.Name(key) if key in parts:
                part = parts[key]
                if isinstance(part, ast.AST):
                    return part
                return name(part) if isinstance(part, str) else _parse(repr(part), mode="eval").body
        return None

    return rewrite(_parse(template).body, fill)


def expression(template: str, **parts: object) -> Any:
    return code(template, **parts)[0].value  # type: ignore[attr-defined]


def assignment(target: str | ast.expr, value: object) -> ast.stmt:
    return code("target = value", target=target, value=value)[0]


def comment(text: str) -> ast.stmt:
    return ast.Expr(ast.Constant(f"# {text}"))


def is_comment(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


@functools.lru_cache(maxsize=4096)
def text(node: ast.AST) -> str:
    if isinstance(node, ast.Name):
        return node.id
    return ast.unparse(ast.fix_missing_locations(node) if isinstance(node, ast.stmt) else node)


@functools.lru_cache(maxsize=4096)
def callee(node: ast.AST | None) -> str:
    """For example "math.exp"; "" for anything but a call."""
    return text(node.func) if isinstance(node, ast.Call) else ""


def called_by(statement: ast.AST) -> str:
    """The `callee` of a statement's value."""
    return callee(getattr(statement, "value", None))


@functools.lru_cache(maxsize=4096)
def names_in(node: ast.AST) -> frozenset[str]:
    if isinstance(node, ast.Name):
        return frozenset([node.id])
    return frozenset().union(*map(names_in, ast.iter_child_nodes(node)))


def statements_in(block: Sequence[ast.stmt]) -> Iterator[Any]:
    """Every statement, at any depth."""
    for statement in block:
        yield statement
        yield from statements_in(getattr(statement, "body", []) + getattr(statement, "orelse", []))


def nodes_in(block: Block) -> Iterator[ast.AST]:
    return ast.walk(ast.Module(block, []))


def assigned_in(block: Sequence[ast.stmt]) -> set[str]:
    return set(map(assigned_by, statements_in(block))) - {""}


def from_line_of(original: ast.stmt, block: Block) -> Block:
    """The block, with the user's line of `original` on each statement that has none."""
    origin = getattr(original, "origin", None)
    return [changed(each, origin=getattr(each, "origin", None) or origin) for each in block]


def turn_of(loop: Loop) -> str:
    """The variable that counts a loop's turns, which `Tapes` gives it."""
    return vars(loop)["turn"]


def range_of(loop: ast.For) -> tuple[ast.expr, ast.expr, ast.expr]:
    """Start, stop and step."""
    assert isinstance(loop.iter, ast.Call)
    bounds = [ast.Constant(0)] * (len(loop.iter.args) == 1) + loop.iter.args + [ast.Constant(1)]
    return bounds[0], bounds[1], bounds[2]


def literal(node: ast.expr) -> Any:
    """The value of a number that is written out, such as `-1`, or else None."""
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None


def assigned_by(statement: ast.stmt) -> str:
    """The variable that an assignment or a `for` sets, or else ""."""
    match statement:
        case ast.Assign([ast.Name(variable)]) | ast.For(ast.Name(variable)):
            return variable
    return ""


def own_parts(statement: ast.stmt) -> list[ast.expr]:
    """A statement's expressions, without those of the statements inside it."""
    return [part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr)]


def renamed(block: Block, new_names: dict[str, str]) -> Block:
    nodes = {old: name(new) for old, new in new_names.items()}
    return rewrite(block, lambda node: nodes.get(getattr(node, "id", "")))


def indices(index: ast.expr) -> list[ast.expr]:
    return index.elts if isinstance(index, ast.Tuple) else [index]


def negated(value: ast.expr) -> ast.expr:
    match value:
        case ast.UnaryOp(ast.USub(), operand):
            return operand
        case ast.BinOp(left, ast.Mult() | ast.Div()):
            return changed(value, left=negated(left))
    return ast.UnaryOp(ast.USub(), value)


def product_sign(value: ast.expr) -> tuple[bool, ast.expr]:
    """Whether a term starts with a minus, as `-a * b` does, and the term without it."""
    match value:
        case ast.UnaryOp(ast.USub(), operand):
            return True, operand
        case ast.BinOp(left, ast.Mult() | ast.Div()):
            negative, left = product_sign(left)
            return negative, changed(value, left=left)
    return False, value


def plus(total: ast.expr | None, term: ast.expr) -> ast.expr:
    if total is None:
        return term
    negative, term = product_sign(term)
    return ast.BinOp(total, ast.Sub() if negative else ast.Add(), term)
