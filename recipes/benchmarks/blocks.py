"""Blocks from the literature that are 1-Lipschitz by construction, with random weights."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# From the width, and whether it is convolutional.
Block = Callable[[int, bool], nn.Module]


def _weight(outputs: int, inputs: int, is_convolution: bool) -> nn.Parameter:
    shape = (outputs, inputs, 3, 3) if is_convolution else (outputs, inputs)
    return nn.Parameter(torch.randn(shape) / math.sqrt(math.prod(shape[1:])))


def _apply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias) if weight.ndim == 2 else F.conv2d(x, weight, bias, padding=1)


def _apply_transposed(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight if weight.ndim == 2 else F.conv_transpose2d(x, weight, padding=1)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


def _gram_row_sums(weight: Tensor) -> Tensor:
    """Of |WWᵀ|, for each output channel."""
    gram = weight @ weight.T if weight.ndim == 2 else F.conv2d(weight, weight, padding=2)
    return gram.abs().flatten(1).sum(dim=1)


def _orthonormal_columns(matrices: Tensor) -> Tensor:
    """The Cayley transform of each tall matrix."""
    top, rest = matrices.tensor_split([matrices.shape[-1]], dim=-2)
    identity, skew = torch.eye(top.shape[-1], device=top.device), top - top.mH + rest.mH @ rest
    inverse = torch.linalg.inv(identity + skew)
    return torch.cat([inverse @ (identity - skew), -2 * rest @ inverse], dim=-2)


def _by_frequency(weight: Tensor, like: Tensor) -> Tensor:
    """A matrix, or a kernel's matrix at each frequency of the image."""
    return weight if weight.ndim == 2 else torch.fft.rfft2(weight, like.shape[2:]).permute(2, 3, 0, 1)


def _multiply(matrices: Tensor, x: Tensor) -> Tensor:
    if x.ndim == 2:
        return x @ matrices.T
    product = matrices @ torch.fft.rfft2(x).permute(2, 3, 1, 0)
    result: Tensor = torch.fft.irfft2(product.permute(3, 2, 0, 1), x.shape[2:])
    return result


def max_min(x: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=1)
    return torch.cat([torch.maximum(a, b), torch.minimum(a, b)], dim=1)


class _Block(nn.Module):
    def __init__(self, width: int, is_convolution: bool, rows: int = 1) -> None:
        super().__init__()
        self.weight, self.bias = _weight(rows * width, width, is_convolution), nn.Parameter(torch.randn(width) / 10)


class AOL(_Block):
    """Prach and Lampert, 2022."""

    def forward(self, x: Tensor) -> Tensor:
        scale = _gram_row_sums(self.weight.transpose(0, 1)).rsqrt()
        return max_min(_apply(x, self.weight * _by_channel(scale, x), self.bias))


class Cayley(_Block):
    """Trockman and Kolter, 2021."""

    def forward(self, x: Tensor) -> Tensor:
        return max_min(_multiply(_orthonormal_columns(_by_frequency(self.weight, x)), x) + _by_channel(self.bias, x))


class SLL(_Block):
    """Araujo et al., 2023."""

    def forward(self, x: Tensor) -> Tensor:
        hidden = _apply(x, self.weight, self.bias).relu() / _by_channel(_gram_row_sums(self.weight), x)
        return x - 2 * _apply_transposed(hidden, self.weight)


class CPL(_Block):
    """Meunier et al., 2022. A kernel's norm is that of the circular convolution on a larger image."""

    def forward(self, x: Tensor) -> Tensor:
        larger = torch.empty(1, 1, *(side + 1 for side in x.shape[2:]))
        norm: Tensor = torch.linalg.matrix_norm(_by_frequency(self.weight, larger), 2).max()
        return x - 2 * _apply_transposed(_apply(x, self.weight, self.bias).relu(), self.weight) / norm.square()


class Sandwich(_Block):
    """Wang and Manchester, 2023."""

    def __init__(self, width: int, is_convolution: bool) -> None:
        super().__init__(width, is_convolution, rows=2)
        self.log_scale = nn.Parameter(torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        a, b = _orthonormal_columns(_by_frequency(self.weight, x)).mH.chunk(2, dim=-1)
        scale = _by_channel(self.log_scale.exp(), x)
        hidden = (math.sqrt(2) * _multiply(b, x) / scale + _by_channel(self.bias, x)).relu()
        return math.sqrt(2) * _multiply(a.mH, hidden * scale)


BLOCKS: dict[str, Block] = {each.__name__: each for each in (AOL, Cayley, SLL, CPL, Sandwich)}
