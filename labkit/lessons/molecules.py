"""Where learners' notebooks find `labkit.workloads.molecules`."""

from labkit.workloads.molecules import clusters, g2_molecules

__all__ = ["clusters", "g2_molecules"]
