"""The capstone's pictures: the model, the live fits, the grids' poses, slices and the rendered surface."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.transforms import Affine2D
from torch import Tensor

from labkit.lessons.pictures.canvas import canvas
from labkit.lessons.scoring import Run, accuracy_table, take_turns
from labkit.measuring import device_label
from labkit.widgets import LivePlot, Progress, Steps, Viewer
from labkit.widgets.figures import BLUE, INK, MUTED, ORANGE, VERMILION, colours_of, literal, new_figure, show
from labkit.workloads.encoders import affines_of
from labkit.workloads.fitting import extent_of, psnr, unseen_points
from labkit.workloads.rendering import camera, plane, surface_depths

PIXELS = 160
# Finer near 0, where a few bright voxels can push all the rest.
LEVELS = [0.001, 0.002, 0.005, *(i / 100 for i in range(1, 20)), *(i / 20 for i in range(4, 20))]


def show_model() -> None:
    figure, axes = canvas((8, 2.5), xlim=(-1.7, 10.3), ylim=(-1.85, 1.6), aspect="equal")
    for turn, shift, colour in ((9, 0.04, BLUE), (-7, -0.05, ORANGE)):
        pose = Affine2D().scale(1.2).rotate_deg(turn).translate(shift, 0) + axes.transData
        ticks = np.linspace(-1, 1, 7)
        for lines in ((np.stack([ticks, ticks]), [-1, 1]), ([-1, 1], np.stack([ticks, ticks]))):
            axes.plot(*lines, color=colour, linewidth=0.7, alpha=0.7, transform=pose)
    axes.add_patch(Rectangle((-1, -1), 2, 2, fill=False, edgecolor=INK, linewidth=1.5, zorder=3))
    axes.plot(0.25, 0.15, "o", color=VERMILION, zorder=4)
    axes.text(0, -1.75, "one point, several grids", ha="center", color=INK)
    box = {"boxstyle": "round,pad=0.5", "facecolor": "white", "edgecolor": BLUE}
    for y, member in ((0.65, 0), (-0.65, 1)):
        for x, text in ((3.3, "ops.encode"), (6.1, "small MLP")):
            axes.text(x, y, f"{text}\nof member {member}", ha="center", va="center", color=INK, bbox=box)
        for start, end in (((1.45, y / 3), (2.4, y)), ((4.2, y), (5.2, y)), ((7.0, y), (8.3, y / 4))):
            axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": MUTED})
    axes.add_patch(Rectangle((2, -1.3), 5.3, 2.6, fill=False, edgecolor=MUTED, linestyle="--"))
    axes.text(4.65, -1.75, "the ensemble: one vmap", ha="center", color=INK)
    axes.text(8.4, 0, "mean: the value\nat the point", va="center", color=INK)
    show(figure, "The model")


class LiveFit(LivePlot):
    """Train what `start(**settings)` returns, a dict of named trainings, and plot them as they go.

    Each takes `steps` steps, or ends early once they have taken `time_limit` seconds. `goal` is a PSNR to
    mark, and `sliders` and `defaults` are as in `labkit.sweep`.
    """

    def __init__(
        self,
        start: Callable[..., Mapping[str, Any]],
        *,
        steps: int,
        time_limit: float = math.inf,
        goal: float | None = None,
        **slider_options: Any,
    ) -> None:
        self._start_trainings, self._step_count, self._time_limit, self._goal = start, steps, time_limit, goal
        self.runs: dict[str, Run] = {}
        super().__init__(self._train, self._panels, description="Live fit", **slider_options)

    @property
    def first(self) -> Run:
        return next(iter(self.runs.values()))

    @property
    def model(self) -> Any:
        """The first training's model, as it stands."""
        return self.first.training.model

    def _train(self, **settings: Any) -> Steps:
        self.runs = {name: Run(training) for name, training in self._start_trainings(**settings).items()}
        yield Progress(0, "Compiling the kernels")
        with closing(take_turns(self.runs, self._step_count, self._time_limit)) as turns:
            for name, recorded in turns:
                done = sum(
                    1 if run.out_of_time else run.step / self._step_count for run in self.runs.values()
                )
                yield Progress(done / len(self.runs), name, redraw=recorded)

    def _panels(self) -> Figure:
        title = device_label(self.first.device) if self.runs else None
        figure, axes = new_figure(2, 2, size=(8, 5.2), title=title, height_ratios=[3, 1])
        quality, loss, speed, memory = axes.flat
        for row, (name, colour) in enumerate(colours_of(self.runs).items()):
            run = self.runs[name]
            if not run.records:
                continue
            step, seconds, losses, scores, _ = np.array(run.records).T
            ending = " (time limit)" if run.out_of_time else ""
            label = literal(f"{name}: {scores[-1]:.1f} dB at step {step[-1]:.0f}{ending}")
            # Runs often coincide, so each is thinner than the one under it.
            width = 1.5 * (len(self.runs) - row)
            style = {"color": colour, "linewidth": width, "marker": "o", "markersize": 3 + width}
            quality.plot(seconds, scores, label=label, markevery=[-1], **style)
            loss.plot(step, losses, markevery=[-1], **style)
            speed.barh(-row, step[-1] * run.training.batch_size / seconds[-1] / 1e6, color=colour)
            memory.barh(-row, run.peak_bytes / 1e6, color=colour)
        if self._goal is not None:
            quality.axhline(self._goal, color=MUTED, linestyle="--", linewidth=1)
        quality.set(
            title="PSNR on unseen points", xlabel="time of the steps (s)", ylabel="dB", xlim=(0, None)
        )
        loss.set(title="Training loss", xlabel="step", yscale="log", xlim=(0, 1.04 * self._step_count))
        for panel, label in ((speed, "million points / s"), (memory, "peak MB of forward and backward")):
            panel.set(xlabel=label, yticks=[], xlim=(0, None), ylim=(0.3 - len(self.runs), 0.7))
        if quality.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", frameon=False)
        return figure


