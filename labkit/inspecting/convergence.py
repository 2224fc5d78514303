"""Barriers and warp operations that only some threads come to.

CUDA defines one only if every thread of the block, or every lane in the mask, either reaches it or has
exited. So an early `return` is right, and a branch round it is not, even if the others then run to the end.
"""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType

from labkit.inspecting.problems import Problem
from labkit.inspecting.records import WARP_SIZE, Recording
from labkit.runtime import Sync


class _Exits:
    """Tells a thread that returned early from one that went round a line of the kernel."""

    def __init__(self, function: FunctionType, recording: Recording) -> None:
        self._exits = recording.log.exits
        self._returns: set[int] | None = None
        self._statement_ends: list[int] = []
        try:
            source, first = inspect.getsourcelines(function)
            definition = ast.increment_lineno(ast.parse(textwrap.dedent("".join(source))), first - 1).body[0]
        except (OSError, SyntaxError):
            return
        self._returns = {node.lineno for node in ast.walk(definition) if isinstance(node, ast.Return)}
        self._statement_ends = [statement.end_lineno for statement in getattr(definition, "body", ())]

    def skipped(self, thread: int, line: int) -> bool:
        """It did not, if it left by a `return` before the line or in the same outermost loop or branch."""
        if (site := self._exits.get(thread)) is None:
            return False
        end = next((end for end in self._statement_ends if end >= line), line)
        return site.line > end or (self._returns is not None and site.line not in self._returns)


def convergence_problems(function: FunctionType, recording: Recording) -> Iterator[Problem]:
    """The first case at each line."""
    if recording.syncs:
        exits = _Exits(function, recording)
        found: dict[str, Problem] = {}
        for sync, text in (*_at_barriers(recording, exits), *_at_warp_operations(recording, exits)):
            message = f"{recording.name(sync.thread)} {text}\n{sync.site}"
            found.setdefault(str(sync.site), Problem("barrier", None, message, (), sync.thread, sync.time))
        yield from found.values()


def _at_barriers(recording: Recording, exits: _Exits) -> Iterator[tuple[Sync, str]]:
    for meeting in recording.meetings():
        first, present = meeting[0], {sync.thread for sync in meeting}
        start = first.thread - first.thread % recording.block_size
        absent = (thread for thread in range(start, start + recording.block_size) if thread not in present)
        advice = "On a GPU that can hang, or give wrong values. Move the barrier out of the branch."
        if (other := next((t for t in absent if exits.skipped(t, first.kernel_line)), None)) is not None:
            name = recording.name(other)
            yield first, f"waits at a barrier inside a branch or loop that {name} skips. {advice}"
        elif late := [recording.name(sync.thread) for sync in meeting if sync.iteration != first.iteration]:
            yield first, f"and {late[0]} reach a barrier in different turns of a loop. {advice}"


def _at_warp_operations(recording: Recording, exits: _Exits) -> Iterator[tuple[Sync, str]]:
    seen: dict[int, set[tuple]] = defaultdict(set)
    for sync in recording.syncs:
        absent, start = sync.mask & ~sync.lanes, sync.thread - recording.lane(sync.thread)
        if absent and (sync.site, absent) not in seen[start]:
            seen[start].add((sync.site, absent))
            lanes = range(min(WARP_SIZE, recording.block_size - start % recording.block_size))
            if skipping := [
                n for n in lanes if absent >> n & 1 and exits.skipped(start + n, sync.kernel_line)
            ]:
                yield (
                    sync,
                    f"names lane {skipping[0]} in the mask of a {sync.kind}, inside a branch or loop "
                    "which that lane skips. Move the call out, or name only the lanes that come to it.",
                )


def absent_lane_problem(recording: Recording) -> Problem:
    """For a launch whose results depend on what a shuffle reads from a lane that takes no part."""
    (site, (thread, lane, time)), *others = recording.log.absent_lanes.items()
    message = (
        f"{recording.name(thread)} shuffles from lane {lane}, which has returned, never started or is not "
        "in the mask. On a GPU that gives any value, and the results depend on it. Keep every lane of the "
        "warp running, and give the spare ones a neutral value."
    )
    places = dict.fromkeys(map(str, [site, *(other for other, _ in others)]))
    return Problem("uninitialised", None, "\n".join([message, *places]), (), thread, time)
