"""The capstone's pictures: the model, the live fits, slices and the rendered surface."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.transforms import Affine2D
from torch import Tensor

from labkit.lessons.fitting import Field, Run, Training, psnr, take_turns
from labkit.measuring import device_label, format_bytes
from labkit.widgets.figures import BLUE, INK, MUTED, ORANGE, VERMILION, colours_of, literal, new_figure, show
from labkit.widgets.live import LivePlot, Progress, Steps
from labkit.widgets.viewer import Viewer

SLICE_PIXELS = 160


def show_model() -> None:
    figure, axes = new_figure(size=(9, 2.9), grid=False)
    axes.set(xlim=(-1.7, 10.3), ylim=(-1.85, 1.6), aspect="equal")
    axes.axis("off")
    for turn, shift, colour in ((9, 0.04, BLUE), (-7, -0.05, ORANGE)):
        pose = Affine2D().scale(1.2).rotate_deg(turn).translate(shift, 0) + axes.transData
        ticks = np.linspace(-1, 1, 7)
        for lines in ((np.stack([ticks, ticks]), [-1, 1]), ([-1, 1], np.stack([ticks, ticks]))):
            axes.plot(*lines, color=colour, linewidth=0.7, alpha=0.7, transform=pose)
    axes.add_patch(Rectangle((-1, -1), 2, 2, fill=False, edgecolor=INK, linewidth=1.5, zorder=3))
    axes.plot(0.25, 0.15, "o", color=VERMILION, zorder=4)
    axes.text(0, -1.7, "one point, several tilted grids", ha="center", color=INK, fontsize=9)
    arrow = {"arrowstyle": "->", "color": MUTED}
    for y, member in ((0.65, 0), (-0.65, 1)):
        for x, text in (
            (3.3, f"ops.encode\ngrids of member {member}"),
            (6.2, f"small MLP\nof member {member}"),
        ):
            box = {"boxstyle": "round,pad=0.5", "facecolor": "white", "edgecolor": BLUE}
            axes.text(x, y, text, ha="center", va="center", color=INK, fontsize=9, bbox=box)
        for start, end in (((1.45, y / 3), (2.25, y)), ((4.35, y), (5.4, y)), ((7.0, y), (8.5, y / 4))):
            axes.annotate("", end, start, arrowprops=arrow)
    axes.add_patch(Rectangle((2, -1.3), 5.3, 2.6, fill=False, edgecolor=MUTED, linestyle="--"))
    axes.text(4.65, -1.7, "the ensemble: one vmap", ha="center", color=INK, fontsize=9)
    axes.text(8.6, 0, "mean: the value\nat the point", va="center", color=INK, fontsize=9)
    show(figure, "The model")


class LiveFit(LivePlot):
    """Train what `start(**settings)` returns, a dict of named trainings, and plot them as they go.

    Each takes `steps` steps, or ends early once it has used `time_limit` seconds.
    """

    def __init__(
        self,
        start: Callable[..., Mapping[str, Training]],
        *,
        steps: int,
        time_limit: float,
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
    def model(self) -> Field:
        """The first training's model, as it stands."""
        return self.first.training.model

    def _train(self, **settings: Any) -> Steps:
        self.runs = {name: Run(training) for name, training in self._start_trainings(**settings).items()}
        yield Progress(0, "Compiling the kernels")
        for name, recorded in take_turns(self.runs, self._step_count, self._time_limit):
            done = [
                self._step_count if run.out_of_time else run.records[-1].step
                for run in self.runs.values()
                if run.records or run.out_of_time
            ]
            yield Progress(sum(done) / len(self.runs) / self._step_count, name, redraw=recorded)

    def _panels(self) -> Figure:
        title = device_label(self.first.device) if self.runs else None
        figure, axes = new_figure(2, 2, size=(9.5, 5.8), title=title, layout=None)
        figure.subplots_adjust(left=0.08, right=0.98, top=0.89, bottom=0.19, hspace=0.5, wspace=0.22)
        quality, loss, speed, memory = axes.flat
        lines, labels = [], []
        for name, colour in colours_of(self.runs).items():
            run = self.runs[name]
            if not run.records:
                continue
            step, seconds, losses, scores, _, rates, peaks = np.array(run.records).T
            style = {"color": colour, "marker": "o", "markersize": 4, "markevery": [-1]}
            lines += quality.plot(seconds, scores, **style)
            loss.plot(step, losses, **style)
            speed.plot(step, rates / 1e6, **style)
            memory.plot(step, peaks / 1e6, **style)
            ending = f" (time limit, step {step[-1]:.0f})" if run.out_of_time else ""
            labels.append(literal(f"{name}: {scores[-1]:.1f} dB in {seconds[-1]:.1f} s{ending}"))
        if self._goal is not None:
            quality.axhline(self._goal, color=MUTED, linestyle="--", linewidth=1)
        quality.set(title="PSNR on unseen points", xlabel="wall time of the steps (s)", ylabel="dB")
        quality.set_xlim(left=0)
        loss.set(title="Training loss", ylabel="mean squared error", yscale="log")
        speed.set(title="Throughput", ylabel="million points / s")
        memory.set(title="Peak memory of forward and backward", ylabel="MB")
        for panel in (loss, speed, memory):
            panel.set(xlabel="step", xlim=(0, 1.02 * self._step_count))
        for panel in (speed, memory):
            panel.set_ylim(0, 1.12 * panel.get_ylim()[1])
        if lines:
            figure.legend(lines, labels, loc="lower center", ncols=2, frameon=False, fontsize=9)
        return figure


