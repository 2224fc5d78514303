"""Where learners' notebooks find `labkit.workloads.molecules`."""

from labkit.workloads.molecules import *  # noqa: F403
