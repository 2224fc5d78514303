"""`check` itself: the table of checks, and which of them run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from labkit.checking import (
    gradient_checks,
    loop_checks,
    thread_checks,
    transform_checks,
    value_checks,
    vmap_checks,
)
from labkit.checking import vmap_gradient_checks as combined
from labkit.checking.explaining import counterexample
from labkit.checking.isolation import isolated
from labkit.checking.progress import progress_line
from labkit.checking.report import TITLES, Finding, Report
from labkit.checking.subject import Subject
from labkit.checking.verdicts import Verdict, errors_fail


@dataclass(frozen=True)
class Check:
    group: str
    name: str
    run: Callable[[Subject], None]
    # A check is skipped unless these pass, so that one fault is reported once.
    needs: tuple[str, ...]


_PLAIN = ("mutation",)
_SLOPES = ("finite differences",)
CHECKS = (
    Check("values", "call", value_checks.call, ()),
    Check("values", "threads", thread_checks.forward, ("call",)),
    Check("values", "repeatable", value_checks.repeatable, ("call",)),
    Check("values", "mutation", value_checks.mutation, ("repeatable",)),
    Check("values", "reference", value_checks.reference, _PLAIN),
    Check("values", "tuned kernel", thread_checks.tuned_kernel, _PLAIN),
    Check("values", "input strides", value_checks.input_strides, _PLAIN),
    Check("values", "precision", value_checks.precision, _PLAIN),
    Check("gradients", "backward", gradient_checks.backward, _PLAIN),
    Check("gradients", "backward threads", thread_checks.backward, ("backward",)),
    Check("gradients", "finite differences", gradient_checks.finite_differences, ("backward",)),
    Check("gradients", "gradient strides", gradient_checks.gradient_strides, ("backward",)),
    Check("vmap", "in_dims", vmap_checks.in_dims, _PLAIN),
    Check("vmap", "batch axes", vmap_checks.batch_axes, ("in_dims",)),
    Check("vmap", "nested vmap", vmap_checks.nested, ("batch axes",)),
    Check("vmap", "batch of one", vmap_checks.batch_of_one, ("in_dims",)),
    Check("vmap", "empty batch", vmap_checks.empty_batch, ("in_dims",)),
    Check("vmap", "hidden loops", loop_checks.forward_loops, ("in_dims",)),
    Check("vmap gradients", "vmap backward", combined.backward_through_vmap, ("backward", "batch axes")),
    Check("vmap gradients", "func.grad", combined.func_grad, ("backward", "in_dims")),
    Check("vmap gradients", "grad(vmap)", combined.grad_of_vmap, ("func.grad", "vmap backward")),
    Check("vmap gradients", "vmap(grad)", combined.vmap_of_grad, ("func.grad", "vmap backward")),
    Check("vmap gradients", "jacrev", combined.jacrev, ("vmap(grad)",)),
    Check("vmap gradients", "backward loops", loop_checks.backward_loops, ("vmap(grad)", "hidden loops")),
    Check("transforms", "forward mode", transform_checks.forward_mode, _SLOPES),
    Check("transforms", "forward mode twice", transform_checks.forward_mode_twice, ("forward mode",)),
    Check("transforms", "second order", transform_checks.second_order, _SLOPES),
    Check("transforms", "autocast", transform_checks.autocast, _PLAIN),
    Check("compile", "torch.compile", transform_checks.compiled, _PLAIN),
    Check("compile", "compile(vmap)", transform_checks.compiled_vmap, ("in_dims",)),
)
_GROUPS = list(dict.fromkeys(step.group for step in CHECKS))
# These are about kernels, and are left out of the report of a function that launches none.
_KERNEL_CHECKS = {"threads", "backward threads", "tuned kernel"}
# Only a rule can have these faults, and a few of torch's own do.
_RULE_FAULTS = {"ignores-in-dims", "nested-vmap", "empty-batch", "python-loop", "rule-dtype"}
_RULE_FAULTS |= {"backward-rule", "nested-jvp"}


def check(
    fn: Callable[..., object],
    *args: object,
    reference: Callable[..., object] | None = None,
    fixed: int | str | Iterable[int | str] = (),
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    differentiable: bool | None = None,
    compile: bool | str = False,
    progress: bool = True,
) -> Report:
    """Audit `fn(*args)`: its values, races, strides, gradients, vmap rule and other transforms.

    Pass one small, unbatched example. The oracles are a plain loop and finite differences.

    Args:
        reference: A function of the same arguments whose values `fn` must match.
        fixed: Names or positions of arguments that are never varied, batched or differentiated.
        only, skip: Names of checks, or of the groups "values", "gradients", "vmap", "vmap gradients",
            "transforms" and "compile". `only` also brings the checks that these build on.
        differentiable: True fails a function that has no gradients, and False skips the gradient checks.
            By default, having none fails only if `reference` has them.
        compile: True adds the torch.compile checks, with the "aot_eager" back end. A string names another.
        progress: Whether an audit that takes over three seconds says how far it has got.

    Returns:
        A report that is true when no check failed: `assert report.ok, report`.

    >>> import torch
    >>> import labkit
    >>> labkit.check(torch.sin, torch.randn(5), reference=torch.cos, only="values")["reference"].cause
    'wrong-values'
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
    checks = _select(only, skip, bool(compile))
    labels = list(fixed) if isinstance(fixed, Iterable) and not isinstance(fixed, str) else [fixed]
    backend = compile if isinstance(compile, str) else "aot_eager"
    with torch.inference_mode(False):
        subject = Subject(fn, args, reference, labels, differentiable, backend)
    findings: dict[str, Finding] = {}
    blockers: dict[str, str] = {}
    with isolated(subject.device), progress_line(progress) as show:
        for number, step in enumerate(checks, start=1):
            if step.name in _KERNEL_CHECKS and not subject.launches_kernels:
                continue
            if blocker := next((blockers[name] for name in step.needs if name in blockers), None):
                reason = f'Needs "{TITLES.get(blocker, blocker)}".'
                findings[step.name] = Finding(step.name, "skipped", "blocked", reason)
                blockers[step.name] = blocker
            else:
                show(f"Checking {subject.name}: {step.name} ({number} of {len(checks)})")
                findings[step.name] = _run(step, subject)
                blockers |= dict.fromkeys(_blocked_by(findings[step.name], step, subject), step.name)
    shown = tuple(finding for finding in findings.values() if finding.cause != thread_checks.NO_KERNELS)
    return Report(subject.text(), shown, tuple(subject.notes))


