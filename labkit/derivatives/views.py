"""Views that change from turn to turn of a loop, as when two buffers are swapped.

A checkpoint holds only numbers. So beside such a view go the numbers that make it: which of its possible
forms it has, and that form's indices. Each turn starts by making the view from them.
"""

import ast

import numpy as np

from labkit.derivatives.program import VIEW_METHODS, Program, Unsupported, arrays_under, blaming
from labkit.derivatives.pruning import Liveness
from labkit.derivatives.syntax import (
    Block,
    Loop,
    assigned_by,
    assigned_in,
    assignment,
    changed,
    code,
    expression,
    name,
    names_in,
    rewrite,
    statements_in,
    text,
)

_MOST_FORMS = 16
_INDEX = "index__"


def describe_carried_views(program: Program) -> None:
    liveness = Liveness(program)

    def carried(loop: Loop) -> list[str]:
        views = set(filter(program.is_view, assigned_in(loop.body)))
        return sorted(views and views & liveness.needed_by(loop.body))

    loops = [each for each in statements_in(program.body) if isinstance(each, Loop)]
    if not (wanted := {view for loop in loops for view in carried(loop)}):
        return
    described = _Descriptions(program, wanted, assigned_in(loops))

    def with_numbers(node: ast.AST) -> Block | ast.stmt | None:
        if isinstance(node, Loop):
            made = [statement for view in carried(node) for statement in described.making(view)]
            return changed(node, body=made + rewrite(node.body, with_numbers))
        if isinstance(node, ast.Assign) and assigned_by(node) in described.forms:
            return [*described.describing(node), node]
        return None

    program.body = rewrite(program.body, with_numbers)


class _Descriptions:
    """A *form* is the text of a view of a fixed array, with `index__0` and so on for its indices."""

    def __init__(self, program: Program, wanted: set[str], set_in_loops: set[str]) -> None:
        self.program = program
        sites = [each for each in statements_in(program.body) if assigned_by(each) in program.arrays]
        targets = list(map(assigned_by, sites))
        self.changing = {view for view in targets if view in set_in_loops or targets.count(view) > 1}
        self.forms: dict[str, list[str]] = {view: [] for view in wanted}
        size = None
        while size != (size := sum(1 + len(forms) for forms in self.forms.values())):
            for site in sites:
                if (own := self.forms.get(assigned_by(site))) is not None:
                    with blaming(site):
                        own += [form for _, form, _ in self._outcomes(site.value) if form not in own]
                        if len(own) > _MOST_FORMS:
                            raise Unsupported(
                                f"a loop keeps taking views of the view `{assigned_by(site)}`. "
                                "Keep the array as it is, and change an offset"
                            )
        self.numbers = {view: self._variables(view) for view in sorted(self.forms)}
        self.all_forms = sorted({form for forms in self.forms.values() for form in forms})

    def _variables(self, view: str) -> list[str]:
        count = max(form.count(_INDEX) for form in self.forms[view])
        wishes = [f"{view}_form", *[f"{view}_index"] * count]
        return [self.program.variable(wish, np.int64) for wish in wishes]

    def _base(self, value: ast.expr) -> str:
        """The changing view that `value` is taken from, or ""."""
        bases = arrays_under(value) & self.changing
        if bases and len(arrays_under(value)) > 1:
            raise Unsupported("it picks from a tuple of views that change in a loop. Use an `if`")
        return min(bases, default="")

    def _outcomes(self, value: ast.expr) -> list[tuple[str, str, list[ast.expr]]]:
        """For each form of the base: that form, the form of `value`, and the indices that `value` adds."""
        base, found = self._base(value), []
        for old in self.forms.setdefault(base, []) if base else [""]:
            added: list[ast.expr] = []

            def blank(node: ast.AST, old: str = old, added: list[ast.expr] = added) -> ast.expr | None:
                if isinstance(node, ast.Name) and node.id == base:
                    return expression(old)
                is_method = isinstance(node, ast.Attribute) and node.attr in VIEW_METHODS
                if is_method or isinstance(node, ast.Slice | ast.Tuple) or self.program.array_kind(node):
                    return None
                assert isinstance(node, ast.expr)
                if not names_in(node):
                    return node
                added.append(node)
                return name(f"{_INDEX}{old.count(_INDEX) + len(added) - 1}")

            found.append((old, text(rewrite(value, blank)), added))
        return found

    def describing(self, site: ast.Assign) -> Block:
        own, base = self.numbers[assigned_by(site)], self._base(site.value)
        if text(site.value) == base:
            return list(map(assignment, own, self.numbers[base]))
        cases = {}
        for old, form, added in self._outcomes(site.value):
            inherited = self.numbers[base][1 : 1 + old.count(_INDEX)] if base else []
            values = [self.all_forms.index(form), *inherited, *(expression("int(k)", k=k) for k in added)]
            cases[old] = list(map(assignment, own, values))
        return self._by_form(base, cases)

    def making(self, view: str) -> Block:
        indices = {f"{_INDEX}{k}": variable for k, variable in enumerate(self.numbers[view][1:])}
        return self._by_form(view, {form: code(f"{view} = {form}", **indices) for form in self.forms[view]})

    def _by_form(self, view: str, cases: dict[str, Block]) -> Block:
        *others, (_, result) = cases.items()
        for form, block in others:
            test = expression("form == k", form=self.numbers[view][0], k=self.all_forms.index(form))
            result = [ast.If(test, block, result)]
        return result
