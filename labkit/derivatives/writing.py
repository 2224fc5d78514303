"""Writing a program out as numba.cuda source, and making a kernel of it."""

import ast
import hashlib
import inspect
import linecache
import math
import re
from typing import Any

import numpy as np
from numba import cuda

from labkit.base.numba_internals.functions import jit_option
from labkit.derivatives.helpers import HELPERS
from labkit.derivatives.program import Program
from labkit.derivatives.syntax import Block, changed, code, names_in, rewrite, text


def kernel_from(program: Program, original: Any, suffix: str) -> Any:
    """A lazy `@cuda.jit` kernel with a `source` attribute. Tracebacks and `inspect` find that source too."""
    program.body = rewrite(program.body, _tidied)
    name, body = f"{program.name}_{suffix}", program.declarations() + program.body
    used = set().union(*map(names_in, body))
    definition = changed(
        code(f"def {name}({', '.join(program.parameters)}): pass")[0], body=body or [ast.Pass()]
    )
    function = re.sub(r"(?m)^( *)['\"]+(# .*?)(\"\"\"|['\"])$", r"\1\2", text(definition))
    options = {"fastmath": fastmath} if (fastmath := jit_option(original, "fastmath")) else {}
    given = {key: value for key, value in program.globals.items() if key in used}
    source = f"{_preamble(given)}\n\n\n@cuda.jit{'(fastmath=True)' if options else ''}\n{function}\n"

    filename = f"<labkit {name} {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    module = ast.parse(source)
    namespace = {"__name__": original.py_func.__module__, "math": math, "np": np, "cuda": cuda, **given}
    exec(compile(ast.Module(module.body[-1:], []), filename, "exec"), namespace)
    namespace[name].source = source
    return namespace[name]


def _preamble(given: dict[str, Any]) -> str:
    """The imports, constants and helpers, so that the source can be pasted into a cell."""
    constants = []
    for key, value in given.items():
        if isinstance(value, int | float | np.number):
            constants.append(f"{key} = " + re.sub(r"\b(inf|nan)\b", r"math.\1", repr(value)))
        elif key not in HELPERS:
            constants.append(f"# {key} is as in the original kernel.")
    helpers = [inspect.getsource(HELPERS[key].py_func).rstrip() for key in given if key in HELPERS]
    top = "\n\n".join(
        filter(None, ["import math\n\nimport numpy as np\nfrom numba import cuda", "\n".join(constants)])
    )
    return "\n\n\n".join([top, *helpers])


def _tidied(node: Any) -> Any:
    match node:
        case ast.Delete():
            return []
        case ast.Assign([ast.Name(variable) as target], ast.BinOp(ast.Name(left), operator, right)) if (
            left == variable
        ):
            return ast.AugAssign(target, operator, right)
        case ast.If(test, body, orelse):
            body, orelse = rewrite(body, _tidied), rewrite(orelse, _tidied)
            if not body:
                return ast.If(_opposite(test), orelse, []) if orelse else []
            return ast.If(test, body, orelse)
        case ast.For() | ast.While():
            return changed(node, body=_or_pass(rewrite(node.body, _tidied)))
    return node if isinstance(node, ast.stmt) else None


def _or_pass(block: Block) -> Block:
    return block or [ast.Pass()]


def _opposite(test: ast.expr) -> ast.expr:
    is_negated = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
    return test.operand if is_negated else ast.UnaryOp(ast.Not(), test)  # type: ignore[attr-defined]
