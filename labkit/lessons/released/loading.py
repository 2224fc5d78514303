"""Where learners' notebooks find `labkit.workloads.loading`."""

from labkit.workloads.loading import *  # noqa: F403
