"""The ranks that hold the same model."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lip.spectrum.ranks import Ranks
from lightning_lip.weights.sharding import is_sharded

# Above the rounding by which two kinds of device may differ in a norm.
_TOLERANCE = 1e-6


def _size(tensors: Iterable[Tensor]) -> float:
    dense = (tensor.detach().to_dense() for tensor in tensors)
    total = sum(torch.linalg.vector_norm(tensor).item() for tensor in dense)
    return total if math.isfinite(total) else math.inf


class Replicas:
    """Ranks that a trainer has named."""

    def __init__(self, ranks: Ranks = Ranks()) -> None:  # noqa: B008
        self._ranks = ranks

    @property
    def ranks(self) -> Ranks:
        return self._ranks if dist.is_initialized() else Ranks()

    def compare(self, parameters: Sequence[Tensor], *, with_gradients: bool) -> None:
        """Learn what these parameters show of the other ranks."""


class MeasuredReplicas(Replicas):
    """A plain loop may wrap its model in DDP after `attach`, or train another model on each rank.

    So the group's ranks count as replicas if they hold the same weights and, at the first step, the same gradients.
    """

    def __init__(self, group: Any) -> None:
        super().__init__()
        self._group = group
        self._is_settled = False

    def compare(self, parameters: Sequence[Tensor], *, with_gradients: bool) -> None:
        if self._is_settled or not parameters or not (ranks := Ranks.of_group(self._group)).are_many:
            return
        whole = [p for p in parameters if not (is_sharded(p) or torch.nn.parameter.is_lazy(p))]
        sizes = [_size(whole), _size(p.grad for p in whole if with_gradients and p.grad is not None)]
        extremes = ranks.largest([*sizes, *(-size for size in sizes)], parameters[0].device)
        pairs = zip(extremes[:2], extremes[2:], strict=True)
        are_equal = all(math.isclose(highest, -lowest, rel_tol=_TOLERANCE) for highest, lowest in pairs)
        self._ranks = ranks if are_equal else Ranks()
        # Zero gradients, and those of a step that a GradScaler will skip, are equal on any ranks.
        self._is_settled = with_gradients and (not whole or 0 < extremes[1] < math.inf)
