"""`encode`: features of points from many rotated, scaled and shifted grids."""

import torch
from torch import Tensor

from labkit.ops import encoding_launches as launches
from labkit.ops.batch import Batch
from labkit.ops.primitive import Call, Primitive, allocate_gradients, gradients_from
from labkit.ops.validating import SIXTEEN_BIT, autocast_dtype, full_precision, require_shape, require_tensors

# Cell positions are float32, which counts exactly only this far with a fraction to spare.
MAX_AXIS = 2**22


@torch.compiler.allow_in_graph
def encode(points: Tensor, rotations: Tensor, scales: Tensor, translations: Tensor, grids: Tensor) -> Tensor:
    """Look each point up in G grids: `(N,3)`, `(G,4)`, `(G,3)`, `(G,3)`, `(G,C,D,H,W)` -> `(N, G*C)`.

    Grid g is read at `u = R(rotations[g]) @ (scales[g] * point) + translations[g]`, as `grid_sample` reads
    it with `align_corners=True` and zero padding. Quaternions are `(x, y, z, w)` and are normalised here.
    The result is a transposed view, in the dtype of `grids` or of the autocast region. float64 is left alone.
    """
    require_tensors(points=points, rotations=rotations, scales=scales, translations=translations, grids=grids)
    require_shape("points", points, "N", 3)
    require_shape("grids", grids, "G", "C", "D", "H", "W")
    require_shape("rotations", rotations, "G", 4, G=grids.shape[0])
    require_shape("scales", scales, "G", 3, G=grids.shape[0])
    require_shape("translations", translations, "G", 3, G=grids.shape[0])
    if not all(1 <= size <= MAX_AXIS for size in grids.shape[2:]):
        raise ValueError(
            f"grids must have 1 to {MAX_AXIS:,} cells along D, H and W, but has {tuple(grids.shape)}."
        )
    points, rotations, scales, translations = full_precision(
        points=points, rotations=rotations, scales=scales, translations=translations
    )
    if grids.dtype not in (points.dtype, *(SIXTEEN_BIT if points.dtype == torch.float32 else ())):
        raise TypeError(
            f"grids is {grids.dtype}, but points is {points.dtype}. "
            "Give them one dtype, or use 16-bit grids with float32 for the rest."
        )
    storage = grids.dtype if grids.dtype == torch.float64 else autocast_dtype(grids) or grids.dtype
    if grids.dtype in SIXTEEN_BIT:
        grids = grids.to(storage)
    # float32 grids are narrowed by the launch, not here, so that their gradient is never rounded to 16 bits.
    affines = affines_of(rotations, scales, translations)
    (features,) = _ENCODE(points, affines, grids, options=(launches.STORAGE_TYPES.index(storage),))
    return features.mT


def affines_of(rotations: Tensor, scales: Tensor, translations: Tensor) -> Tensor:
    """`(G, 4, 3)`: the scaled and rotated axes, then the translation. (Autocast would round a matmul.)"""
    length = torch.linalg.vector_norm(rotations, dim=1, keepdim=True)
    unit = (rotations / length.clamp_min(torch.finfo(rotations.dtype).tiny)).unsqueeze(1)
    vector, scalar = unit.split((3, 1), dim=2)
    axes = torch.diag_embed(scales)
    turn = torch.linalg.cross(vector, axes + axes)
    return torch.cat(
        [axes + scalar * turn + torch.linalg.cross(vector, turn), translations.unsqueeze(1)], dim=1
    )


def _allocate(call: Call, batch: Batch, points: Tensor, affines: Tensor, grids: Tensor) -> list[Tensor]:
    shape = *batch.shape, grids.shape[-5] * grids.shape[-4], points.shape[-2]
    return [points.new_empty(shape, dtype=launches.STORAGE_TYPES[int(call.options[0])])]


_GRADIENT = Primitive(
    "encode's gradient",
    allocate_gradients,
    launches.backward,
    "encode has no second derivative. Take finite differences of its gradient instead.",
)
_ENCODE = Primitive("encode", _allocate, launches.forward, gradients_from(_GRADIENT))
