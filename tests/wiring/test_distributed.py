"""Ops, ragged ones too, train under DistributedDataParallel as they do in one process."""

import math
import multiprocessing
import sys

import pytest
import torch
from numba import cuda
from torch import distributed, nn

import labkit

# The molecules of each step, for each process. One gets an empty molecule, and then none at all.
STEPS = [([3, 30, 2], [5, 0, 5, 1]), ([4, 4], []), ([1], [13, 2])]


@labkit.op(outputs=lambda atoms, weights: atoms.new_zeros(1))
@cuda.jit
def energy(atoms, weights, out):
    i = cuda.grid(1)
    if i < atoms.size:
        cuda.atomic.add(out, 0, weights[0] * math.sin(weights[1] * (atoms[i] - atoms[0])))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights, self.stretch = nn.Parameter(torch.tensor([0.5, 2.0])), nn.Parameter(torch.tensor(1.5))

    def forward(self, atoms, offsets):
        each = labkit.ragged_vmap(energy, (None,))(atoms * self.stretch, offsets, self.weights)
        return (each - 1).square().sum() + energy(atoms, self.weights).sum()


def train(model, ranks):
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    for step, lengths in enumerate(STEPS):
        optimiser.zero_grad()
        for rank in ranks:
            offsets = labkit.offsets_from_lengths(torch.tensor(lengths[rank], dtype=torch.long))
            atoms = (torch.arange(int(offsets[-1])) + step + rank).cos()
            (model(atoms, offsets) / len(ranks)).backward()
        optimiser.step()
    return [parameter.detach() for parameter in model.parameters()]


def train_as(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    torch.save(train(nn.parallel.DistributedDataParallel(Model()), [rank]), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_train_as_one(tmp_path, monkeypatch):
    expected = train(Model(), [0, 1])
    assert not torch.equal(expected[0], Model().weights)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # A fork need not import or compile again. Where there is a GPU, autograd's threads do not survive one.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    workers = [context.Process(target=train_as, args=(rank, tmp_path)) for rank in (0, 1)]
    for worker in workers:
        worker.start()
    try:
        assert [worker.join(300) or worker.exitcode for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
