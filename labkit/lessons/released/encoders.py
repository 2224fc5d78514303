"""Where learners' notebooks find `labkit.workloads.encoders`."""

from labkit.workloads.encoders import *  # noqa: F403
