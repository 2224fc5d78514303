"""Where learners' notebooks find `labkit.workloads.volumes`."""

from labkit.workloads.volumes import *  # noqa: F403
