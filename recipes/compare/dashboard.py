"""The README's picture: what the monitor shows of a critic under a gradient penalty."""

import io
from collections.abc import Iterator

from matplotlib.figure import Figure
from matplotlib.image import imread

from lightning_lip import LipschitzMonitor
from lightning_lip.reporting import plots
from recipes.compare.runs import Options, fit, set_up
from recipes.wgan.data import Digits
from recipes.wgan.model import WGAN


def _curves(monitor: LipschitzMonitor) -> Figure:
    """W&B draws these itself."""
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for name, sigmas in monitor.history.sigmas.items():
        axes.plot(monitor.history.steps, sigmas, label=name)
    axes.set(xlabel="step", ylabel="σ₁ (estimate)")
    axes.legend(fontsize=8)
    return figure


def panels(options: Options) -> Iterator[list[str]]:
    cli = fit(set_up(WGAN, Digits, "gradient_penalty", 0, *options.overrides))
    monitor = next(each for each in cli.trainer.callbacks if isinstance(each, LipschitzMonitor))
    figures = {
        "lipschitz/sigma": _curves(monitor),
        "lipschitz/heat_map": plots.heat_map(monitor.history),
        "lipschitz/bounds": plots.bounds(monitor.history),
        "lipschitz/singular_values": plots.singular_values(cli.model.critic[:-1]),
    }
    sheet = Figure(figsize=(11, 6), layout="constrained")
    for axes, (key, figure) in zip(sheet.subplots(2, 2).flat, figures.items(), strict=True):
        figure.set_size_inches(6, 3)
        figure.savefig(picture := io.BytesIO(), dpi=150)
        picture.seek(0)
        axes.imshow(imread(picture))
        axes.set_title(key, loc="left", fontweight="bold")
        axes.set_axis_off()
    sheet.savefig(options.directory / "dashboard.png", dpi=100)
    yield ["Step", "Lower bound", "Upper bound"]
    yield from ([f"{value:.4g}" for value in row] for row in monitor.history.bounds)
