"""Where learners' notebooks find `labkit.workloads.loading`."""

from labkit.workloads.loading import Volume, load_volume

__all__ = ["Volume", "load_volume"]
