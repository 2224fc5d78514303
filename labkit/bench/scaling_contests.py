"""Whether cost grows faster than the work: one call at ten times the size, against ten calls."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from labkit import ops
from labkit.batching import offsets_from_lengths
from labkit.bench.contest import LABKIT, Contest, Entry, Setup
from labkit.bench.encoder_contests import encoder_inputs
from labkit.bench.ragged_contests import molecule_inputs, segment_inputs
from labkit.bench.table_contests import table_inputs


def _tenfold(
    op: Callable[..., Tensor], unit: str, args: list[Tensor], per_row: int, ragged: bool = False
) -> Contest:
    # Ten copies, so that the small calls read as much fresh memory as the large one.
    pieces = [[*(tensor.clone() for tensor in args[:per_row]), *args[per_row:]] for _ in range(10)]
    whole = [torch.cat([tensor] * 10) for tensor in args[:per_row]]
    whole += [offsets_from_lengths(args[1].diff().repeat(10))] if ragged else args[per_row:]
    contest = Contest(f"{op.__name__}, {len(whole[0]):,} {unit} in one call", len(whole[0]), unit)
    contest.add(LABKIT, op, *whole)
    contest.entries["ten calls on a tenth"] = Entry(lambda: [op(*piece) for piece in pieces], torch.cat)
    return contest


def tenfold(setup: Setup) -> Iterator[Contest]:
    yield _tenfold(ops.encode, "points", encoder_inputs(setup, 32, 2, 64, 2**17), 1)
    yield _tenfold(ops.piecewise, "samples", table_inputs(setup, setup.sized(2**20)), 2)
    yield _tenfold(ops.segment_reduce, "rows", segment_inputs(setup, setup.sized(2**16)), 1, ragged=True)
    yield _tenfold(ops.pair_energy, "atoms", molecule_inputs(setup, setup.sized(2048)), 1, ragged=True)
