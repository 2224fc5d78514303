"""Telling whether a function, run again, did what it did the first time.

Equal outputs do not show that: `scale * x` is zero at x = 0 for any scale, but its gradient is not. So this
compares what the function handed to torch: the operations, their Python numbers, and the contents of the
tensors that it closes over. The outputs are compared too, for code that torch does not see.
"""

import math
import numbers
import weakref
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.batching.writes import tensors_among, written_by

_PLAIN_VALUES = (numbers.Number, np.generic, str, torch.dtype, type(None), type(...))
_INTEGERS = {1: torch.int8, 2: torch.int16}
# Multiples of the golden ratio fall evenly, and in step with no shape.
_SPREAD = np.arange(32) * (math.sqrt(5) - 1) / 2 % 1


class OutputSummary(NamedTuple):
    """Of one output. A checksum would not do: atomic adds come in another order each time."""

    total: complex
    magnitude: float
    # Some elements from all over it, which show a change that keeps the sums.
    picks: np.ndarray
    elements: int
    # The share of a magnitude that rounding can explain.
    rounding: float

    def agrees_with(self, other: "OutputSummary") -> bool:
        if self.elements != other.elements or not self.elements or not math.isfinite(self.magnitude):
            return self.elements == other.elements
        sums = max(abs(self.total - other.total), abs(self.magnitude - other.magnitude))
        scale = np.abs(self.picks).mean() + self.magnitude / self.elements
        picks = np.abs(self.picks - other.picks).mean()
        return sums <= self.rounding * self.magnitude and bool(picks <= self.rounding * scale)


class Fingerprint(NamedTuple):
    """Of one run on one chunk."""

    # A checksum of the operations on the rows, or on anything that needs a gradient, in order.
    operations: int
    outputs: tuple[OutputSummary, ...]


class Fingerprinter:
    """Takes the fingerprints of one pass over the chunks."""

    def __init__(self) -> None:
        # The other operations, and the contents of the closed-over tensors. These form a set, because a
        # function that keeps a cache leaves some of them out the second time.
        self.constants: set[Hashable] = set()
        self._operations = 0
        self._reads: dict[tuple[int, str], weakref.ref[Tensor]] = {}
        # Each tensor is read once a pass. One that the function itself writes to has no checksum.
        self._checksums: dict[int, tuple[weakref.ref[Tensor], Hashable]] = {}

    def run(self, operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, name = operation(*args, **kwargs), getattr(operation, "__name__", "")
        written = written_by(name, args, kwargs)
        if not written and not tensors_among(result):
            return result
        self._checksums.update((id(tensor), (weakref.ref(tensor), None)) for tensor in written)
        varies = False
        for tensor in tensors_among(*args, *kwargs.values()):
            if tensor.requires_grad or internals.is_wrapped(tensor):
                varies = True
            else:
                self._reads[id(tensor), name] = weakref.ref(tensor)
        description = f"{name}{_describe(args)}{_describe(list(kwargs.items()))}".encode()
        if varies:
            self._operations = zlib.crc32(description, self._operations)
        else:
            self.constants.add(zlib.crc32(description))
        return result

    def start_chunk(self) -> None:
        self._operations, self._reads = 0, {}

    def finish_chunk(self, outputs: Sequence[object]) -> Fingerprint:
        """The fingerprint of what has run since `start_chunk`."""
        tracked = [output for output in outputs if isinstance(output, Tensor) and output.requires_grad]
        # Temporaries are gone by now, unless backward needs them.
        for (_, name), reference in self._reads.items() if tracked else ():
            if (tensor := reference()) is not None:
                known = self._checksums.get(id(tensor))
                if known is None or known[0]() is not tensor:
                    known = self._checksums[id(tensor)] = reference, _contents(tensor)
                self.constants.add((name, known[1]))
        return Fingerprint(self._operations, tuple(map(summary_of, tracked)))


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return "T"
    if isinstance(value, _PLAIN_VALUES):
        return repr(value)
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, (tuple, list)):
        return f"({','.join(map(_describe, value))})"
    return str(_checksum(value)) if isinstance(value, np.ndarray) else type(value).__name__


def _contents(tensor: Tensor) -> Hashable:
    if tensor.is_sparse:
        merged = tensor.coalesce()
        return _contents(merged.indices()), _contents(merged.values())
    if tensor.layout != torch.strided:
        return _contents(tensor.values())
    if tensor.is_meta or tensor.is_quantized or type(tensor) not in (Tensor, torch.nn.Parameter):
        return id(tensor)
    # NumPy has no bfloat16 and no 8-bit floats.
    bits = tensor.resolve_neg().view(_INTEGERS[tensor.itemsize]) if tensor.itemsize <= 2 else tensor
    return tensor.shape, tensor.dtype, _checksum(bits.numpy(force=True))


def _checksum(array: np.ndarray) -> int:
    total = 0
    access: Any = [["readonly", "contig"]]
    # In pieces, so that a strided array is never copied whole.
    for piece in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], access):
        total = zlib.crc32(piece, total)  # type: ignore[arg-type]
    return total


def summary_of(output: Tensor) -> OutputSummary:
    values, wide = output.detach(), torch.promote_types(output.dtype, torch.float32)
    magnitude = torch.linalg.vector_norm(values, 1, dtype=wide).item()
    count = values.numel()
    places = np.arange(count) if count <= len(_SPREAD) else (_SPREAD * count).astype(np.int64)
    picks = np.array(values.take(torch.from_numpy(places).to(values.device)).tolist())
    rounding = torch.finfo(output.dtype).eps ** 0.5
    return OutputSummary(values.sum(dtype=wide).item(), magnitude, picks, count, rounding)
