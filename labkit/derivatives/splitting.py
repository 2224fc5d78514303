"""One dtype for each variable.

numba lets a name hold an integer here and a float there, and converts where paths join. A checkpoint, a tape
or an added branch would mix those up. So such a name becomes one variable for each dtype, and the conversions
are written out.
"""

import ast
from collections import defaultdict

import numpy as np

from labkit.derivatives.dtypes import dtype_of
from labkit.derivatives.program import UNKNOWN, Program
from labkit.derivatives.pruning import Liveness
from labkit.derivatives.syntax import (
    Block,
    assigned_by,
    assignment,
    changed,
    expression,
    from_line_of,
    name,
    names_in,
    nodes_in,
    rewrite,
    statements_in,
)


def split_by_dtype(program: Program) -> None:
    dtypes: dict[str, set[np.dtype]] = defaultdict(set)
    for statement in statements_in(program.body):
        if variable := assigned_by(statement):
            dtypes[variable].add(_new_dtype(statement))
    read: dict[str, set[np.dtype]] = defaultdict(set)
    for node in nodes_in(program.body):
        if isinstance(node, ast.Name) and node.id in dtypes and hasattr(node, "dtype"):
            read[node.id].add(node.dtype)
    variables: dict[tuple[str, np.dtype], str] = {}
    for variable, own in dtypes.items():
        if len(every := own | read[variable]) > 1 and UNKNOWN not in every:
            # The widest dtype that is read keeps the name.
            ranked = sorted(every, key=lambda d: (d in read[variable], d.kind == "f", d.itemsize, d.kind))
            for dtype in ranked:
                new = variable if dtype == ranked[-1] else program.fresh(f"{variable}_{dtype}")
                variables[variable, dtype], program.dtypes[new] = new, dtype
                program.constants.pop(new, None)

    def converted(variable: str, dtype: np.dtype, value: ast.expr) -> Block:
        """Where paths join, numba may widen the value. Those conversions that nothing reads are pruned."""
        wider = [each for each in sorted(read[variable] - {dtype}, key=str) if np.can_cast(dtype, each)]
        casts = [changed(expression(f"np.{each}(value)", value=value), dtype=each) for each in wider]
        return [changed(assignment(variables[variable, c.dtype], c), is_optional=True) for c in casts]

    def split(node: ast.AST) -> Block | ast.AST | None:
        if isinstance(node, ast.Name):
            key = node.id, dtype_of(node)
            return changed(node, id=variables[key]) if key in variables else None
        if not isinstance(node, ast.Assign | ast.For):
            return None
        if (key := (assigned_by(node), _new_dtype(node))) not in variables:
            return None
        own = changed(name(variables[key]), dtype=key[1])
        if isinstance(node, ast.For):
            body = converted(*key, own) + rewrite(node.body, split)
            return changed(node, target=own, iter=rewrite(node.iter, split), body=body)
        value = rewrite(node.value, split)
        is_constant = names_in(value) <= {"np", *program.globals}
        first = changed(node, targets=[own], value=value, is_optional=is_constant)
        return from_line_of(node, [first, *converted(*key, value if is_constant else own)])

    if variables:
        body, prune = rewrite(program.body, split), Liveness(program).without_dead
        program.body = prune(body, set(), lambda statement: not getattr(statement, "is_optional", False))[0]


def _new_dtype(statement: ast.Assign | ast.For) -> np.dtype:
    return dtype_of(statement.target if isinstance(statement, ast.For) else statement.value)
