"""Certified accuracy against the radius, as a picture and as a W&B chart."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import wandb
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from matplotlib.figure import Figure
from torch import Tensor

from recipes.certified.model import RADII, share_above


def points(radii: Tensor, p: float) -> list[list[float]]:
    return [[radius, share_above(radii, radius)] for radius in np.linspace(0, 2 * RADII[p][-1], 101).tolist()]


def save_curves(curves: Mapping[str, Tensor], p: float, path: Path) -> None:
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot(*zip(*points(radii, p), strict=True))[0] for radii in curves.values()]
    for label in axes.legend(lines, curves).get_texts():
        label.set_parse_math(False)
    norm = "∞" if p == math.inf else f"{p:g}"
    axes.set(xlabel=f"radius in the {norm}-norm", ylabel="certified accuracy", xlim=(0, None), ylim=(0, 1))
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def log_curve(trainer: Trainer, radii: Tensor, p: float) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            table = wandb.Table(["radius", "certified accuracy"], points(radii, p))
            chart = wandb.plot.line(table, "radius", "certified accuracy", title="Certified accuracy")
            logger.experiment.log({"certified_accuracy": chart})
