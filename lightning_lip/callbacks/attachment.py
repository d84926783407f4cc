"""A constraint's hold on one run."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer

from lightning_lip.callbacks.shared_gradients import SharedGradients
from lightning_lip.internals import of_torch
from lightning_lip.spectrum.ranks import Ranks
from lightning_lip.weights.batch import in_batches
from lightning_lip.weights.sharding import is_sharded, local
from lightning_lip.weights.weight import Weight


def _trained_parameters(trainer: Trainer) -> list[int]:
    return [id(p) for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]]


class Attachment:
    """What ties a constraint to one run's model and optimizers. It is never pickled."""

    def __init__(self, weights: Sequence[Weight] = (), trainer: Trainer | None = None) -> None:
        self.weights = list(weights)
        self.ranks = Ranks.of(trainer) if trainer else Ranks()
        self.is_fitting = trainer is not None and trainer.state.fn == "fit"
        self.by_parameter = {id(weight.tensor): weight for weight in weights}
        self.kernels: list[Weight] = []  # The weights that are measured as convolution operators.
        self.guarded: list[Optimizer] = []
        self.prepared: dict[Optimizer, tuple[Weight, ...]] = {}
        self.shared = SharedGradients()
        self._trained = _trained_parameters(trainer) if trainer else []
        self.reported: set[str] = set()
        self.has_started_training = self.is_in_batch = False
        self.undo = ExitStack()
        # Each optimizer steps the same weights nearly every time.
        self.batches = lru_cache(maxsize=16)(in_batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return Attachment, ()

    def has_other_parameters(self, trainer: Trainer) -> bool:
        """Whether the optimizers have gained or lost any since the last call."""
        before, self._trained = self._trained, _trained_parameters(trainer)
        return before != self._trained

    def watch_shared(self, optimizer: Optimizer) -> None:
        """Note the weights that it shares with an optimizer that is already guarded."""
        others = {id(p) for other in self.guarded if other is not optimizer for p in self.parameters_of(other)}
        for identity in others.intersection(map(id, self.parameters_of(optimizer))):
            self.shared.watch(self.by_parameter[identity], self.undo)

    def parameters_of(self, optimizer: Optimizer) -> list[torch.Tensor]:
        return [p for group in optimizer.param_groups for p in group["params"] if id(p) in self.by_parameter]

    def stepped_by(self, optimizer: Optimizer) -> tuple[Weight, ...]:
        """Only these may be touched: another network's weights can be part of a live graph."""
        # `torch.distributed.checkpoint` makes an optimizer's state by a step at rate 0, while it loads or saves.
        if not self.is_in_batch and all(group.get("lr") == 0 for group in optimizer.param_groups):
            return ()
        stepped = {id(p): None for p in self.parameters_of(optimizer) if p.grad is not None}
        return tuple(self.by_parameter[identity] for identity in stepped)

    def edit_count(self, optimizer: Optimizer) -> int | None:
        parameters = self.parameters_of(optimizer)
        if not parameters or any(map(nn.parameter.is_lazy, parameters)):
            return None
        return of_torch.edit_count(parameters)

    @torch.no_grad()
    def largest_entries(self, weights: Sequence[Weight]) -> dict[str, float]:
        """Each weight's largest absolute value, which is infinite if it holds NaN."""
        parts = {weight.name: local(weight.tensor) for weight in weights if not weight.is_lazy}
        values: Sequence[float] = [
            torch.stack(part.aminmax()).abs().max().nan_to_num(math.inf, math.inf).item() if part.numel() else 0.0
            for part in parts.values()
        ]
        if shards := [weight.tensor for weight in weights if is_sharded(weight.tensor)]:
            values = self.ranks.largest(values, shards[0].device)
        return dict(zip(parts, values, strict=True))

    def non_finite(self) -> list[str]:
        return [name for name, value in self.largest_entries(self.weights).items() if value == math.inf]
