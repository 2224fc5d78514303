"""What one thread did, line by line."""

import bisect
import html
from dataclasses import dataclass

from labkit.inspecting.display import shown, table
from labkit.inspecting.records import Access, Recording, TraceTooLong
from labkit.runtime import Site

_STEPS_SHOWN = 200


@dataclass(eq=False, repr=False)
class Step:
    """One line that a thread ran, with the variables that it set and the accesses that it made."""

    site: Site
    values: dict[str, object]
    accesses: list[Access]
    callers: tuple[int, ...]  # The lines of the calls that lead to its function.
    is_entry: bool  # A device function's `def`, which sets its parameters.
    iteration: int
    start: int  # The times of its first and last rows in the log.
    end: int

    @property
    def line(self) -> int:
        return self.site.line

    @property
    def source(self) -> str:
        return self.site.source

    def __repr__(self) -> str:
        return f"Step(line={self.line}, source={self.source!r}, values={self.values})"


class History(list[Step]):
    """A thread's steps, in order. `arguments` are the kernel's numbers, which it has from the start."""

    def __init__(self, recording: Recording, thread: int) -> None:
        self._recording, self._thread = recording, thread
        self.arguments: dict[str, object] = {}
        log, rows = recording.log, recording.steps_of(thread)
        has_ended = len(rows) and log.probes[rows[-1, 1]].kind == "exit"
        if not has_ended and (thread in log.exits or not log.has_all_steps):
            raise TraceTooLong(
                f"This trace did not keep every step of {recording.name(thread)}. Trace a smaller input, "
                f"or keep only its block's steps: trace(..., history_block={thread // recording.block_size})."
            )
        for (time, number, _, iteration), data in zip(rows[:, :4].tolist(), rows[:, 4:], strict=True):
            kind, site, detail = log.probes[number]
            if kind == "line":
                self._begin(site, time, iteration, *detail)
            elif kind == "variable":
                dtype, name, position = detail
                self._set(name, position, data.view(dtype)[0].item(), time, iteration)
        for access in recording.accesses_of(thread) if self else ():
            step = self[self.at(access.moment.time)]
            step.accesses.append(access)
            step.end = max(step.end, access.moment.time)

    def _begin(self, site: Site, time: int, iteration: int, callers: tuple[int, ...], is_entry: bool) -> None:
        while is_entry and site.source and not site.source.startswith("def ") and "lambda" not in site.source:
            site = site._replace(line=site.line + 1)  # Python gives the first decorator's line.
        if self and (self[-1].line, self[-1].callers) == (site.line, callers):
            self[-1].iteration = iteration
        else:
            self.append(Step(site, {}, [], callers, is_entry, iteration, time, time))

    def _set(self, name: str, position: int | None, value: object, time: int, iteration: int) -> None:
        if self and name in self[-1].values and not position:  # A loop that is written on one line.
            self.append(Step(self[-1].site, {}, [], self[-1].callers, False, iteration, time, time))
        values: dict = self[-1].values if self else self.arguments
        values[name] = value if position is None else (*values.get(name, ())[:position], value)
        if self:
            self[-1].end = time

    def at(self, time: int) -> int:
        """The position of the step that was running at a time."""
        return max(0, bisect.bisect_right(self, time, key=lambda step: step.start) - 1)

    def variables(self, position: int, callers: tuple[int, ...]) -> dict[str, object]:
        """Those of one call of a function, after a step."""
        found = {} if callers else dict(self.arguments)
        for step in self[: position + 1]:
            if step.callers == callers:
                if step.is_entry:
                    found.clear()
                found.update(step.values)
        return found

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = [("line", "source", "what it did")]
        for step in self[:_STEPS_SHOWN]:
            done = [*map(self._recording.describe, step.accesses)]
            done += [f"{name} = {shown(value)}" for name, value in step.values.items()]
            rows.append((str(step.line), "  " * len(step.callers) + step.source, ", ".join(done)))
        if len(self) > _STEPS_SHOWN:
            rows.append(("", f"and {len(self) - _STEPS_SHOWN:,} more steps", ""))
        return rows

    def __repr__(self) -> str:
        return f"{self._recording.name(self._thread)}\n{table(self._rows(), text_columns=3)}"

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            start = f'<{tag} style="text-align: left; white-space: pre-wrap; font-family: monospace">'
            return f"<tr>{''.join(f'{start}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        heading, *rows = self._rows()
        body = "".join(row("td", cells) for cells in rows)
        name = self._recording.name(self._thread)
        return f"<table><caption>{name}</caption>{row('th', heading)}{body}</table>"
