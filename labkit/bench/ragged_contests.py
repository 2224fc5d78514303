"""The ragged ops against pair lists, torch's own reductions, and the per-molecule loop."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from labkit.batching import batch_index_from, offsets_from_lengths, ragged_vmap
from labkit.bench.contest import JAX, LABKIT, Contest, Setup, total_bytes
from labkit.ops import pair_energy, sample_rays, segment_reduce
from labkit.workloads.molecules import clusters, g2_molecules


def molecule_inputs(setup: Setup, count: int) -> list[Tensor]:
    return [tensor.to(setup.device) for tensor in clusters(count, skew=0.5)]


def _squared_distances(atoms: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return (atoms.index_select(0, first) - atoms.index_select(0, second)).square().sum(1)


def _from_pair_list(positions: Tensor, first: Tensor, second: Tensor, owners: Tensor, count: int) -> Tensor:
    s = _squared_distances(positions, first, second).reciprocal() ** 3
    return positions.new_zeros(count).index_add_(0, owners, 4 * s * (s - 1))


def against_pair_list(setup: Setup) -> Iterator[Contest]:
    positions, offsets = molecule_inputs(setup, setup.past_cache(2048))
    spans = zip(offsets.tolist(), offsets.diff().tolist(), strict=False)
    first, second = torch.cat([start + torch.triu_indices(n, n, 1) for start, n in spans], 1).to(setup.device)
    count = len(offsets) - 1
    prebuilt = positions, first, second, batch_index_from(offsets)[first], count
    name = f"pair_energy, {count:,} molecules, {len(first):,} pairs, against a prebuilt pair list"
    contest = Contest(name, count, "molecules", least_bytes=total_bytes(positions, offsets) + 4 * count)
    contest.least_flops = 15 * len(first)
    contest.add(LABKIT, pair_energy, positions, offsets).add_torch(setup, _from_pair_list, *prebuilt)
    if setup.jax:
        contest.entries[JAX] = setup.jax.pair_energy(*prebuilt)
    yield contest


def _index_add(values: Tensor, owners: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, owners, values)


def segment_inputs(setup: Setup, segments: int, *features: int) -> list[Tensor]:
    offsets = offsets_from_lengths(torch.randint(41, (segments,)))
    return [torch.randn(int(offsets[-1]), *features).to(setup.device), offsets.to(setup.device)]


def against_reductions(setup: Setup) -> Iterator[Contest]:
    for segments, *features in [(2**16,), (2**16, 3), (2**14, 32)]:
        values, offsets = segment_inputs(setup, setup.past_cache(segments), *features)
        prebuilt = values, batch_index_from(offsets), len(offsets) - 1
        name = f"segment_reduce, sum of {tuple(values.shape)} over {prebuilt[2]:,} segments"
        traffic = total_bytes(values, offsets, values[: prebuilt[2]])
        contest = Contest(name, len(values), "rows", least_bytes=traffic)
        contest.add(LABKIT, segment_reduce, values, offsets)
        contest.add("torch.segment_reduce", partial(torch.segment_reduce, offsets=offsets), values, "sum")
        contest.add("index_add", _index_add, *prebuilt).add_compiled(setup, _index_add, *prebuilt)
        if setup.jax:
            contest.entries[JAX] = setup.jax.segment_sum(*prebuilt)
        yield contest


def _repeat_rays(
    origins: Tensor, directions: Tensor, low: Tensor, high: Tensor, step: float
) -> tuple[Tensor, Tensor]:
    units = torch.nn.functional.normalize(directions)
    a, b = (low - origins) / units, (high - origins) / units
    enter, leave = a.minimum(b).amax(1).clamp_min(0), a.maximum(b).amin(1)
    counts = ((leave - enter) / step - 0.5).ceil().clamp_min(0).long()
    offsets, owners = torch.nn.functional.pad(counts.cumsum(0), (1, 0)), torch.repeat_interleave(counts)
    numbers = torch.arange(len(owners), dtype=enter.dtype, device=enter.device)
    distances = enter[owners] + (numbers - offsets[owners] + 0.5) * step
    return origins.index_select(0, owners) + distances[:, None] * units.index_select(0, owners), offsets


def against_repeats(setup: Setup) -> Iterator[Contest]:
    # float64, so that both agree on whether a last sample falls just inside the box.
    origins = torch.randn(setup.past_cache(2**14), 3, dtype=torch.float64, device=setup.device) * 2
    args = origins, torch.rand_like(origins) - 0.5 - origins, -origins.new_ones(3), origins.new_ones(3), 0.03
    points, _ = sample_rays(*args)
    name = f"sample_rays, {len(origins):,} rays, {len(points):,} samples, float64"
    contest = Contest(name, len(points), "samples", least_bytes=total_bytes(points, origins, origins))
    yield contest.add(LABKIT, sample_rays, *args).add_torch(setup, _repeat_rays, *args)


def _molecule_energy(atoms: Tensor) -> Tensor:
    first, second = torch.triu_indices(len(atoms), len(atoms), 1, device=atoms.device)
    s = _squared_distances(atoms, first, second) ** -3
    return 4 * (s * (s - 1)).sum()


def one_by_one(energy: Callable[[Tensor], Tensor], positions: Tensor, offsets: Tensor) -> Tensor:
    return torch.stack([energy(atoms) for atoms in positions.split(offsets.diff().tolist())])


def against_loops(setup: Setup) -> Iterator[Contest]:
    real = [tensor.to(setup.device) for tensor in g2_molecules(setup.sized(2000))]
    for name, function, args in [
        ("pair_energy, {:,} molecules", pair_energy, molecule_inputs(setup, setup.sized(2048))),
        ("ragged_vmap, G2 repeated to {:,} molecules", ragged_vmap(_molecule_energy), real),
    ]:
        count = len(args[1]) - 1
        contest = Contest(name.format(count), count, "molecules")
        yield contest.add(LABKIT, function, *args).add("loop", one_by_one, _molecule_energy, *args)
