from numba import cuda
from numba.cuda import atomic

from labkit.kernel import effects_of, read


@cuda.jit(device=True)
def row_of(matrix, i):
    return matrix[i]


@cuda.jit(device=True)
def add_one(row):
    atomic.add(row, len(row) - 1, 1)


def array_uses(function, *ranks):
    effects = effects_of(read(cuda.jit(function)), ranks)
    return dict(zip(effects.names, effects.uses, strict=True))


def kinds(function, *ranks):
    return {name: set(uses.lines) for name, uses in array_uses(function, *ranks).items()}


def test_uses_through_views_and_device_functions():
    def kernel(read, stored, added, counted, measured):
        row = read[0]
        value = row[measured.shape[0]]
        row = row_of(stored, 0)  # The same name for a part of another array.
        row[0] += value
        add_one(row=added[1, 2:])
        stored.flat[0] = cuda.atomic.add(counted, 0, 1)

    assert kinds(kernel, 2, 2, 2, 1, 1) == {
        "read": {"read"},
        "stored": {"read", "store"},
        "added": {"add"},
        "counted": {"atomic"},
        "measured": set(),
    }


def test_an_array_that_is_read_back_does_not_only_add():
    def kernel(swapped, other, peeked, hidden):
        source, target = swapped, other
        for _ in range(3):
            target[0] = source[0]
            source, target = target, source
        cuda.atomic.add(peeked, 0, peeked[1])
        cuda.atomic.add(hidden, 0, 1)
        other[1] = (hidden, hidden)[0][0]

    uses = array_uses(kernel, 1, 1, 1, 1)
    assert uses["swapped"].write and not uses["peeked"].only_adds and not uses["hidden"].only_adds
