"""Where learners' notebooks find `labkit.lessons.scoring`."""

from labkit.lessons.scoring import *  # noqa: F403