def _run(step: Check, subject: Subject) -> Finding:
    subject.refusals.clear()
    try:
        with errors_fail(None if step.group in ("transforms", "compile") else "raises", subject.text()):
            step.run(subject)
        if subject.refusals:
            raise subject.refusals[0]
    except Verdict as verdict:
        if verdict.cause == "no-vmap-rule" and step.name in ("vmap(grad)", "jacrev"):
            verdict.cause = "backward-rule"  # Forward is known to have a rule by now.
        if verdict.error and subject.has_sparse_gradient and step.group == "vmap gradients":
            verdict.status, verdict.cause = "unsupported", "not-implemented"  # torch.func has few sparse ops.
        if verdict.cause in _RULE_FAULTS and subject.is_plain_torch:
            verdict.status, verdict.cause = "unsupported", "torch-fault"
            verdict.evidence = f"{verdict.call}: {verdict.evidence}"
        if verdict.reproducer and verdict.status == "fail":
            return verdict.finding(step.name, counterexample(subject, verdict.reproducer))
        return verdict.finding(step.name)
    return Finding(step.name, "pass")


def _blocked_by(finding: Finding, step: Check, subject: Subject) -> tuple[str, ...]:
    """The checks that later ones can no longer build on."""
    if step.name in ("threads", "backward threads"):  # After a race, no value can be trusted.
        return step.needs * (finding.status == "fail")
    if step.name == "in_dims":  # A rule may refuse some patterns and handle the rest.
        return (step.name,) * (finding.status == "fail" or not subject.patterns)
    is_sound = finding.status == "pass" or (step.name == "batch axes" and finding.status == "skipped")
    return () if is_sound else (step.name,)


def _select(only: str | Iterable[str] | None, skip: str | Iterable[str], compile: bool) -> list[Check]:
    wanted = _names("only", [group for group in _GROUPS if group != "compile"] if only is None else only)
    if compile:
        wanted |= _names("compile", "compile")
    unwanted = _names("skip", skip)
    # The first three checks make every comparison meaningful, so they always run.
    unwanted -= {"call", "repeatable", "mutation"}
    for step in CHECKS:
        if unwanted.intersection(step.needs):
            unwanted.add(step.name)
    wanted -= unwanted
    if not wanted:
        raise ValueError(f"only={only!r} and skip={skip!r} leave no check to run.")
    for step in reversed(CHECKS):
        if step.name in wanted:
            wanted.update(step.needs)
            if step.group == "compile" and "backward" not in unwanted:
                wanted.add("backward")
    return [step for step in CHECKS if step.name in wanted]


def _names(option: str, given: str | Iterable[str]) -> set[str]:
    names = set()
    for name in [given] if isinstance(given, str) else given:
        matches = {step.name for step in CHECKS if name in (step.name, TITLES.get(step.name), step.group)}
        if not matches:
            known = f"groups from {_GROUPS} or checks from {[step.name for step in CHECKS]}"
            raise ValueError(f"{option} holds {name!r}, but must name {known}.")
        names |= matches
    return names
