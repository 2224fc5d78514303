"""The one reading of a kernel: what it names, its fingerprint, and what it does to its arrays."""

from labkit.kernel.cuda_names import cuda_path

__all__ = ["cuda_path"]