def plane(axis: str, position: float, pixels: int) -> Tensor:
    """`(pixels, pixels, 3)` points with `axis` held at `position`. Columns follow the first other axis."""
    ticks = torch.linspace(-1, 1, pixels)
    coordinates = list(torch.meshgrid(ticks, ticks, indexing="xy"))
    coordinates.insert("xyz".index(axis), torch.full((pixels, pixels), float(position)))
    return torch.stack(coordinates, dim=-1)


def draw_slice(run: Run, axis: str, position: float) -> Figure:
    points = plane(axis, position, SLICE_PIXELS).flatten(0, 1)
    truth, members = run.training.volume(points), run.predict(points)
    fitted = members.mean(0)
    title = f"{axis} = {position:g}: {psnr(fitted, truth):.1f} dB in this slice"
    figure, axes = new_figure(1, 4, size=(10, 3.9), title=title, grid=False, sharey=True)
    error = (fitted - truth).abs()
    values = {"vmin": truth.min().item() - 0.01, "vmax": truth.max().item() + 0.01, "cmap": "viridis"}
    errors = {"vmin": 0, "vmax": max(error.nan_to_num().quantile(0.999).item(), 1e-6), "cmap": "magma"}
    panels: dict[str, tuple[Tensor, Mapping[str, Any]]] = {
        "Volume": (truth, values),
        "Fit": (fitted, values),
        "Absolute error": (error, errors),
        "Spread of the members": (members.std(0, correction=0), errors),
    }
    across, up = (name for name in "xyz" if name != axis)
    for panel, (name, (pixels, style)) in zip(axes, panels.items(), strict=True):
        panel.imshow(pixels.view(SLICE_PIXELS, -1).numpy(), origin="lower", extent=(-1, 1, -1, 1), **style)
        panel.set(title=name, xlabel=across, xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    axes[0].set_ylabel(up)
    for pair in (axes[:2], axes[2:]):
        figure.colorbar(pair[0].images[0], ax=pair, location="bottom", shrink=0.7, aspect=35)
    return figure


def slice_viewer(fit: LiveFit, axis: str = "z") -> Viewer:
    """Slices of the fit as it stands whenever a slider moves."""
    return Viewer(
        lambda axis, position: draw_slice(fit.first, axis, position),
        {"axis": ["x", "y", "z"], "position": [i / 20 for i in range(-20, 21)]},
        defaults={"axis": axis, "position": 0.0},
        description="Slices of the fit",
    )


def camera(pixels: int) -> Tensor:
    """`(pixels * pixels, 6)`: the origins and unit directions of parallel rays that look down at the cube."""
    forward = F.normalize(torch.tensor([-0.4, 1.0, -0.95]), dim=0)
    right = F.normalize(torch.linalg.cross(forward, torch.tensor([0.0, 0, 1])), dim=0)
    up = torch.linalg.cross(right, forward)
    across, along, _ = (1.7 * plane("z", 0, pixels)).flatten(0, 1).split(1, dim=1)
    origins = across * right + along * up - 2 * forward
    return torch.cat([origins, forward.expand_as(origins)], dim=1)


def _shade(rays: Tensor, depths: Tensor) -> np.ndarray:
    """Colour by height and light by slope, from the distance to the surface along each ray."""
    pixels = round(len(rays) ** 0.5)
    hits = (rays[:, :3] + depths.nan_to_num(posinf=4)[:, None] * rays[:, 3:]).view(pixels, pixels, 3)
    along, across = torch.gradient(hits, dim=(0, 1))
    normals = F.normalize(torch.linalg.cross(across, along), dim=-1)
    light = 0.45 + 0.55 * (normals @ F.normalize(torch.tensor([0.5, -0.4, 0.8]), dim=0)).clamp(0, 1)
    colours = colormaps["YlGnBu_r"](((hits[..., 2] + 1) / 1.3).numpy())[..., :3] * light[..., None].numpy()
    return np.where(depths.isfinite().view(pixels, pixels, 1).numpy(), colours, 1)


def show_render(rays: Tensor, depths: Mapping[str, Tensor], peak: int, budget: float) -> None:
    columns = len(depths) + 1
    figure, axes = new_figure(
        1, columns, size=(10, 4), grid=False, width_ratios=[*[3] * len(depths), 1.3],
        title=f"{len(rays):,} rays, {device_label(rays.device)}",
    )  # fmt: skip
    for panel, (name, depth) in zip(axes, depths.items(), strict=False):
        panel.imshow(_shade(rays.cpu(), depth.cpu()), origin="lower")
        panel.set_title(literal(name))
        panel.axis("off")
    bar = axes[-1].bar("measured peak", peak / 1e6, color=BLUE, width=0.6)
    axes[-1].bar_label(bar, [format_bytes(peak)], fontsize=9)
    axes[-1].axhline(budget / 1e6, color=INK, linestyle="--", linewidth=1)
    axes[-1].text(0, 1.01 * budget / 1e6, "budget", ha="center", va="bottom", color=INK, fontsize=9)
    axes[-1].set(title="Memory", ylabel="MB", xlim=(-0.6, 0.6), ylim=(0, 1.15e-6 * max(peak, budget)))
    show(figure, "The rendered surface")
