"""Pictures for lesson 9."""

import torch
from torch import Tensor

from labkit.lessons.fog import SIZE
from labkit.widgets.figures import BLUE, GREY, INK, ORANGE, new_figure, show


def draw_ray() -> None:
    """One ray through eight samples: their densities, the light that is left, and what each adds."""
    density = torch.tensor([0.05, 0.1, 0.6, 0.1, 0.05, 1.2, 0.6, 0.6])
    light = torch.exp(-torch.cat([torch.zeros(1), density]).cumsum(0))
    steps = torch.arange(len(density))
    figure, (top, bottom) = new_figure(2, size=(7, 3.2), sharex=True, height_ratios=[1, 2])
    top.bar(steps, density, width=0.9, color=GREY)
    top.set_ylabel("density")
    bottom.plot(torch.arange(len(light)) - 0.5, light, color=BLUE, marker="o", label="light that is left")
    bottom.bar(steps, -light.diff(), width=0.9, color=ORANGE, label="weight of the sample's glow")
    bottom.set(xlabel="step k, away from the eye", ylabel="share of the light", xticks=steps)
    bottom.legend(frameon=False, labelcolor=INK)
    show(figure, "A ray loses light at each sample, and sees each in proportion to the loss")


def draw_fits(true_density: Tensor, densities: Tensor, glow: Tensor) -> None:
    """The light that each cell gives out: the truth, the models' mean, and how far they disagree."""
    truth, fits = ((1 - torch.exp(-density)) * glow for density in (true_density, densities))
    figure, panels = new_figure(1, 3, size=(7.4, 3.3), grid=False, title="Light given out by each cell")
    pictures = {"truth": truth, f"mean of {len(fits)} models": fits.mean(0), "their spread": fits.std(0)}
    for axes, (title, values) in zip(panels, pictures.items(), strict=True):
        top = None if title == "their spread" else float(truth.max())
        image = axes.imshow(values.detach().reshape(SIZE, SIZE), vmin=0, vmax=top, cmap="magma")
        axes.set(title=title, xticks=[], yticks=[])
        figure.colorbar(image, ax=axes, location="bottom", pad=0.03)
    show(figure, "The true fog, the ensemble's mean and its spread")
