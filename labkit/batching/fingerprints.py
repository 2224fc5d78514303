"""Telling whether a function, run again, did what it did the first time.

Equal outputs do not show that: `scale * x` is zero at x = 0 for any scale, but its gradient is not. So this
compares what the function handed to torch: the operations, their Python numbers, and the contents of the
tensors that it closes over. The outputs are compared too, for code that torch does not see.
"""

import math
import numbers
import weakref
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.base import torch_internals as internals
from labkit.batching.closures import tensors_among, written_by

_PLAIN_VALUES = (numbers.Number, np.generic, str, torch.dtype, type(None), type(...))
_INTEGERS = {1: torch.int8, 2: torch.int16}


@dataclass(frozen=True)
class Fingerprint:
    """Of one run on one chunk."""

    # A checksum of the operations on the rows, or on anything that needs a gradient, in order.
    operations: int
    # Each output's sum, the sum of its magnitudes, and the share of that which rounding can explain.
    sums: tuple[tuple[complex, float, float], ...]

    def has_outputs_of(self, other: "Fingerprint") -> bool:
        return all(
            not math.isfinite(size) or max(abs(total - total_now), abs(size - size_now)) <= share * size
            for (total, size, share), (total_now, size_now, _) in zip(other.sums, self.sums, strict=True)
        )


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

    def observe(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        written = written_by(name, args, kwargs)
        if not written and next(tensors_among(result), None) is None:
            return
        self._checksums.update((id(tensor), (weakref.ref(tensor), None)) for tensor in written)
        varies = False
        for value in (*args, *kwargs.values()):
            for tensor in tensors_among(value):
                if tensor.requires_grad or internals.is_wrapped(tensor):
                    varies = True
                else:
                    self._reads[id(tensor), name] = weakref.ref(tensor)
        description = f"{name}{_describe(args)}{_describe(list(kwargs.items()))}".encode()
        if varies:
            self._operations = zlib.crc32(description, self._operations)
        else:
            self.constants.add(zlib.crc32(description))

    def finish_chunk(self, outputs: Sequence[object]) -> Fingerprint:
        """The fingerprint of what has run since the last call."""
        operations, reads, self._operations, self._reads = self._operations, self._reads, 0, {}
        tracked = [output for output in outputs if isinstance(output, Tensor) and output.requires_grad]
        # Temporaries are gone by now, unless backward needs them.
        for (_, name), reference in reads.items() if tracked else ():
            if (tensor := reference()) is not None:
                known = self._checksums.get(id(tensor))
                if known is None or known[0]() is not tensor:
                    known = self._checksums[id(tensor)] = reference, _contents(tensor)
                self.constants.add((name, known[1]))
        return Fingerprint(operations, tuple(map(_sums, tracked)))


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


def _sums(output: Tensor) -> tuple[complex, float, float]:
    values, wide = output.detach(), torch.promote_types(output.dtype, torch.float32)
    size = torch.linalg.vector_norm(values, 1, dtype=wide)
    # Atomic adds come in another order each time.
    return values.sum(dtype=wide).item(), size.item(), torch.finfo(output.dtype).eps ** 0.5
