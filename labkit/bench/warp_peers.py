# mypy: ignore-errors
"""The kernels of `derivative_contests` in NVIDIA Warp, on the CPU. Imported only if Warp is installed."""

import torch
import warp as wp
from torch import Tensor

from labkit.bench.contest import Entry

wp.config.log_level = wp.LOG_ERROR
wp.init()


@wp.kernel
def lookup(table: wp.array(dtype=float), x: wp.array(dtype=float), out: wp.array(dtype=float)):
    i = wp.tid()
    position = wp.clamp(x[i], 0.0, 1.0) * float(table.shape[0] - 1)
    left = wp.clamp(int(position), 0, table.shape[0] - 2)
    weight = position - float(left)
    out[i] = (1.0 - weight) * table[left] + weight * table[left + 1]


@wp.kernel
def encoder(points: wp.array2d(dtype=float), grid: wp.array4d(dtype=float), out: wp.array2d(dtype=float)):
    n, size = wp.tid(), grid.shape[0]
    u = (wp.vec3(points[n, 0], points[n, 1], points[n, 2]) + wp.vec3(1.0)) * (0.5 * float(size - 1))
    x, y, z = int(wp.floor(u[0])), int(wp.floor(u[1])), int(wp.floor(u[2]))
    fx, fy, fz = u[0] - float(x), u[1] - float(y), u[2] - float(z)
    for c in range(grid.shape[3]):
        total = float(0.0)  # noqa: UP018  Warp takes a bare 0.0 for a constant.
        for corner in range(8):
            i, j, k = z + (corner >> 2), y + ((corner >> 1) & 1), x + (corner & 1)
            if i >= 0 and i < size and j >= 0 and j < size and k >= 0 and k < size:
                wz = wp.where((corner & 4) != 0, fz, 1.0 - fz)
                wy = wp.where((corner & 2) != 0, fy, 1.0 - fy)
                wx = wp.where((corner & 1) != 0, fx, 1.0 - fx)
                total += wz * wy * wx * grid[i, j, k, c]
        out[n, c] = total


def backward(name: str, inputs: list[Tensor], grad: Tensor) -> Entry:
    """The adjoint launch alone, with no tape around it."""

    def arrays(*tensors: Tensor) -> list[wp.array]:
        return [wp.from_torch(tensor, requires_grad=False) for tensor in tensors]

    kernel, out = {"lookup_kernel": lookup, "encoder": encoder}[name], torch.empty_like(grad)

    def gradients() -> list[Tensor]:
        found = [torch.zeros_like(tensor) for tensor in inputs]
        given = {"adj_inputs": arrays(*found), "adj_outputs": arrays(grad), "adjoint": True, "device": "cpu"}
        wp.launch(kernel, len(grad), inputs=arrays(*inputs), outputs=arrays(out), **given)
        return found

    return Entry(gradients, memory_is_visible=False)
