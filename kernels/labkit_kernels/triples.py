"""Arithmetic on 3-D vectors, held as tuples so that they stay in registers."""

from labkit_kernels.annotations import Floats, Real, Triple
from labkit_kernels.compiling import device_function


@device_function
def row(array: Floats, i: int) -> Triple:
    return array[i, 0], array[i, 1], array[i, 2]


@device_function
def plus(a: Triple, b: Triple) -> Triple:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@device_function
def minus(a: Triple, b: Triple) -> Triple:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@device_function
def times(factor: Real, a: Triple) -> Triple:
    return factor * a[0], factor * a[1], factor * a[2]


@device_function
def product(a: Triple, b: Triple) -> Triple:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@device_function
def dot(a: Triple, b: Triple) -> Real:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@device_function
def cross(a: Triple, b: Triple) -> Triple:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
