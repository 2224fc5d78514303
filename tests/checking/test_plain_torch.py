"""No false alarm on functions that are right."""

import pytest
import torch
import torch.nn.functional as F
from torch import rand, randint, randn

from labkit import check


def interpolate(x, knots, values):
    right = torch.searchsorted(knots.contiguous(), x.contiguous()).clamp(1, len(knots) - 1)
    share = (x - knots[right - 1]) / (knots[right] - knots[right - 1])
    return torch.lerp(values[right - 1], values[right], share)


def segment_sums(values, boundaries):
    return torch.stack([part.sum(0) for part in values.tensor_split(boundaries[1:-1].tolist())])


def trilinear(grid, points):
    return F.grid_sample(grid, points, align_corners=True)


def attention(q, k, v, key_bias):
    # The gradient of key_bias is exactly zero, so what autograd returns for it is pure rounding.
    return torch.softmax(q @ (k + key_bias).T, dim=-1) @ v


def safe_root(x):
    return torch.where(x > 0, torch.where(x > 0, x, 1.0).sqrt(), 0.0)


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))


def functional_mlp():
    model = mlp()
    return (
        lambda p, x: torch.func.functional_call(model, p, (x,)),
        dict(model.named_parameters()),
        randn(5, 4),
    )


def positive_definite():
    a = randn(4, 4)
    return a @ a.T + torch.eye(4)


CASES = {
    "sin": lambda: (torch.sin, randn(7)),
    "matmul": lambda: (torch.matmul, randn(5, 4), randn(4, 2)),
    "relu on its kink": lambda: (torch.relu, torch.tensor([-1.0, 0.0, 0.0, 2.0])),
    "max with ties": lambda: (lambda x: x.max(dim=1), randint(3, (4, 5)).float()),
    "softmax": lambda: (lambda x: x.softmax(-1), randn(4, 5)),
    "constant by cancellation": lambda: (lambda x: x.softmax(-1).sum(), randn(4, 5)),
    "zero by cancellation": lambda: (lambda x: (x - x.mean()).sum(), randn(9)),
    "log of small positives": lambda: (torch.log, rand(9) ** 4 + 1e-6),
    "standard deviation": lambda: (torch.std, randn(9)),
    "logit": lambda: (lambda p: torch.log(p / (1 - p)), rand(9) * 0.98 + 0.01),
    "layer norm": lambda: (lambda x, w: F.layer_norm(x, (5,), w), randn(4, 5), randn(5)),
    "cross entropy": lambda: (F.cross_entropy, randn(7, 4), randint(4, (7,))),
    "gather": lambda: (lambda table, labels: table[labels], randn(4, 2), randint(4, (7,))),
    "interpolation": lambda: (interpolate, rand(9) * 4, (rand(6) + 0.1).cumsum(0), randn(6)),
    "points on knots": lambda: (interpolate, torch.arange(5.0), torch.arange(5.0), randn(5)),
    "offsets": lambda: (segment_sums, randn(6, 2), torch.tensor([0, 1, 3, 3, 6])),
    "trilinear": lambda: (trilinear, randn(1, 2, 4, 5, 6), rand(1, 1, 1, 9, 3) * 2.2 - 1.1),
    "attention": lambda: (attention, randn(5, 4), randn(6, 4), randn(6, 2), randn(4)),
    "cholesky": lambda: (torch.linalg.cholesky, positive_definite()),
    "sort": lambda: (torch.sort, randn(9)),
    "argmax": lambda: (torch.argmax, randn(9)),
    "floor": lambda: (torch.floor, randn(9) * 3),
    "detached": lambda: (lambda x: x.detach() * 2, randn(5)),
    "safe where": lambda: (safe_root, randn(9)),
    "masked with -inf": lambda: (lambda x, m: x.masked_fill(m, -torch.inf), randn(9), rand(9) > 0.5),
    "dict result": lambda: (lambda x, p: {"power": x.abs() ** p, "parts": [x > 0, x.sum()]}, randn(5), 3),
    "float32 module": lambda: (mlp(), randn(5, 4)),
    "float32 stage": lambda: (lambda x: x.float().tanh().to(x.dtype), randn(9, dtype=torch.float64)),
    "parameters in a dict": functional_mlp,
    "convolution": lambda: (F.conv1d, randn(2, 2, 9), randn(4, 2, 3)),
    "complex result": lambda: (torch.fft.rfft, randn(8)),
    "0-d": lambda: (torch.atan2, randn(()), randn(())),
    "ones and zeros": lambda: (lambda a, b: a * b.exp(), torch.ones(4, 4), torch.zeros(4)),
    "no elements": lambda: (torch.add, randn(0, 2), randn(2)),
    "far from zero": lambda: (lambda x: (x - 1000).sin(), 1000 + randn(9)),
    "bfloat16": lambda: (torch.matmul, randn(5, 4).bfloat16(), randn(4, 2).bfloat16()),
    "sparse gradient": lambda: (lambda i, t: F.embedding(i, t, sparse=True), randint(5, (3,)), randn(5, 2)),
    "sparse gather": lambda: (lambda t, i: t.gather(0, i, sparse_grad=True), randn(5), randint(5, (3,))),
    "many kinks": lambda: (lambda x: x.relu().sum(1), randn(100, 50)),
}


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_no_false_alarm(name, seed):
    torch.manual_seed(seed)
    # The checks of vmap share one comparison, so on further values one of them stands for the rest.
    only = ["values", "gradients", "transforms", "in_dims"] if seed else None
    report = check(*CASES[name](), only=only)
    assert report.ok, report
    assert report["in_dims"].status == "pass"
