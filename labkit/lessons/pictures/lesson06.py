"""The picture for lesson 6: two ways to lose accuracy in 16 bits."""

import torch

from labkit.widgets.figures import colour_of, new_figure, show


def accuracy_traps(cells: int = 512, terms: int = 4096) -> None:
    figure, (positions, sums) = new_figure(1, 2, size=(8, 3))
    wanted = torch.linspace(400, 406, 600)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        name = str(dtype).removeprefix("torch.")
        read = (wanted / (cells - 1)).to(dtype).float() * (cells - 1)
        positions.plot(wanted, read, color=colour_of(name), label=name)
        total, totals = torch.zeros((), dtype=dtype), []
        for _ in range(terms):
            total += 1
            totals.append(total.item())
        sums.plot(range(1, terms + 1), totals, color=colour_of(name))
    positions.set(title=f"Rounded coordinates, {cells} cells", xlabel="cell asked for", ylabel="cell read")
    sums.set(title="A running sum of ones", xlabel="terms added", ylabel="sum")
    positions.legend(frameon=False)
    show(figure, "Rounded coordinates and stalled sums")
