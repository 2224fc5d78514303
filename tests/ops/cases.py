"""Each differentiable op with small awkward inputs and a reference in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

from labkit import ops

OFFSETS = [0, 1, 1, 4, 23, 25, 25]


def encode_inputs(n=7, g=3, c=2, shape=(3, 4, 5)):
    points = torch.rand(n, 3) * 2.4 - 1.2
    return points, torch.randn(g, 4), torch.rand(g, 3) + 0.5, torch.randn(g, 3) / 5, torch.randn(g, c, *shape)


def encode_reference(points, rotations, scales, translations, grids, normalize=True):
    x, y, z, w = (F.normalize(rotations, dim=1) if normalize else rotations).unbind(1)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    matrices = torch.stack([torch.stack(row, 1) for row in rows], 1)
    u = torch.einsum("gij,gj,nj->gni", matrices, scales, points) + translations[:, None]
    return F.grid_sample(grids, u[:, None, None], align_corners=True).flatten(0, 3).T


def piecewise_inputs(shape=(5, 3), labels=4, knots=6):
    rising = (torch.rand(labels, knots) + 0.2).cumsum(1) - knots * 0.35
    return torch.randn(shape) * 2, torch.randint(labels, shape), rising, torch.randn(labels, knots)


def piecewise_reference(x, labels, knots, values):
    # A sum of ramps: no search at all.
    k, v = knots[labels], values[labels]
    slopes = v.diff() / k.diff()
    bends = (slopes.diff() * (x[..., None] - k[..., 1:-1]).relu()).sum(-1)
    return v[..., 0] + slopes[..., 0] * (x - k[..., 0]) + bends


def random_offsets(segments=4, total=OFFSETS[-1]):
    """No segment is empty."""
    cuts = (torch.randperm(total - 1)[: segments - 1] + 1).sort().values
    return torch.cat([torch.tensor([0]), cuts, torch.tensor([total])])


def segment_inputs(features=(2,)):
    return torch.randn(OFFSETS[-1], *features), random_offsets()


def segment_reference(values, offsets, reduce):
    return torch.segment_reduce(values, reduce, offsets=offsets)


def molecule_inputs(offsets=OFFSETS):
    lattice = torch.cartesian_prod(*[torch.arange(float(round(offsets[-1] ** (1 / 3)) + 1))] * 3)
    return 1.2 * lattice[: offsets[-1]] + torch.rand(offsets[-1], 3) / 5, torch.tensor(offsets)


def pair_energy_reference(positions, offsets, sigma=1.0, epsilon=1.0):
    energies = []
    for atoms in positions.split(offsets.diff().tolist()):
        i, j = torch.triu_indices(len(atoms), len(atoms), 1)
        r = (atoms[i] - atoms[j]).norm(dim=1)
        energies.append((4 * epsilon * ((sigma / r) ** 12 - (sigma / r) ** 6)).sum())
    return torch.stack(energies)


def cut_molecules():
    offsets = random_offsets()
    return molecule_inputs()[0], torch.cat([offsets[:2], offsets[1:]])  # One is empty.


def nearly_unit_inputs():
    points, rotations, *rest = encode_inputs()
    return points, F.normalize(rotations) * 1.05, *rest


def ray_inputs(count=6):
    """Some start inside the box, and some miss it."""
    origins = torch.randn(count, 3) * torch.linspace(0.1, 2, count)[:, None]
    return origins, torch.randn(count, 3) / 2 - origins, -0.5 - torch.rand(3), 0.5 + torch.rand(3)


def padded_reference(origins, directions, box_min, box_max, step, max_samples):
    units = F.normalize(directions)
    faces = torch.stack([box_min - origins, box_max - origins]) / units
    enter, leave = faces.amin(0).amax(1, keepdim=True).clamp_min(0), faces.amax(0).amin(1, keepdim=True)
    distances = enter + (torch.arange(max_samples).to(enter) + 0.5) * step
    return (origins[:, None] + distances[..., None] * units[:, None]) * (distances < leave)[..., None]


@dataclass
class Case:
    name: str
    op: Callable
    reference: Callable
    make: Callable
    batchable: tuple[int, ...]
    # Inductor is slow, and sees only the shapes and strides of an op's results. One case of each kind has it.
    inductor: bool = True
    # Each choice of gradients and each depth of vmap then compiles another kernel. tests/wiring tries those.
    generated_backward: bool = False

    def inputs(self, device="cpu", dtype=torch.float64):
        return [t.to(device, dtype if t.is_floating_point() else None) for t in self.make()]

    def expected(self, *args):
        return self.reference(*(t.cpu().double() if t.is_floating_point() else t.cpu() for t in args))


CASES = [
    Case("encode", ops.encode, encode_reference, encode_inputs, (0, 1, 2, 3, 4)),
    Case("piecewise", ops.piecewise, piecewise_reference, piecewise_inputs, (0, 1, 2, 3), False),
    *(
        Case(
            name,
            partial(ops.segment_reduce, reduce=name),
            partial(segment_reference, reduce=name),
            segment_inputs,
            (0, 1),
            name == "mean",
        )
        for name in ("sum", "mean", "max")
    ),
    Case(
        "pair_energy",
        partial(ops.pair_energy, sigma=1.1, epsilon=0.7),
        partial(pair_energy_reference, sigma=1.1, epsilon=0.7),
        cut_molecules,
        (0, 1),
        inductor=False,
    ),
    Case(
        "sample_rays_padded",
        lambda *rays, **options: ops.sample_rays_padded(*rays, 0.3, 7, **options)[0],
        partial(padded_reference, step=0.3, max_samples=7),
        ray_inputs,
        (0, 1, 2, 3),
        generated_backward=True,
    ),
]
OPTION_CASES = [
    Case(
        "encode-as-given",
        partial(ops.encode, normalize=False),
        partial(encode_reference, normalize=False),
        nearly_unit_inputs,
        (1,),
        inductor=False,
    ),
    *(
        replace(
            case,
            name=f"{case.name}-unchecked",
            op=partial(case.op, validate=False),
            batchable=(0,),
            inductor=False,
        )
        for case in CASES
        if case.name in ("piecewise", "sum", "pair_energy", "sample_rays_padded")
    ),
]

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5}


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-300)).item()


def gradients(function, args, upstream=None, wanted=None):
    """The output, then its gradients by the floating arguments (or those in `wanted`)."""
    wanted = [i for i, t in enumerate(args) if t.is_floating_point()] if wanted is None else wanted
    args = [t.detach().requires_grad_(i in wanted) for i, t in enumerate(args)]
    out = function(*args)
    if upstream is None:
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return out, *torch.autograd.grad(out, [args[i] for i in wanted], upstream.to(out))


def assert_all_close(actual, expected, tolerance=TOLERANCES[torch.float64]):
    errors = [relative_error(a, e) for a, e in zip(actual, expected, strict=True)]
    assert all(error <= tolerance for error in errors), errors
