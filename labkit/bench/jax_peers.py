"""The same jobs in jitted JAX, on the CPU. Imported only if JAX is installed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.scipy.ndimage import map_coordinates
from torch import Tensor

from labkit.bench.contest import Entry
from labkit.workloads.encoders import affines_of

jax.config.update("jax_platforms", "cpu")


def _entry(
    function: Callable[..., object], *tensors: Tensor, to_common: Callable[..., object] = lambda t: t
) -> Entry:
    jitted, arrays = jax.jit(function), [jnp.asarray(tensor.detach().numpy()) for tensor in tensors]
    return Entry(
        lambda: jax.block_until_ready(jitted(*arrays)),
        lambda result: to_common(jax.tree.map(lambda array: torch.from_numpy(np.array(array)), result)),
        memory_is_visible=False,
    )


def _encode(points: Array, affines: Array, grids: Array) -> Array:
    def one_grid(affine: Array, grid: Array) -> Array:
        u = points @ affine[:3] + affine[3]
        index = [(u[:, 2 - axis] + 1) * (size - 1) / 2 for axis, size in enumerate(grid.shape[1:])]
        return jax.vmap(lambda channel: map_coordinates(channel, index, order=1))(grid)

    return jax.vmap(one_grid)(affines, grids).reshape(-1, len(points))


def encode(
    points: Tensor, rotations: Tensor, scales: Tensor, shifts: Tensor, grids: Tensor, *upstream: Tensor
) -> Entry:
    tensors = points, affines_of(rotations, scales, shifts), grids
    if not upstream:
        return _entry(_encode, *tensors, to_common=lambda features: features.mT)

    def with_gradient(points: Array, affines: Array, grids: Array, upstream: Array) -> tuple[Array, Array]:
        features, pull_back = jax.vjp(lambda values: _encode(points, affines, values), grids)
        return features, pull_back(upstream.T)[0]

    return _entry(with_gradient, *tensors, *upstream, to_common=lambda pair: (pair[0].mT, pair[1]))


def pair_energy(positions: Tensor, first: Tensor, second: Tensor, owners: Tensor, count: int) -> Entry:
    def energy(positions: Array, first: Array, second: Array, owners: Array) -> Array:
        s = 1 / jnp.square(positions[first] - positions[second]).sum(1) ** 3
        return jax.ops.segment_sum(4 * s * (s - 1), owners, count, indices_are_sorted=True)

    return _entry(energy, positions, first, second, owners)


def piecewise(x: Tensor, labels: Tensor, knots: Tensor, values: Tensor, keys: Tensor, span: float) -> Entry:
    length = knots.shape[1]

    def lookup(x: Array, labels: Array, knots: Array, values: Array, keys: Array) -> Array:
        found = jnp.searchsorted(keys, x + labels * span, side="right", method="scan_unrolled") - 1
        i = jnp.clip(found, labels * length, labels * length + length - 2)
        return values[i] + (x - knots[i]) / (knots[i + 1] - knots[i]) * (values[i + 1] - values[i])

    return _entry(lookup, x, labels, knots.flatten(), values.flatten(), keys)


def segment_sum(values: Tensor, owners: Tensor, count: int) -> Entry:
    return _entry(lambda v, o: jax.ops.segment_sum(v, o, count, indices_are_sorted=True), values, owners)
