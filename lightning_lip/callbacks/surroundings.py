"""What the monitor learns from the run's constraints and penalties."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_lip.callbacks.clipping import WeightClipping
from lightning_lip.callbacks.selecting import SelectingCallback
from lightning_lip.internals import of_lightning
from lightning_lip.penalties.gradient import GradientPenalty
from lightning_lip.penalties.hooks import penalties_of
from lightning_lip.penalties.mixin import LipschitzMixin
from lightning_lip.penalties.penalty import Penalty


def _penalties(module: LightningModule) -> list[Penalty]:
    return list(penalties_of(module).by_name.values()) if isinstance(module, LipschitzMixin) else []


def settings(trainer: Trainer, module: LightningModule) -> dict[str, Any]:
    """By class name, which is numbered from the second of a kind on."""
    callbacks = [callback for callback in of_lightning.callbacks(trainer) if isinstance(callback, SelectingCallback)]
    parts: list[SelectingCallback | Penalty] = [*callbacks, *_penalties(module)]
    found = {}
    for index, part in enumerate(parts):
        earlier = sum(type(other) is type(part) for other in parts[:index])
        found[type(part).__name__ + (f"_{earlier + 1}" if earlier else "")] = part._settings()
    return found


def clipped_share(trainer: Trainer) -> float | None:
    """The share of clipped parameters that lie at ±value. Of sharded ones, this rank's part counts."""
    counts = [
        callback._count_clipped()
        for callback in of_lightning.callbacks(trainer)
        if isinstance(callback, WeightClipping)
    ]
    total = sum(size for _, size in counts)
    return sum(clipped for clipped, _ in counts) / total if total else None


def gradient_norms(module: LightningModule) -> dict[str, Tensor]:
    penalties = [penalty for penalty in _penalties(module) if isinstance(penalty, GradientPenalty)]
    return {each.name: torch.cat([n.cpu() for n in each._recent_norms]) for each in penalties if each._recent_norms}
