"""Weights whose matrices have one shape, as one stack in which no matrix has more rows than columns."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_lip.weights.sharding import is_sharded, overwrite, whole
from lightning_lip.weights.weight import Weight

# Limits the copies that a stack needs.
_MAX_ENTRIES = 2**22


class Equals:
    """Each method takes a tensor for each weight: the weights, or their gradients. Shards are gathered."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights, self.gain = weights, weights[0].known_form.gain
        self._are_tall = [rows > columns for rows, columns in (weight.matrix_shape for weight in weights)]

    def stacked(self, tensors: Sequence[Tensor]) -> Tensor:
        """(L, m, n). It may be a view."""
        parts = [w.known_form.matrices(whole(tensor.detach())) for w, tensor in zip(self.weights, tensors, strict=True)]
        parts = [part.mT if is_tall else part for part, is_tall in zip(parts, self._are_tall, strict=True)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def by_weight(self, values: Tensor) -> Sequence[Tensor]:
        return values.split_with_sizes([weight.count for weight in self.weights])

    def overwrite(self, tensors: Sequence[Tensor], stack: Tensor) -> None:
        for weight, tensor, part, is_tall in zip(
            self.weights, tensors, self.by_weight(stack), self._are_tall, strict=True
        ):
            values = stack.new_empty(tensor.shape) if is_sharded(tensor) else tensor.data
            unfolded = weight.known_form.unfolded(values)
            unfolded.copy_((part.mT if is_tall else part).view(unfolded.shape))
            if is_sharded(tensor):
                overwrite(tensor, values)


def in_equals(weights: Sequence[Weight]) -> Iterator[Equals]:
    """In an order that is the same on every rank."""
    kinds: dict[object, list[Weight]] = {}
    for weight in weights:
        tensor = weight.tensor
        kind = tuple(sorted(weight.matrix_shape)), weight.known_form.gain, tensor.dtype, tensor.device
        kinds.setdefault(kind, []).append(weight)
    for group in kinds.values():
        size = max(_MAX_ENTRIES // max(weight.tensor.numel() for weight in group), 1)
        yield from (Equals(group[start : start + size]) for start in range(0, len(group), size))
