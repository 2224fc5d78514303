"""A wrong answer explained: the first wrong element, the inputs there, and the thread that wrote it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from labkit.base.comparing import Mismatch, number_text
from labkit.checking.mismatch_picture import MismatchPicture
from labkit.checking.naming import html_text, value_text
from labkit.inspecting import Trace

_MAX_LISTED = 12
_MAX_READS = 6


@dataclass(frozen=True, eq=False, repr=False)
class Counterexample:
    """Inputs on which a result is wrong. It prints as a few lines, and a notebook also draws it.

    `trace` is the launch that made the result, if there is one, and `array` is the result's name there.

    >>> import torch
    >>> from labkit.base.comparing import compare
    >>> from labkit.checking import Counterexample
    >>> x = torch.tensor([2.0, 3.0])
    >>> Counterexample(compare(x + x, x * x, name="out", margin=0).mismatch, {"x": x})
    In out, 1 of 2 elements differ; at [1], got 6 and expected 9.
    Input: x = [2, 3].
    """

    mismatch: Mismatch
    inputs: Mapping[str, object] = field(default_factory=dict)
    trace: Trace | None = None
    array: str | None = None

    def stepper(self) -> object:
        """The trace's stepper, at the thread and line that wrote the first wrong element."""
        if self.trace is None:
            raise ValueError(f"No kernel was seen to write {self.mismatch.name}, so there is none to step.")
        return self.trace.stepper(array=self._array, index=self._element)

    @property
    def _array(self) -> str:
        return self.array or self.mismatch.name

    @property
    def _element(self) -> int:
        """The first wrong element in row-major order, which a reshape after the launch keeps."""
        return int(self.mismatch.wrong.flatten().nonzero()[0])

    def _lines(self) -> Iterator[str]:
        yield f"In {self.mismatch.name}, {self.mismatch}."
        if self.inputs:
            yield f"Input: {', '.join(_input_text(*item, self.mismatch) for item in self.inputs.items())}."
        if self.trace is not None:
            yield from self._writer_lines(self.trace)

    def _writer_lines(self, trace: Trace) -> Iterator[str]:
        def name(array: str, element: int) -> str:
            return f"{array}{list(map(int, np.unravel_index(element, trace.shapes[array])))}"

        target = self._array, self._element
        writes = [
            n for n, a in enumerate(trace.accesses) if a.kind != "load" and (a.array, a.element) == target
        ]
        if not writes:
            yield f"No thread wrote {name(*target)}."
            return
        write = trace.accesses[writes[-1]]
        loads = (a for a in trace.accesses[: writes[-1]] if a.kind == "load" and a.thread == write.thread)
        reads = list({(a.array, a.element): a.value for a in loads}.items())
        shown = ", ".join(f"{name(*place)} = {_numbers(value)}" for place, value in reads[-_MAX_READS:])
        after = f", after reading {'..., ' * (len(reads) > _MAX_READS)}{shown}" if reads else ""
        yield f"{name(*target)} was last written by {trace.thread_name(write.thread)}{after}."
        yield str(write.site)

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        text = f'<div style="white-space:pre-wrap">{html_text(repr(self))}</div>'
        return f'<div class="tex2jax_ignore mathjax_ignore">{text}{self.picture()._repr_html_()}</div>'

    def picture(self) -> MismatchPicture:
        """Got against expected, without the words."""
        return MismatchPicture(self.mismatch, self.inputs)


def _input_text(name: str, value: object, mismatch: Mismatch) -> str:
    """A small tensor in full. Of a large one, the part that lines up with the first wrong element."""
    if not isinstance(value, Tensor) or value.is_nested:
        return f"{name} = {value_text(value)}"
    if value.numel() <= _MAX_LISTED:
        return f"{name} = {_numbers(value.tolist())}"
    shape, index = mismatch.got.shape, mismatch.index
    leading = max(n for n in range(len(shape) + 1) if value.shape[:n] == shape[:n])
    there = index[-value.ndim :] if not leading and value.shape == shape[-value.ndim :] else index[:leading]
    if value[there].numel() > _MAX_LISTED:
        return f"{name}: {value_text(value)}"
    return f"{name}: {value_text(value)} with {name}{list(there)} = {_numbers(value[there].tolist())}"


def _numbers(values: object) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(_numbers, values))}]"
    value = values.item() if isinstance(values, np.generic) else values
    return number_text(value) if isinstance(value, int | float | complex) else str(value)
