"""Ordinary kernels on the CPU engine, against the same kernels in OpenCL, or else the same work in torch."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from labkit.bench import race_kernels as kernels
from labkit.bench.contest import COMPILED, EAGER, LABKIT, Contest, Setup, compiled, total_bytes
from labkit.bench.launch_contests import after_launch
from labkit.bench.launch_kernels import TILE, plain_matmul, tiled_matmul

OPENCL = "Intel OpenCL"
State = tuple[Tensor, ...]


@dataclass
class Repeated:
    """A loop that torch.compile would take minutes to unroll. The result is the state's last tensor."""

    step: Callable[..., State]
    start: State
    times: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        state = self.start
        for _ in range(self.times):
            state = self.step(*inputs, *state)
        return state[-1]


@dataclass
class Race:
    kernel: Callable[..., None]
    # On each axis, x first: all the threads, and those of one block.
    grid: tuple[int, ...]
    threads: tuple[int, ...]
    inputs: list[Tensor]
    out: Tensor
    sizes: tuple[int, ...]  # What the OpenCL kernel takes in place of shapes.
    in_torch: Callable[..., Tensor]

    @property
    def blocks(self) -> tuple[int, ...]:
        return tuple(-(-whole // each) for whole, each in zip(self.grid, self.threads, strict=True))


def _lookup(table: Tensor, x: Tensor) -> Tensor:
    scaled = x * (len(table) - 1)
    cell = scaled.long().clamp(0, len(table) - 2)
    return table[cell].lerp(table[cell + 1], scaled - cell)


def _stencil(heat: Tensor) -> Tensor:
    return 0.2 * (heat[:-2, 1:-1] + heat[1:-1, :-2] + heat[1:-1, 2:] + heat[2:, 1:-1] + heat[1:-1, 1:-1])


def _gravity(bodies: Tensor) -> Tensor:
    apart = bodies.T[:3, None] - bodies.T[:3, :, None]
    square = apart.square().sum(0) + 0.05
    return (apart * (bodies[:, 3] / (square * square.sqrt()))).sum(2).T


def _orbit(reals: Tensor, imaginaries: Tensor, a: Tensor, b: Tensor, steps: Tensor) -> State:
    inside = a * a + b * b <= 4
    return (
        (a * a - b * b + reals).where(inside, a),
        (2 * a * b + imaginaries[:, None]).where(inside, b),
        steps + inside,
    )


def _trilinear(volume: Tensor, points: Tensor) -> Tensor:
    where = points.flip(1) * (2 / (len(volume) - 1)) - 1
    return functional.grid_sample(volume[None, None], where[None, None, None], align_corners=True).flatten()


def _march(across: Tensor, up: Tensor, depth: Tensor) -> State:
    z = depth * (across**2 + up[:, None] ** 2 + 1).rsqrt()
    x, y = z * across, z * up[:, None]
    ball, floor = (x * x + y * y + (z - 3) ** 2).sqrt() - 1, y + 1 + 0.1 * (2 * x).sin() * (2 * z).cos()
    gap = ball.minimum(floor)
    return (depth.where((gap < 1e-3) | (depth > 20), depth + gap),)


def _rms_norm(rows: Tensor, gains: Tensor) -> Tensor:
    return functional.rms_norm(rows, gains.shape, gains, 1e-6)


def _attention(*tensors: Tensor) -> Tensor:
    queries, keys, values = (tensor[None] for tensor in tensors)
    return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)[0]


def _one_thread_each(setup: Setup) -> Iterator[Race]:
    count = setup.past_cache(2**22)
    x, out = torch.rand(count), torch.empty(count)
    yield Race(kernels.gelu, (count,), (256,), [6 * x - 3], out, (count,), torch.nn.GELU("tanh"))
    yield Race(kernels.lookup, (count,), (256,), [torch.rand(513), x], out, (512, count), _lookup)
    count //= 4
    inputs = [torch.rand(48, 48, 48), 46.9 * torch.rand(count, 3)]
    yield Race(kernels.trilinear, (count,), (128,), inputs, out[:count], (48, count), _trilinear)
    count = setup.sized(4096)
    bodies = torch.rand(count, 4)
    yield Race(kernels.gravity, (count,), (64,), [bodies], torch.empty(count, 3), (count,), _gravity)
    heads, length = setup.sized(32), 256
    *inputs, out = torch.randn(4, heads, length, kernels.HEAD)
    yield Race(kernels.attention, (length, heads), (64, 1), inputs, out, (length,), _attention)


def _images(setup: Setup) -> Iterator[Race]:
    height, width = shape = 32 * setup.past_cache(32), 1024
    grid, heat = (width, height), torch.rand(height + 2, width + 2)
    yield Race(kernels.stencil, grid, (32, 8), [heat], torch.empty(shape), shape, _stencil)
    matrix, out = torch.rand(shape), torch.empty(grid)
    yield Race(
        kernels.transpose, (width, height // 4), (32, 8), [matrix], out, shape, lambda m: m.T.contiguous()
    )
    height, width = shape = setup.sized(512), 512
    grid, zeros = (width, height), torch.zeros(shape)
    axes = [torch.linspace(-2.1, 0.7, width), torch.linspace(-1.2, 1.2, height)]
    orbits = Repeated(_orbit, (zeros, zeros.clone(), zeros.int()), kernels.ORBIT_STEPS)
    yield Race(kernels.mandelbrot, grid, (16, 16), axes, zeros.int(), shape, orbits)
    axes, rays = [torch.linspace(-1, 1, n) for n in grid], Repeated(_march, (zeros,), kernels.RAY_STEPS)
    yield Race(kernels.ray_march, grid, (16, 16), axes, zeros.clone(), shape, rays)
    height, width = height // 4, width // 4
    inputs, out = [torch.rand(16, height, width), torch.rand(16, 16, 3, 3)], torch.empty(16, height, width)
    sizes, padded = (16, height, width, 3), partial(functional.conv2d, padding=1)
    yield Race(kernels.convolution, (width, height, 16), (32, 4, 1), inputs, out, sizes, padded)


def _matrices(setup: Setup) -> Iterator[Race]:
    height, size = TILE * setup.past_cache(32), 384
    inputs, out = [torch.rand(height, size), torch.rand(size, size)], torch.empty(height, size)
    for kernel in plain_matmul, tiled_matmul:
        yield Race(kernel, (size, height), (TILE, TILE), inputs, out, (size, size), torch.matmul)


def _rows(setup: Setup) -> Iterator[Race]:
    count, threads = setup.past_cache(2048), kernels.ROW_THREADS
    rows, out = torch.randn(2, count, 1024)
    yield Race(kernels.softmax, (count * threads,), (threads,), [rows], out, (1024,), lambda x: x.softmax(1))
    inputs = [rows, torch.rand(1024)]
    yield Race(kernels.rms_norm, (count * 32,), (threads,), inputs, out, (1024,), _rms_norm)
    for kernel, width, in_torch in [
        (kernels.scan, kernels.SCANNED, lambda x: x.cumsum(1)),
        (kernels.sort, kernels.SORTED, lambda x: x.sort().values),
    ]:
        rows, out = torch.rand(2, count, width)
        yield Race(kernel, (count * width,), (width,), [rows], out, (), in_torch)


def _with_baseline(setup: Setup, contest: Contest, race: Race) -> Contest:
    if not setup.compile:
        return contest.add(EAGER, race.in_torch, *race.inputs)
    if setup.device.type == "cpu" and importlib.util.find_spec("pyopencl"):
        from labkit.bench import opencl_peers

        if opencl_peers.context():
            tensors = [*race.inputs, race.out.clone().zero_()]
            name = race.kernel.__name__
            contest.entries[OPENCL] = opencl_peers.launched(
                name, race.blocks, race.threads, tensors, race.sizes
            )
            return contest
    if isinstance(loop := race.in_torch, Repeated):
        return contest.add(COMPILED, replace(loop, step=compiled(loop.step)), *race.inputs)
    return contest.add_compiled(setup, race.in_torch, *race.inputs)


def races(setup: Setup) -> Iterator[Contest]:
    for kind in _one_thread_each, _images, _matrices, _rows:
        with setup.device:
            found = list(kind(setup))
        for race in found:
            name, count = race.kernel.__name__.replace("_", " "), race.out.numel()
            contest = Contest(f"race, {name}, {count:,} results", count, "results", tolerance=1e-3)
            contest.least_bytes = total_bytes(*race.inputs, race.out)
            # On a fractal's or a silhouette's edge, one rounding changes how long a loop runs.
            contest.outliers = 0.005 if isinstance(race.in_torch, Repeated) else 0
            contest.add(LABKIT, after_launch, race.kernel, race.blocks, race.threads, *race.inputs, race.out)
            yield _with_baseline(setup, contest, race)
