"""Shapes such as `(TILE, TILE + 1)`, which are constant but which CUDA's compiler does not work out."""

from labkit.base.numba_internals.compiler import build_definitions, ir
from labkit.kernel import constants_in, cuda_path

_ARRAYS = ("cuda.shared.array", "cuda.local.array")


def _is_written_out(node: ir.Var | ir.Inst, definitions: dict[str, list[ir.Inst]]) -> bool:
    """Whether CUDA's compiler knows a constant too: it is a literal, a global or a tuple of those."""
    if isinstance(node, ir.Var):
        return all(_is_written_out(each, definitions) for each in definitions[node.name])
    if getattr(node, "op", None) == "build_tuple":
        return all(_is_written_out(item, definitions) for item in node.items)
    return isinstance(node, ir.Const | ir.Global | ir.FreeVar)


def _may_name_array(statement: ir.Stmt) -> bool:
    node = getattr(statement, "value", None)
    if isinstance(node, ir.Expr):
        return node.op == "getattr" and node.attr == "array"
    return isinstance(node, ir.Global | ir.FreeVar) and cuda_path(node.value) in _ARRAYS


def fold_array_shapes(form: ir.FunctionIR) -> list[tuple[str, int]]:
    """Put constants in place of such shapes. Returns what a GPU would say about each, and the line."""
    if not any(map(_may_name_array, (node for block in form.blocks.values() for node in block.body))):
        return []
    definitions, constants, rejections = build_definitions(form.blocks), constants_in(form), []
    for block in form.blocks.values():
        for call in list(block.find_exprs("call")):
            path = cuda_path(constants.get(call.func.name))
            if path not in _ARRAYS:
                continue
            given = call.args[0] if call.args else dict(call.kws).get("shape")
            shape = given and constants.get(given.name)
            if shape is not None and not _is_written_out(given, definitions):
                folded = block.scope.redefine("$shape", call.loc)
                block.prepend(ir.Assign(ir.Global("shape", shape, call.loc), folded, call.loc))
                call.args = [folded, *call.args[1:]]
                call.kws = [(name, value) for name, value in call.kws if name != "shape"]
                reason = f"The shape of {path} is worked out in the kernel. Put {shape} in a global variable."
                rejections.append((reason, call.loc.line))
    return rejections