def _image(panel: Any, pixels: Tensor, reach: list[float], **style: Any) -> None:
    width, height = reach
    panel.imshow(
        pixels.view(PIXELS, -1).numpy(force=True),
        origin="lower",
        extent=(-width, width, -height, height),
        **style,
    )


def draw_slice(run: Run, axis: str, position: float) -> Figure:
    """`position` runs from -1 to 1 through the volume's box."""
    extent = extent_of(run.training.volume)
    points = extent * plane(axis, position, PIXELS).flatten(0, 1)
    truth, members = run.training.volume(points), run.predict(points)
    fitted = members.mean(0)
    title = f"Step {run.step}, {axis} = {points[0, 'xyz'.index(axis)]:.2g}: {psnr(fitted, truth):.1f} dB here"
    figure, axes = new_figure(1, 4, size=(8, 3.4), title=title, grid=False, sharey=True)
    error = (fitted - truth).abs()
    values = {"vmin": truth.min().item() - 0.01, "vmax": truth.max().item() + 0.01, "cmap": "viridis"}
    errors = {"vmin": 0, "vmax": max(error.nan_to_num().quantile(0.999).item(), 1e-6), "cmap": "magma"}
    panels: dict[str, tuple[Tensor, Mapping[str, Any]]] = {
        "Volume": (truth, values),
        "Fit": (fitted, values),
        "Absolute error": (error, errors),
        "Members' spread": (members.std(0, correction=0), errors),
    }
    reach = {name: half for name, half in zip("xyz", extent.tolist(), strict=True) if name != axis}
    across, up = reach
    for panel, (name, (pixels, style)) in zip(axes, panels.items(), strict=True):
        _image(panel, pixels, list(reach.values()), **style)
        panel.set(title=name, xlabel=across)
    axes[0].set_ylabel(up)
    for pair in (axes[:2], axes[2:]):
        figure.colorbar(pair[0].images[0], ax=pair, location="bottom", shrink=0.8, aspect=30)
    return figure


def slice_viewer(fit: LiveFit, axis: str = "z") -> Viewer:
    """Slices of the volume and of its fit, with sliders for the axis and the position."""
    return Viewer(
        lambda axis, position: draw_slice(fit.first, axis, position),
        {"axis": ["x", "y", "z"], "position": [i / 20 for i in range(-20, 21)]},
        defaults={"axis": axis, "position": 0.0},
        description="Slices of the fit",
        follows=fit,
    )


