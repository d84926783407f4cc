"""A batch of contiguous weights on the CPU, where making the views for a product can cost as much as the product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lip.functional.matrices import Matrices


def memory_of(tensors: Sequence[Tensor]) -> list[object]:
    """Equal for as long as views of the tensors show their values."""
    return [(tensor.data_ptr(), tensor.stride()) for tensor in tensors]


class Views:
    """Kept from step to step. Each weight has its outputs on axis 0. Passes alternate in direction, for the cache."""

    def __init__(self, tensors: Sequence[Tensor], matrices: Matrices, probe: Tensor) -> None:
        self.memory, self.matrices, shapes = memory_of(tensors), matrices, matrices.layout.shapes
        values = [tensor.detach() for tensor in tensors]
        self._flat = [value.view(-1) for value in values]
        self._sketches = probe.new_zeros(len(tensors), matrices.layout.columns)
        self._products = [
            (value.view(m, n).mT, probe[:m], out[:n])
            for value, out, (m, n) in zip(values, self._sketches, shapes, strict=True)
        ]
        self._inner = probe.new_zeros(len(tensors))
        self._inner_parts = self._inner.unbind()

    def sketches(self) -> Tensor:
        for matrix, probe, out in reversed(self._products):
            torch.mv(matrix, probe, out=out)
        return self._sketches

    def inner_products(self, others: Sequence[Tensor]) -> Tensor:
        for flat, other, out in zip(self._flat, others, self._inner_parts, strict=True):
            torch.dot(flat, other.view(-1), out=out)
        return self._inner.clone()

    def add_outer_(self, others: Sequence[Tensor], u: Tensor, v: Tensor, amounts: Tensor, factors: Tensor) -> None:
        """In one pass over each, since the host may read the numbers."""
        rows, columns = u.shape[1], v.shape[1]
        operands = others, self.matrices.layout.shapes, u.unbind(), v.unbind(), amounts.tolist(), factors.tolist()
        for other, (m, n), left, right, amount, factor in reversed(list(zip(*operands, strict=True))):
            matrix = other if other.ndim == 2 else other.view(m, n)
            left, right = left if m == rows else left[:m], right if n == columns else right[:n]
            matrix.addr_(left, right, beta=factor, alpha=amount * factor)
