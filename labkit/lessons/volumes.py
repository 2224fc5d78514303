"""Where learners' notebooks find `labkit.workloads.volumes`."""

from labkit.workloads.volumes import hydrogen_orbital, lattice, marschner_lobb, orbital_points

__all__ = ["hydrogen_orbital", "lattice", "marschner_lobb", "orbital_points"]
