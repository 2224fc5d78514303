"""Compiling an unchanged CUDA kernel with numba's CPU target."""
