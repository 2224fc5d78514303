"""`check` itself: the table of rows, and which of them run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from labkit.checking import (
    gradient_rows,
    loop_rows,
    transform_rows,
    value_rows,
    vmap_gradient_rows,
    vmap_rows,
)
from labkit.checking.isolation import isolated
from labkit.checking.report import Finding, Report
from labkit.checking.subject import Subject, TooLarge
from labkit.checking.verdicts import Verdict, errors_are_unsupported, errors_fail


@dataclass(frozen=True)
class Row:
    group: str
    name: str
    run: Callable[[Subject], None]
    # A row is skipped unless these pass, so that one fault is reported once.
    needs: tuple[str, ...]


_PLAIN = ("mutation",)
_SLOPES = ("finite differences",)
ROWS = (
    Row("values", "call", value_rows.call, ()),
    Row("values", "repeatable", value_rows.repeatable, ("call",)),
    Row("values", "mutation", value_rows.mutation, ("repeatable",)),
    Row("values", "reference", value_rows.reference, _PLAIN),
    Row("values", "input strides", value_rows.input_strides, _PLAIN),
    Row("values", "precision", value_rows.precision, _PLAIN),
    Row("gradients", "backward", gradient_rows.backward, _PLAIN),
    Row("gradients", "finite differences", gradient_rows.finite_differences, ("backward",)),
    Row("gradients", "gradient strides", gradient_rows.gradient_strides, ("backward",)),
    Row("vmap", "in_dims", vmap_rows.in_dims, _PLAIN),
    Row("vmap", "batch axes", vmap_rows.batch_axes, ("in_dims",)),
    Row("vmap", "nested vmap", vmap_rows.nested, ("batch axes",)),
    Row("vmap", "batch of one", vmap_rows.batch_of_one, ("in_dims",)),
    Row("vmap", "empty batch", vmap_rows.empty_batch, ("in_dims",)),
    Row("vmap", "hidden loops", loop_rows.forward_loops, ("in_dims",)),
    Row(
        "vmap gradients",
        "vmap backward",
        vmap_gradient_rows.backward_through_vmap,
        ("backward", "batch axes"),
    ),
    Row("vmap gradients", "func.grad", vmap_gradient_rows.func_grad, ("backward", "in_dims")),
    Row("vmap gradients", "grad(vmap)", vmap_gradient_rows.grad_of_vmap, ("func.grad", "vmap backward")),
    Row("vmap gradients", "vmap(grad)", vmap_gradient_rows.vmap_of_grad, ("func.grad", "vmap backward")),
    Row("vmap gradients", "jacrev", vmap_gradient_rows.jacrev, ("vmap(grad)",)),
    Row("vmap gradients", "backward loops", loop_rows.backward_loops, ("vmap(grad)", "hidden loops")),
    Row("transforms", "forward mode", transform_rows.forward_mode, _SLOPES),
    Row("transforms", "forward mode twice", transform_rows.forward_mode_twice, ("forward mode",)),
    Row("transforms", "second order", transform_rows.second_order, _SLOPES),
    Row("transforms", "autocast", transform_rows.autocast, _PLAIN),
    Row("compile", "torch.compile", transform_rows.compiled, _PLAIN),
    Row("compile", "compile(vmap)", transform_rows.compiled_vmap, ("in_dims",)),
)
_BY_NAME = {row.name: row for row in ROWS}
# Only a rule can have these faults, and a few of torch's own do.
_RULE_FAULTS = ("ignores-in-dims", "nested-vmap", "empty-batch", "python-loop", "backward-rule", "nested-jvp")


def check(
    fn: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    fixed: int | str | Iterable[int | str] = (),
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    differentiable: bool | None = None,
    compile: bool | str = False,
) -> Report:
    """Audit `fn(*args)`: its values, strides, gradients, vmap rule and other transforms.

    Pass one small, unbatched example. The oracles are a plain loop and finite differences.

    Args:
        reference: A function of the same arguments whose values `fn` must match.
        fixed: Names or positions of arguments that are never varied, batched or differentiated.
        only, skip: Names of rows, or of the groups "values", "gradients", "vmap", "vmap gradients",
            "transforms" and "compile". `only` brings the rows that its rows build on.
        differentiable: True fails a function that has no gradients, and False skips the gradient rows.
            By default, having none fails only if `reference` has them.
        compile: True adds the torch.compile rows, with the "aot_eager" back end. A string names another.

    Returns:
        A report that is true when no row failed: `assert report.ok, report`.
    """
    if isinstance(fn, type) and issubclass(fn, torch.autograd.Function):
        fn = fn.apply
    if not callable(fn):
        raise TypeError(
            f"fn must be callable, but it is a {type(fn).__name__}. Write check(f, x), not check(f(x))."
        )
    if reference is not None and not callable(reference):
        raise TypeError(
            f"reference must be a function of fn's arguments, but it is a {type(reference).__name__}."
        )
    rows = _select(only, skip, bool(compile))
    labels = list(fixed) if isinstance(fixed, Iterable) and not isinstance(fixed, str) else [fixed]
    backend = compile if isinstance(compile, str) else "aot_eager"
    with torch.inference_mode(False):
        subject = Subject(fn, args, reference, labels, differentiable, backend)
    findings: dict[str, Finding] = {}
    blockers: dict[str, str] = {}
    with isolated(subject.device):
        for row in rows:
            if blocker := next((blockers[name] for name in row.needs if name in blockers), None):
                findings[row.name] = Finding(row.name, "skipped", "blocked", f'Needs "{blocker}".')
                blockers[row.name] = blocker
            else:
                findings[row.name] = _run(row, subject)
                if _blocks_others(findings[row.name], subject):
                    blockers[row.name] = row.name
    return Report(subject.text(), tuple(findings.values()), tuple(subject.notes))


def _run(row: Row, subject: Subject) -> Finding:
    optional = row.group in ("transforms", "compile")
    try:
        with errors_are_unsupported(subject.text()) if optional else errors_fail("raises", subject.text()):
            row.run(subject)
    except Verdict as verdict:
        if isinstance(verdict.error, TooLarge | value_rows.BadReference):
            raise ValueError(str(verdict.error)) from verdict.error.__cause__
        if verdict.cause in _RULE_FAULTS and subject.is_plain_torch:
            verdict.status, verdict.cause = "unsupported", "torch-fault"
            verdict.evidence = f"{verdict.call}: {verdict.evidence}"
        return verdict.finding(row.name)
    return Finding(row.name, "pass")


def _blocks_others(finding: Finding, subject: Subject) -> bool:
    if finding.name == "in_dims":  # A rule may refuse some patterns and handle the rest.
        return finding.status == "fail" or not subject.patterns
    if finding.name == "batch axes" and finding.status == "skipped":
        return False
    return finding.status != "pass"


def _select(only: str | Iterable[str] | None, skip: str | Iterable[str], compile: bool) -> list[Row]:
    wanted = {row.name for row in ROWS if row.group != "compile"} if only is None else _names("only", only)
    if compile:
        wanted |= _names("compile", "compile")
    unwanted = _names("skip", skip)
    # The first three rows make every comparison meaningful, so they always run.
    unwanted -= {"call", "repeatable", "mutation"}
    for row in ROWS:
        if unwanted.intersection(row.needs):
            unwanted.add(row.name)
    wanted -= unwanted
    if not wanted:
        raise ValueError(f"only={only!r} and skip={skip!r} leave no row to run.")
    for row in reversed(ROWS):
        if row.name in wanted:
            wanted.update(row.needs)
            if row.group == "compile" and "backward" not in unwanted:
                wanted.add("backward")
    return [row for row in ROWS if row.name in wanted]


def _names(option: str, given: str | Iterable[str]) -> set[str]:
    names = set()
    for name in [given] if isinstance(given, str) else given:
        matches = {row.name for row in ROWS if name in (row.name, row.group)}
        if not matches:
            groups = list(dict.fromkeys(row.group for row in ROWS))
            raise ValueError(
                f"{option} holds {name!r}, but must name groups from {groups} or rows from {list(_BY_NAME)}."
            )
        names |= matches
    return names
