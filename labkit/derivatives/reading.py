"""Finding a function's source, and the values of the names that it uses."""

import ast
import builtins
import dis
import functools
import linecache
from types import CodeType, FunctionType

FunctionNode = ast.FunctionDef | ast.Lambda

_parse = functools.lru_cache(maxsize=8)(ast.parse)


def definition_of(function: FunctionType) -> FunctionNode | None:
    """None if there is no source, as in `exec`, or if its file was edited after it was imported."""
    compiled = function.__code__
    try:
        module = _parse("".join(linecache.getlines(compiled.co_filename, function.__globals__)))
    except SyntaxError:
        return None
    for node in ast.walk(module):
        if isinstance(node, FunctionNode):
            first_line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            if first_line == compiled.co_firstlineno and _compiles_to(node, compiled):
                return node
    return None


def _compiles_to(node: FunctionNode, compiled: CodeType) -> bool:
    if any(isinstance(part, ast.Assert) for part in ast.walk(node)):  # pytest and -O rewrite these.
        return getattr(node, "name", None) == compiled.co_name
    statement = node if isinstance(node, ast.FunctionDef) else ast.copy_location(ast.Expr(node), node)
    module = compile(ast.Module([statement], []), compiled.co_filename, "exec")
    return any(isinstance(c, CodeType) and _outline(c) == _outline(compiled) for c in module.co_consts)


def _outline(compiled: CodeType) -> list[object]:
    """The names, numbers and operators in order. Other details of bytecode depend on the code around it."""
    outline: list[object] = []
    for step in dis.get_instructions(compiled):
        if step.opname in ("BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE"):
            outline += [step.opname, step.arg]
        elif step.opname.startswith(("LOAD_", "STORE_")) and step.opname != "LOAD_CLOSURE":
            values = step.argval if isinstance(step.argval, tuple) else [step.argval]
            outline += [value for value in values if isinstance(value, str | int | float) and value == value]
        elif step.opname == "MAKE_FUNCTION":  # What a nested function captures depends on that code too.
            return [compiled.co_name, compiled.co_varnames]
    return outline


def outer_value(function: FunctionType, name: str) -> object:
    """What a name means that the function does not assign. Raises KeyError if nothing."""
    if name in function.__code__.co_freevars:
        assert function.__closure__ is not None
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    return function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]
