"""Plots for the lessons. `sweep`, `plot_benchmarks` and `Viewer` are public; the rest serves the kit."""

from labkit.widgets import figures
from labkit.widgets.benchmarks import plot_benchmarks
from labkit.widgets.live import LivePlot, Progress, Steps
from labkit.widgets.sweeping import Sweep, sweep
from labkit.widgets.viewer import Viewer

__all__ = ["LivePlot", "Progress", "Steps", "Sweep", "Viewer", "figures", "plot_benchmarks", "sweep"]
