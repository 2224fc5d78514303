"""Writing a program out as numba.cuda source, and making a kernel of it."""

import ast
import inspect
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from labkit.base.numba_internals.functions import Jitted, jit_option
from labkit.derivatives.helpers import HELPERS
from labkit.derivatives.launches import Buffer
from labkit.derivatives.program import MODULES, Program
from labkit.derivatives.syntax import Block, changed, code, renamed, rewrite, text
from labkit.kernel import function_from_source


class KernelSource(NamedTuple):
    """A generated kernel in a form that can be kept on disk."""

    module: str
    source: str
    given: dict[str, object]  # The globals that it has from the original kernel.

    def kernel(self) -> Jitted:
        """A lazy `@cuda.jit` kernel with a `source` attribute. Tracebacks and `inspect` find that too."""
        namespace = {"__name__": self.module, **MODULES, **HELPERS, **self.given}
        kernel: Jitted = function_from_source(self.source, namespace)
        kernel.source = self.source
        return kernel


def listing_of(program: Program, buffers: Sequence[Buffer], original: Jitted, suffix: str) -> KernelSource:
    program.body = rewrite(program.body, tidied)
    used = program.names_used()
    real = {each: program.fresh(wish) for each, wish in program.temporaries.items() if each in used}
    name, body = f"{program.name}_{suffix}", renamed(program.declarations() + program.body, real)
    parameters = ", ".join([*program.parameters, *(each.name for each in buffers)])
    definition = changed(code(f"def {name}({parameters}): pass")[0], body=body or [ast.Pass()])
    function = re.sub(r"(?m)^( *)['\"]+(# .*?)(\"\"\"|['\"])$", r"\1\2", text(definition))
    options = {"fastmath": fastmath} if (fastmath := jit_option(original, "fastmath")) else {}
    given = {key: value for key, value in program.globals.items() if key in used}
    source = f"{_preamble(given)}\n\n\n@cuda.jit{'(fastmath=True)' if options else ''}\n{function}\n"
    constants = {key: value for key, value in given.items() if key not in HELPERS}
    return KernelSource(original.py_func.__module__, source, constants)


def _preamble(given: dict[str, object]) -> str:
    """The imports, constants and helpers, so that the source can be pasted into a cell."""
    constants = []
    for key, value in given.items():
        if isinstance(value, int | float | np.number):
            constants.append(f"{key} = " + re.sub(r"\b(inf|nan)\b", r"math.\1", repr(value)))
        elif key not in HELPERS:
            constants.append(f"# {key} is as in the original kernel.")
    helpers = [inspect.getsource(HELPERS[key].py_func).rstrip() for key in given if key in HELPERS]
    top = "\n".join(["import math", "", "import numpy as np", "from numba import cuda", "", *constants])
    return "\n\n\n".join([top.rstrip(), *helpers])


def tidied(node: ast.AST) -> Block | ast.stmt | None:
    match node:
        case ast.Delete():
            return []
        case ast.Assign([ast.Name() as target], ast.BinOp(left, operator, right)) if text(left) == target.id:
            return ast.AugAssign(target, operator, right)
        case ast.If(test, body, orelse):
            body, orelse = rewrite(body, tidied), rewrite(orelse, tidied)
            if not body:
                return ast.If(_opposite(test), orelse, []) if orelse else []
            return ast.If(test, body, orelse)
        case ast.For() | ast.While():
            return changed(node, body=rewrite(node.body, tidied) or [ast.Pass()])
    return node if isinstance(node, ast.stmt) else None


def _opposite(test: ast.expr) -> ast.expr:
    is_negated = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
    return test.operand if is_negated else ast.UnaryOp(ast.Not(), test)  # type: ignore[attr-defined]
