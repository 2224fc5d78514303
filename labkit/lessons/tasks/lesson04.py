# mypy: allow-untyped-defs
"""Exercises for lesson 4: a kernel that reads by offsets, a reduction and gather, a fill, and an energy."""

import torch
from numba import cuda

import labkit
from labkit.lessons import budgets
from labkit.lessons.checks import EMPTY, ZEROS, all_of, function_check, kernel_check
from labkit.lessons.task import Task
from labkit.lessons.torch_work import with_budget


@cuda.jit
def ragged_lookup_kernel(tables, offsets, labels, x, out):
    # begin solution
    i = cuda.grid(1)
    if i < x.size:
        start = offsets[labels[i]]
        last = offsets[labels[i] + 1] - start - 1
        position = min(max(x[i], 0), 1) * last
        left = min(int(position), last - 1)
        low, high = tables[start + left], tables[start + left + 1]
        out[i] = low + (position - left) * (high - low)
    # end solution


def ragged_lookup(tables, offsets, labels, x):
    out = torch.empty_like(x)
    for i, label in enumerate(labels):
        table = tables[offsets[label] : offsets[label + 1]]
        position = x[i].clamp(0, 1) * (len(table) - 1)
        left = min(int(position), len(table) - 2)
        out[i] = table[left] + (position - left) * (table[left + 1] - table[left])
    return out


def _offsets(*lengths):
    return labkit.offsets_from_lengths(torch.tensor(lengths))


def _lookup_cases():
    for samples, lengths in ((13, (5, 2, 9)), (2, (3,)), (37, (2, 11, 4, 3))):
        labels, x = torch.randint(len(lengths), (samples,)), 1.4 * torch.rand(samples) - 0.2
        labels[0], x[0] = len(lengths) - 1, 1
        yield (samples + 7) // 8, 8, torch.randn(sum(lengths)), _offsets(*lengths), labels, x, EMPTY


def centre(positions, offsets):
    # begin solution
    means = labkit.ops.segment_reduce(positions, offsets, "mean")
    return positions - means[labkit.batch_index_from(offsets)]
    # end solution


def centre_in_a_loop(positions, offsets):
    return torch.cat([atoms - atoms.mean(0) for atoms in positions.split(offsets.diff().tolist())])


def _molecules(*lengths):
    return torch.randn(sum(lengths), 3), _offsets(*lengths)


@cuda.jit
def keep_positive_kernel(rows, offsets, out):
    # begin solution
    r = cuda.grid(1)
    if r < rows.shape[0]:
        slot = offsets[r]
        for k in range(rows.shape[1]):
            if rows[r, k] > 0:
                out[slot] = rows[r, k]
                slot += 1
    # end solution


def keep_positive(rows, offsets):
    return torch.cat([row[row > 0] for row in rows])


def _fill_cases():
    for count, width in ((5, 7), (11, 3), (19, 4)):
        rows = torch.randn(count, width)
        rows[1], rows[2, 0] = -1, 0
        yield (count + 7) // 8, 8, rows, labkit.offsets_from_lengths((rows > 0).sum(1)), EMPTY


@cuda.jit
def energy_kernel(atoms, energy):  # One molecule: (n, 3) -> (1,).
    i = cuda.grid(1)
    if i < len(atoms):
        # begin solution
        share = 0.0
        for j in range(i):  # Each pair once.
            squared = 0.0
            for axis in range(3):
                squared += (atoms[i, axis] - atoms[j, axis]) ** 2
            s = 1 / squared**3
            share += 4 * s * (s - 1)
        cuda.atomic.add(energy, 0, share)
        # end solution


def energy_of_all_pairs(atoms):
    i, j = torch.triu_indices(len(atoms), len(atoms), 1)
    r = (atoms[i] - atoms[j]).norm(dim=1)
    return 4 * (r**-12 - r**-6).sum(0, keepdim=True)


def _chain(count):
    """Atoms about a bond's length apart, so that no one pair hides the others."""
    return 0.7 * torch.arange(count)[:, None] + 0.1 * torch.rand(count, 3)


def _over_molecules(kernel, specification):
    op = labkit.op(outputs=lambda atoms: atoms.new_zeros(1))(kernel)
    case = _chain(9), _offsets(3, 1, 5)
    function_check(lambda: [case], through=labkit.ragged_vmap, gradients=True)(op, specification)


TASKS = [
    Task(
        name="04-lookup",
        solution=ragged_lookup_kernel,
        specification=ragged_lookup,
        check=kernel_check(_lookup_cases, budget=[budgets.elements_each(1)]),
        hints=[
            "One thread takes one x. Its table starts at offsets[labels[i]], and ends where the next starts.",
            "With K entries, position = (x clamped to [0, 1]) * (K - 1), and left = int(position).",
            "At x = 1, left + 1 would be in the next table. Keep left at most K - 2, then add the start.",
        ],
    ),
    Task(
        name="04-centre",
        solution=centre,
        specification=centre_in_a_loop,
        check=with_budget(
            function_check(
                lambda: [_molecules(3, 1, 5), _molecules(4, 0, 2, 0), _molecules(7)], gradients=True
            ),
            lambda: _molecules(*(2, 3) * 150),
            [budgets.operations(100)],
        ),
        hints=[
            'labkit.ops.segment_reduce(positions, offsets, "mean") has a row for each molecule.',
            "You need that row once for each of the molecule's atoms. That is a gather by the batch index.",
        ],
    ),
    Task(
        name="04-fill",
        solution=keep_positive_kernel,
        specification=keep_positive,
        check=kernel_check(_fill_cases, budget=[budgets.elements_each(7)]),
        hints=[
            "Thread r owns out[offsets[r]:offsets[r + 1]]. Guard against threads that have no row.",
            "Start with slot = offsets[r], and walk along the row. Add 1 to slot after each write.",
            "Use the test that counted, > 0. With >= 0, a zero would spill into the next row's slots.",
        ],
    ),
    Task(
        name="04-energy",
        solution=energy_kernel,
        specification=energy_of_all_pairs,
        check=all_of(
            kernel_check(
                lambda: [((count + 7) // 8, 8, _chain(count), ZEROS) for count in (14, 1, 3)],
                budget=[budgets.reads_each(200), budgets.writes_each(1)],
            ),
            _over_molecules,
        ),
        hints=[
            "Thread i loops over j in range(i), so each pair has one thread, and no atom meets itself.",
            "Add the squared differences along the three axes. With s = 1 / squared**3, a pair's energy is "
            "4 * s * (s - 1).",
            "Keep the thread's sum in a variable. After the loop, call cuda.atomic.add(energy, 0, share).",
        ],
    ),
]
