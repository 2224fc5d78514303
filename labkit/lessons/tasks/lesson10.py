# mypy: allow-untyped-defs
"""The capstone's exercises: another way to render, and a kernel that stops at the surface."""

import itertools

import torch
from numba import cuda

import labkit
from labkit import ops
from labkit.lessons import budgets
from labkit.lessons.checks import EMPTY, all_of, function_check, kernel_check, require
from labkit.lessons.task import Task


def xray(field, rays, step, block_size):
    corner = rays.new_ones(3)

    def one_block(block):
        # begin solution
        starts, towards = block[:, :3], block[:, 3:]
        box = -corner, corner
        points, offsets = ops.sample_rays(starts, towards, *box, step)
        return step * ops.segment_reduce(field(points), offsets, "sum")
        # end solution

    return labkit.map_blocks(one_block, rays, block_size)


def xray_ray_by_ray(field, rays, step, block_size):
    corner = rays.new_ones(3)
    integrals = []
    for ray in rays:
        points, _ = ops.sample_rays(ray[None, :3], ray[None, 3:], -corner, corner, step)
        integrals.append(step * field(points).sum())
    return torch.stack(integrals)


def _ripples(points):
    return 1.5 + (points @ torch.tensor([3.0, -2, 1])).sin()


def _rays(count):
    """Rays aimed near the cube. Some miss it, the last one among them."""
    origins = 3 * torch.nn.functional.normalize(torch.randn(count, 3))
    directions = 0.7 * torch.randn(count, 3) - origins
    directions[-1] = origins[-1]
    return torch.cat([origins, directions], dim=1)


def _xray_cases():
    for count, step, block_size in ((7, 0.3, 3), (23, 0.11, 5), (4, 0.2, 9)):
        yield _ripples, _rays(count), step, block_size


def _calls_the_field_once_a_block(answer, specification):
    calls = []

    def field(points):
        calls.append(len(points))
        return _ripples(points)

    answer(field, _rays(23), 0.2, 10)
    require(len(calls) <= 3, f"It calls field {len(calls)} times for 3 blocks. Call it once a block.")


@cuda.jit
def first_above_kernel(values, offsets, level, out):
    ray = cuda.grid(1)
    # begin solution
    if ray < out.size:
        out[ray] = -1
        for j in range(offsets[ray], offsets[ray + 1]):
            if values[j] > level:
                out[ray] = j
                break
    # end solution


def first_above(values, offsets, level):
    found = []
    for start, end in itertools.pairwise(offsets.tolist()):
        above = [j for j in range(start, end) if values[j] > level]
        found.append(above[0] if above else -1)
    return torch.tensor(found)


def _first_above_launches():
    for rays, level in ((3, 0.5), (13, 0.75), (21, 0.25)):
        lengths = torch.randint(1, 7, (rays,))
        lengths[1::5] = 0
        offsets = labkit.offsets_from_lengths(lengths)
        values = torch.randint(5, (int(offsets[-1]),)) / 4  # Some equal the level, and are not above it.
        yield (rays + 7) // 8, 8, values, offsets, level, EMPTY


TASKS = [
    Task(
        name="10-xray",
        solution=xray,
        specification=xray_ray_by_ray,
        check=all_of(function_check(_xray_cases), _calls_the_field_once_a_block),
        hints=[
            "Start as first_hit does: ops.sample_rays gives the block's points and offsets.",
            "An integral along a ray is the sum of its samples, times the distance between them.",
            'ops.segment_reduce(field(points), offsets, "sum") gives 0 for a ray that misses.',
        ],
    ),
    Task(
        name="10-first-above",
        solution=first_above_kernel,
        specification=first_above,
        check=kernel_check(_first_above_launches, budget=[budgets.elements_each(1)]),
        hints=[
            "One thread takes one ray, and the last block has threads to spare.",
            "The ray's samples are values[j] for j in range(offsets[ray], offsets[ray + 1]).",
            "Write -1 first. At the first value above level, write j and break.",
        ],
    ),
]
