"""The result of `check`, as data, as text and as HTML."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Literal

from labkit.checking.causes import LESSONS
from labkit.checking.counterexample import Counterexample
from labkit.checking.naming import html_text
from labkit.inspecting import Trace

Status = Literal["pass", "fail", "unsupported", "skipped"]

# Translucent backgrounds under the theme's own text colour read well on light and on dark.
_TINTS = {"fail": "#e5393566", "unsupported": "#f0a00040", "pass": "#2e9e4f40", "skipped": "#88888830"}
_CELL = "text-align:left;vertical-align:top;padding:3px 10px"
_INDENT = " " * 13
_SMALLEST = "The smallest case found:"
# How a check is shown, where its name would claim more than it tries.
TITLES = {"in_dims": "batch on axis 0"}


@dataclass(frozen=True)
class Finding:
    """What one check found."""

    name: str
    status: Status
    cause: str = ""
    message: str = ""
    call: str = ""
    lesson: str = ""
    # These may differ between machines.
    detail: str = field(default="", repr=False, compare=False)
    error: BaseException | None = field(default=None, repr=False, compare=False)
    counterexample: Counterexample | None = field(default=None, repr=False, compare=False)
    trace: Trace | None = field(default=None, repr=False, compare=False)

    @property
    def title(self) -> str:
        return TITLES.get(self.name, self.name)

    def stepper(self) -> object:
        """Step through the launch behind this finding, from the write of the first wrong element."""
        if self.trace is None:
            raise ValueError(f"The check {self.name!r} has no launch of a kernel to step through.")
        return (self.counterexample or self.trace).stepper()


class Report(str):
    """The findings of one audit. True when none failed; iterate over it, or index it by a check's name.

    It is a string, its own text, because pytest cuts any other assertion message down to two lines.
    """

    call: str
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]

    def __new__(cls, call: str, findings: tuple[Finding, ...], notes: tuple[str, ...] = ()) -> "Report":
        report = super().__new__(cls, _text(call, findings, notes))
        report.call, report.findings, report.notes = call, findings, notes
        return report

    def __getnewargs__(self) -> tuple[str, tuple[Finding, ...], tuple[str, ...]]:  # type: ignore[override]
        return self.call, self.findings, self.notes

    @property
    def failures(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.status == "fail")

    @property
    def ok(self) -> bool:
        return not self.failures

    def stepper(self) -> object:
        """The stepper of the first failure that was traced to a kernel."""
        if traced := [finding for finding in self.failures if finding.trace]:
            return traced[0].stepper()
        raise ValueError(
            "No failure in this report was traced to a kernel, so there is none to step through."
        )

    def __bool__(self) -> bool:
        return self.ok

    def __iter__(self) -> Iterator[Finding]:  # type: ignore[override]
        return iter(self.findings)

    def __getitem__(self, name: str) -> Finding:  # type: ignore[override]
        for finding in self.findings:
            if name in (finding.name, finding.title):
                return finding
        raise KeyError(f"this report has no check {name!r}; its checks are {[each.name for each in self]}")

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        rows = "".join(_html_row(*line) for line in _condensed(self.findings))
        notes = "".join(f"<div>{escape(note)}</div>" for note in self.notes)
        # The two classes keep MathJax away from dollar signs in error messages.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<div><b>{_summary(self.findings)}</b></div><div><code>{escape(self.call)}</code></div>"
            f'<table style="margin:6px 0;table-layout:auto">{rows}</table>{notes}</div>'
        )


def _summary(findings: tuple[Finding, ...]) -> str:
    counts = Counter[str](finding.status for finding in findings)
    words = {"fail": "failed", "pass": "passed", "unsupported": "unsupported", "skipped": "skipped"}
    tally = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
    causes = ", ".join(dict.fromkeys(finding.cause for finding in findings if finding.status == "fail"))
    return f"FAILED ({causes}): {tally}" if causes else f"OK: {tally}"


def _condensed(findings: tuple[Finding, ...]) -> Iterator[tuple[Status, str, Finding]]:
    """Status, names and a finding for each line. Checks with nothing of their own to say share one."""
    lines: dict[tuple[Status, str], list[Finding]] = {}
    for finding in findings:
        shared = finding.status == "pass" or finding.cause == "blocked"
        lines.setdefault((finding.status, finding.message if shared else finding.name), []).append(finding)
    for (status, _), group in sorted(lines.items(), key=lambda line: list(_TINTS).index(line[0][0])):
        yield status, ", ".join(finding.title for finding in group), group[0]


def _text(call: str, findings: tuple[Finding, ...], notes: tuple[str, ...]) -> str:
    lines = [_summary(findings), call, ""]
    for status, names, finding in _condensed(findings):
        if status == "fail":
            lines += [
                f"{'FAIL':<{len(_INDENT)}}{names}: {finding.cause}",
                _wrap(finding.message),
                f"{_INDENT}Call: {finding.call}",
            ]
            if finding.counterexample:
                lines.append(_wrap(f"{_SMALLEST}\n{finding.counterexample}"))
            lines.append(_wrap(_pointer(finding)))
        else:
            remark = f"{names}: {finding.message}" if finding.message else names
            lines.append(_wrap(remark, status))
    return "\n".join([*lines, "", *notes] if notes else lines)


def _wrap(text: str, status: str = "") -> str:
    """Indented, with `status` in the margin of its first line."""
    wrapper = textwrap.TextWrapper(100, _INDENT, _INDENT, break_on_hyphens=False, break_long_words=False)
    return status + "\n".join(map(wrapper.fill, text.splitlines()))[len(status) :]


def _pointer(finding: Finding) -> str:
    offer = "Call .stepper() on this report to step through that launch. " if finding.trace else ""
    return f"{offer}See lesson {finding.lesson}, {LESSONS[finding.lesson]}."


def _html_row(status: Status, names: str, finding: Finding) -> str:
    text = escape(f"{names}: {finding.message}" if finding.message else names)
    if status == "fail":
        example = "<br>"
        if finding.counterexample:
            title = f'<div style="margin-top:8px"><b>{_SMALLEST}</b></div>'
            example = title + finding.counterexample._repr_html_()
        text = (
            f"<b>{escape(names)}: {escape(finding.cause)}</b><br>{html_text(finding.message)}<br>"
            f"<code>{escape(finding.call)}</code>{example}{_pointer(finding)}"
        )
    return (
        f'<tr><td style="{_CELL};white-space:nowrap;background:{_TINTS[status]}">{status}</td>'
        f'<td style="{_CELL};max-width:70em;white-space:pre-wrap">{text}</td></tr>'
    )
