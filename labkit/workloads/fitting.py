"""The capstone's model and training loop: an ensemble of multi-grid encoders, fitted to a volume.

>>> from labkit.workloads.fitting import Ensemble, Training
>>> from labkit.workloads.volumes import hydrogen_orbital
>>> training = Training(hydrogen_orbital, size=8).fit(steps=3)
>>> Ensemble(size=8).load_state_dict(training.model.state_dict())
<All keys matched successfully>
"""

# The capstone shows these classes, so their lines are as short and plain as a notebook's.
# mypy: allow-untyped-defs

from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from labkit import ops

CUBE = (1.0, 1.0, 1.0)


def extent_of(volume) -> Tensor:
    """Half the sides of the box that a volume fills. A plain function of points fills the cube."""
    return torch.tensor(getattr(volume, "extent", CUBE))


def unseen_points(volume, count: int = 2**15) -> Tensor:
    """Points in the volume's box for scoring. Training draws from another generator, so never sees them."""
    return extent_of(volume) * (2 * torch.rand(count, 3, generator=torch.Generator().manual_seed(1994)) - 1)


def psnr(values: Tensor, truth: Tensor) -> float:
    """Peak signal-to-noise ratio in dB, for a peak of 1."""
    return -10 * (values.double() - truth).square().mean().log10().item()


class Field(nn.Module):
    """(N, 3) points -> (N,) values, from grids of size^3 cells."""

    def __init__(self, extent=CUBE, grids=8, size=48, encode=ops.encode):
        super().__init__()
        # Each grid starts a little larger than the box, and tilted.
        upright = torch.tensor([0.0, 0, 0, 1])
        scales = 0.75 + 0.2 * torch.rand(grids, 3)
        cells = torch.randn(grids, 1, size, size, size)
        layers = nn.Linear(grids, 16), nn.ReLU(), nn.Linear(16, 1)
        self.turns = nn.Parameter(upright + 0.05 * torch.randn(grids, 4))
        self.scales = nn.Parameter(scales / torch.as_tensor(extent))
        self.shifts = nn.Parameter(0.03 * torch.randn(grids, 3))
        self.grids = nn.Parameter(0.01 * cells)
        self.encode, self.mlp = encode, nn.Sequential(*layers)

    def forward(self, points):
        pose = self.turns, self.scales, self.shifts
        return self.mlp(self.encode(points, *pose, self.grids))[:, 0]


class Ensemble(nn.Module):
    """(N, 3) points -> (members, N) values. `options` go to Field."""

    def __init__(self, members=2, **options):
        super().__init__()
        fields = [Field(**options) for _ in range(members)]
        stacked, _ = stack_module_state(fields)
        self.names = list(stacked)
        for name, weight in stacked.items():
            setattr(self, name.replace(".", "_"), nn.Parameter(weight))
        skeleton = fields[0].to("meta")  # The code, without weights.
        self.member = partial(functional_call, skeleton)

    def forward(self, points):
        weights = dict(zip(self.names, self.parameters(), strict=True))
        return vmap(self.member, in_dims=(0, None))(weights, points)


class Training:
    """An `Ensemble`, its optimiser, and the volume that it learns.

    Args:
        volume: `load_volume`'s result, or any function from `(N, 3)` points to values in [0, 1].
        precision: float32, or the 16-bit dtype to train under autocast with.
        pose_rate: The learning rate of the grids' poses; 0 holds them still. Coarse grids can take more.
        device: Where to train. By default a CUDA GPU, if there is one.
        seed: Equal seeds give equal starting weights and equal batches.
        options: `members`, `grids`, `size` and `encode`, for the model.
    """

    batch_size = 2**14

    def __init__(self, volume, precision=torch.float32, *, pose_rate=0.001, device=None, seed=0, **options):
        self.volume, self.precision = volume, precision
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.model = Ensemble(extent=extent_of(volume), **options).to(self.device)
        self.extent = extent_of(volume).to(self.device)
        self.random = torch.Generator(self.device).manual_seed(seed + 1)
        weights = dict(self.model.named_parameters())
        poses = [weights.pop(name).requires_grad_(pose_rate > 0) for name in ("turns", "scales", "shifts")]
        groups = [{"params": [*weights.values()], "first_lr": 0.02}, {"params": poses, "first_lr": pose_rate}]
        # A grid cell's gradient is tiny, so Adam's default eps would damp it.
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == torch.float16)

    def batch(self):
        unit = torch.rand(self.batch_size, 3, generator=self.random, device=self.device)
        return self.extent * (2 * unit - 1)

    def backward(self):
        self.optimizer.zero_grad()
        points, mixed = self.batch(), self.precision != torch.float32
        with torch.autocast(self.device.type, self.precision, mixed):
            values = self.model(points)
        losses = (values.float() - self.volume(points)).square().mean(1)
        # A sum over the members: each learns as if it were alone.
        self.scaler.scale(losses.sum()).backward()
        return losses.detach().mean()

    def step(self, progress):
        for group in self.optimizer.param_groups:
            group["lr"] = group["first_lr"] * (1 - progress)
        loss = self.backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.item()

    def fit(self, steps):
        """Take `steps` steps, with learning rates that fall to zero. Returns this training."""
        for step in range(steps):
            self.step(step / steps)
        return self

    def score(self):
        """The PSNR of the members' mean, on points that training never sees."""
        points = unseen_points(self.volume).to(self.device)
        with torch.no_grad():
            return psnr(self.model(points).mean(0), self.volume(points))
