"""What the notebooks import: exercises, expected errors and the lessons' own helpers."""

from labkit.lessons.exercises import exercise, listing, progress
from labkit.lessons.failing import fails
from labkit.lessons.solving import solved

__all__ = ["exercise", "fails", "listing", "progress", "solved"]
