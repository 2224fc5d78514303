"""Where learners' notebooks find `labkit.workloads.lattices`."""

from labkit.workloads.lattices import *  # noqa: F403
