"""Shapes such as `(TILE, TILE + 1)`, which are constant but which CUDA's compiler does not work out."""

from types import ModuleType
from typing import Any

from labkit.base.numba_internals.compiler import build_definitions, ir
from labkit.kernel import cuda_path


class _NotConstant(Exception):
    pass


def _evaluate(node: Any, definitions: dict[str, list[Any]]) -> tuple[Any, bool]:
    """A node's value, and whether CUDA's compiler would know it too."""
    if isinstance(node, ir.Var) and len(found := definitions.get(node.name, [])) == 1:
        return _evaluate(found[0], definitions)
    if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
        return node.value, True
    operation = getattr(node, "op", None)
    if operation == "build_tuple":
        items = [_evaluate(item, definitions) for item in node.items]
        return tuple(value for value, _ in items), all(known for _, known in items)
    if operation == "getattr":
        owner = _evaluate(node.value, definitions)[0]
        if (isinstance(owner, ModuleType) or cuda_path(owner)) and hasattr(owner, node.attr):
            return getattr(owner, node.attr), False
    if operation == "binop":
        left, right = (_evaluate(side, definitions)[0] for side in (node.lhs, node.rhs))
        if type(left) is type(right) is int and right > 0:
            return node.fn(left, right), False
    raise _NotConstant


def fold_array_shapes(form: Any) -> list[tuple[str, int]]:
    """Put constants in place of such shapes. Returns what a GPU would say about each, and the line."""
    definitions, rejections = build_definitions(form.blocks), []
    for block in form.blocks.values():
        for statement in list(block.find_insts(ir.Assign)):
            if getattr(call := statement.value, "op", None) != "call":
                continue
            try:
                path = cuda_path(_evaluate(call.func, definitions)[0])
                if path not in ("cuda.shared.array", "cuda.local.array"):
                    continue
                shape, known = _evaluate(
                    call.args[0] if call.args else dict(call.kws).get("shape"), definitions
                )
            except _NotConstant:
                continue
            if not known:
                folded = block.scope.redefine("$shape", call.loc)
                block.prepend(ir.Assign(ir.Global("shape", shape, call.loc), folded, call.loc))
                call.args = [folded, *call.args[1:]]
                call.kws = [(name, value) for name, value in call.kws if name != "shape"]
                reason = f"The shape of {path} is worked out in the kernel. Put {shape} in a global variable."
                rejections.append((reason, call.loc.line))
    return rejections
