"""What the notebooks import: exercises, expected errors and the lessons' own helpers."""

from pathlib import Path

from labkit.lessons.exercises import exercise, listing, progress
from labkit.lessons.failing import fails
from labkit.lessons.solving import solved

__all__ = ["exercise", "fails", "listing", "progress", "solved"]

# Learners keep their notebooks, which import some modules from here that have since moved.
__path__.append(str(Path(__file__).parent / "released"))
