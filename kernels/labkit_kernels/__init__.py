"""The kernels behind `labkit.ops`: plain numba, with no torch and no labkit."""