def accuracy_viewer(race: LiveFit, baseline: str) -> Viewer:
    """The race's `accuracy_table`, which is drawn again whenever a race ends."""

    def draw() -> Figure:
        figure, axes = canvas((8, 1.1))
        table = literal(accuracy_table(race.runs, baseline))
        axes.text(0, 1, table, va="top", family="monospace", color=INK, linespacing=1.5)
        return figure

    return Viewer(draw, {}, description="Accuracy at equal steps", follows=race)


def draw_poses(runs: Mapping[str, Run]) -> Figure:
    """Each run's fit in the plane y = 0, under the outlines of its first member's grids."""
    figure, axes = new_figure(1, len(runs), size=(8, 4), grid=False, squeeze=False, sharey=True)
    wide = 1.6 * plane("y", 0, PIXELS).flatten(0, 1)
    ticks = np.linspace(-1.6, 1.6, PIXELS)
    for panel, (name, run) in zip(axes[0], runs.items(), strict=True):
        fitted = run.predict(plane("y", 0, PIXELS).flatten(0, 1)).mean(0)
        _image(panel, fitted.clamp(min=0).sqrt(), [1, 1], vmin=0, vmax=1, cmap="Blues")
        model = run.training.model
        for affine in affines_of(model.turns[0], model.scales[0], model.shifts[0]).detach().cpu():
            farthest = (wide @ affine[:3] + affine[3]).abs().amax(1).view(PIXELS, -1)
            panel.contour(ticks, ticks, farthest, [1], colors=VERMILION, linewidths=0.8)
        panel.set(title=literal(f"{name}, step {run.step}"), xlabel="x", xlim=(-1.6, 1.6), ylim=(-1.6, 1.6))
    axes[0, 0].set_ylabel("z")
    return figure


def pose_viewer(fit: LiveFit) -> Viewer:
    return Viewer(lambda: draw_poses(fit.runs), {}, description="The grids' poses", follows=fit)


def _shade(axes: Any, rays: Tensor, depths: Mapping[str, Tensor]) -> None:
    """Colour by height and light by slope, from the distance to the surface along each ray."""
    pixels, rays = math.isqrt(len(rays)), rays.cpu()
    lamp = F.normalize(torch.tensor([0, 0, 0.6]) - rays[0, 3:], dim=0)
    for panel, (name, depth) in zip(axes, depths.items(), strict=True):
        hits = (rays[:, :3] + depth.cpu().nan_to_num(posinf=4)[:, None] * rays[:, 3:]).view(pixels, pixels, 3)
        along, across = torch.gradient(hits, dim=(0, 1))
        normals = F.normalize(torch.linalg.cross(across, along), dim=-1)
        light = 0.35 + 0.65 * (normals @ lamp).clamp(0, 1)
        colours = (
            colormaps["YlGnBu_r"]((0.55 + 0.35 * hits[..., 2]).numpy())[..., :3] * light[..., None].numpy()
        )
        met = depth.cpu().isfinite().view(pixels, pixels, 1)
        panel.imshow(np.where(met, colours, 1), origin="lower", interpolation="bilinear")
        panel.set_title(literal(name))
        panel.axis("off")


def draw_surface(run: Run, level: float, turn: float) -> Figure:
    volume = run.training.volume
    extent = extent_of(volume)
    rays = camera(PIXELS, turn, tilt=30, reach=0.95 * extent.norm().item())
    fields = {"Volume": volume, f"Fit at step {run.step}": lambda points: run.predict(points).mean(0)}
    depths = {name: surface_depths(rays, field, level, extent.tolist()) for name, field in fields.items()}
    title = f"The surface at level {level:g}"
    if hasattr(volume, "low"):
        title += f", which is {volume.low + level * (volume.high - volume.low):.4g} in the file"
    if not depths["Volume"].isfinite().any():
        title += ". No ray meets it: lower the level"
    figure, axes = new_figure(1, 2, size=(8, 4.3), grid=False, title=title)
    _shade(axes, rays, depths)
    return figure


def surface_viewer(fit: LiveFit) -> Viewer:
    """Where the volume and its fit pass a level, with z up. The level starts near the volume's mean."""
    volume = fit.first.training.volume
    mean = volume(unseen_points(volume)).mean().item()
    return Viewer(
        lambda level, turn: draw_surface(fit.first, level, turn),
        {"level": LEVELS, "turn": range(0, 360, 20)},
        defaults={"level": min(LEVELS, key=lambda level: abs(level - mean)), "turn": 20},
        description="The rendered surface",
        follows=fit,
    )
