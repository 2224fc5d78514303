"""Plots for the lessons. Only `sweep` is public; `figures`, `live` and `viewer` serve the kit itself."""

from labkit.widgets.sweeping import Sweep, sweep

__all__ = ["Sweep", "sweep"]
