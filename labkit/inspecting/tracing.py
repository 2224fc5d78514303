"""`trace`: run a kernel in Python and report what each thread did."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from labkit.inspecting import problems
from labkit.inspecting.arguments import HostArray, kernel_function, named_arguments
from labkit.inspecting.display import Report, counted
from labkit.inspecting.running import Run, run
from labkit.inspecting.sectors import Sectors
from labkit.runtime.geometry import launch_shape

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Trace(Report):
    """One traced launch: its `problems`, its `accesses`, and its `arrays` as the kernel left them."""

    def __init__(self, kernel: str, finished: Run, outputs: list[str] | None) -> None:
        self._kernel = kernel
        self._recording = recording = finished.recording
        self.accesses = recording.accesses
        self.arrays = finished.arrays
        self.problems = [*problems.index_problems(recording), *problems.race_problems(recording)]
        if finished.failure:  # The launch stopped early, so what is missing proves nothing.
            self.problems.append(finished.failure)
        else:
            self.problems += problems.uninitialised_problems(recording)
            self.problems += problems.unwritten_problems(recording, outputs)

    @property
    def ok(self) -> bool:
        return not self.problems

    @cached_property
    def sectors(self) -> Sectors:
        return Sectors(self._kernel, self._recording)

    def figure(self, *arrays: str) -> "Figure":
        """A picture of which thread read and wrote which element, for the named arrays or all of them."""
        from labkit.inspecting.drawing import draw_accesses

        known = list(self._recording.shapes)
        if unknown := [name for name in arrays if name not in known]:
            raise ValueError(f"arrays must be among {known}, but got {unknown}.")
        if not known:
            raise ValueError(f"{self._kernel} has no arrays to draw.")
        return draw_accesses(self._kernel, self._recording, self.problems, list(arrays) or known)

    def __repr__(self) -> str:
        recording = self._recording
        launch = (
            f"{counted(math.prod(recording.blocks), 'block')} of {counted(recording.block_size, 'thread')}"
        )
        verdict = counted(len(self.problems), "problem") if self.problems else "no problems"
        lines = [f"{self._kernel}, traced on {launch}: {verdict}"]
        lines += [f"- {problem}".replace("\n", "\n    ") for problem in self.problems]
        return "\n".join(lines)


def trace(kernel: Any, blocks: Any, threads: Any, *args: Any, outputs: Iterable[str] | None = None) -> Trace:
    """Run a `@cuda.jit` kernel in Python, on copies of `args`, and look for bad indices, races and gaps.

    The arguments are `launch`'s, and NumPy arrays too. `outputs` names the parameters that must be written
    in full; by default, those that the kernel stores to and never updates atomically.
    """
    function = kernel_function(kernel)
    shape = launch_shape(blocks, threads)
    arguments = named_arguments(function, args)
    names = None if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs)
    arrays = [name for name, value in arguments.items() if isinstance(value, HostArray)]
    if not all(isinstance(name, str) and name in arrays for name in names or ()):
        raise ValueError(
            f"outputs must hold names of array parameters, out of {arrays}, but it is {outputs!r}."
        )
    return Trace(function.__name__, run(function, *shape, arguments), names)
