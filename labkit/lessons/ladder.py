"""Lesson 7's ladder: six ways to launch the encoder's forward pass, and what can be counted about each."""

import difflib
import inspect
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import labkit
from labkit.base.stored import bits, channel_pairs
from labkit.inspecting import Sectors
from labkit.lessons import ladder_kernels as kernels
from labkit.workloads.encoders import affines_of, encoder_parameters

THREADS = 256


class Inputs(NamedTuple):
    """What every rung takes. `packed` is `parameters` prepared ahead of time, and only rung 6 uses it."""

    points: Tensor
    parameters: tuple[Tensor, ...]
    packed: tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Rung:
    name: str
    kernel: Any
    storage: torch.dtype
    points_last: bool = False
    channels_last: bool = False
    prepared_ahead: bool = False

    def prepare(
        self, rotations: Tensor, scales: Tensor, translations: Tensor, grids: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A scratch buffer of each grid's matrix and shift, and the grids as the kernel reads them."""
        affines = affines_of(rotations, scales, translations)
        if not self.channels_last:
            return affines, bits(grids.to(self.storage))
        if grids.shape[1] % 2:
            raise ValueError(
                f"grids must have an even number of channels to be read in pairs, but has {grids.shape[1]}. "
                "ops.encode takes any number."
            )
        return affines, channel_pairs(grids, self.storage)

    def arguments(
        self, points: Tensor, parameters: tuple[Tensor, ...], packed: tuple[Tensor, Tensor]
    ) -> tuple:
        """Everything that `launch`, `trace` and `inspect_kernel` take. The last is the empty output."""
        affines, grids = packed if self.prepared_ahead else self.prepare(*parameters)
        columns = math.prod(parameters[-1].shape[:2])
        shape = (columns, len(points)) if self.points_last else (len(points), columns)
        out = bits(points.new_empty(shape, dtype=self.storage))
        blocks = max(1, math.ceil(len(points) / THREADS)), len(grids)
        return self.kernel, blocks, THREADS, points, affines, grids, out

    def __call__(
        self, points: Tensor, parameters: tuple[Tensor, ...], packed: tuple[Tensor, Tensor]
    ) -> Tensor:
        """The values of `ops.encode(points, *parameters)`, without its validation or gradients."""
        arguments = self.arguments(points, parameters, packed)
        labkit.launch(*arguments)
        out = arguments[-1].view(self.storage)
        return out.T if self.points_last else out


FORUM = Rung("1 forum float32", kernels.planar, torch.float32)
HALF = replace(FORUM, name="2 in half", storage=torch.float16)
NO_FLOAT64 = replace(HALF, name="3 no float64", kernel=kernels.no_float64)
COALESCED = replace(NO_FLOAT64, name="4 coalesced", kernel=kernels.coalesced, points_last=True)
PAIRED = replace(COALESCED, name="5 paired", kernel=kernels.paired, channels_last=True)
PREPARED = replace(PAIRED, name="6 prepared", prepared_ahead=True)
RUNGS = (FORUM, HALF, NO_FLOAT64, COALESCED, PAIRED, PREPARED)


def make_inputs(
    points: int,
    *,
    grids: int = 8,
    channels: int = 2,
    size: int | tuple[int, int, int] = 64,
    reach: float = 1.0,
    device: str = "cpu",
) -> Inputs:
    """Random parameters, and random points in the cube from `-reach` to `reach`."""
    coordinates = reach * (2 * torch.rand(points, 3) - 1)
    parameters = tuple(tensor.to(device) for tensor in encoder_parameters(grids, channels, size))
    return Inputs(coordinates.to(device), parameters, PREPARED.prepare(*parameters))


class SectorCount(NamedTuple):
    """32-byte sectors for one point in one grid. The first three add up every request's own sectors."""

    grid_loads: float
    stores: float
    other_loads: float
    distinct: float  # A sector counts once for each warp, as if a cache kept whatever the warp had touched.

    @property
    def total(self) -> float:
        return self.grid_loads + self.stores + self.other_loads

    def __repr__(self) -> str:
        return (
            f"{self.total:.1f} sectors: {self.grid_loads:.1f} grid loads, {self.stores:.1f} stores, "
            f"{self.other_loads:.1f} other loads"
        )


def sectors_of(rung: Rung, inputs: Inputs) -> Sectors:
    return labkit.trace(*rung.arguments(*inputs)).sectors


def count_sectors(rung: Rung, inputs: Inputs) -> SectorCount:
    sectors = sectors_of(rung, inputs)
    grid_loads, stores = sectors.total("grids").sectors, sectors.total("out").sectors
    distinct = {
        (request.warp, request.accesses[0].array, sector)
        for request in sectors.requests
        for sector in request.sectors
    }
    counts = grid_loads, stores, sectors.total().sectors - grid_loads - stores, len(distinct)
    lookups = len(inputs.points) * len(inputs.parameters[-1])
    return SectorCount(*(count / lookups for count in counts))


def fresh_buffers(rung: Rung, inputs: Inputs) -> dict[str, int]:
    """The bytes of each kernel argument that is allocated anew on every call."""
    names = inspect.signature(rung.kernel.py_func).parameters
    calls = [rung.arguments(*inputs)[3:] for _ in range(2)]
    return {
        name: first.nbytes
        for name, first, second in zip(names, *calls, strict=True)
        if first.data_ptr() != second.data_ptr()
    }


def source(rung: Rung) -> str:
    return inspect.getsource(rung.kernel.py_func).rstrip()


def changes(before: Rung, after: Rung) -> str:
    """The lines in which two rungs' kernels differ, less their names."""
    old, new = (source(rung).splitlines()[2:] for rung in (before, after))
    lines = list(difflib.unified_diff(old, new, n=1, lineterm=""))[3:]
    return "\n".join("     ..." if line.startswith("@@") else line for line in lines)
