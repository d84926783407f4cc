"""What a rule is given, and what it returns."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_lip.functional.convolution import Size


class NoBoundError(Exception):
    """Says why an operation has no known Lipschitz constant."""


@dataclass(frozen=True)
class Signal:
    """A tensor that depends on the network's input.

    Attributes:
        bound: When the input moves by d, the tensor moves by at most bound · d.
        constant: The Lipschitz constant of the operation that made it.
        shape: The tensor's shape. The walk fills it in.
        ellipsoid: For p = 2, a matrix S ⪯ I such that each row of the move is bound · √S · w, where the w of
            all rows together have a norm of at most d. None stands for I.
        unpadded: If a padding made the tensor: what it padded, the amounts as `F.pad` takes them, and the mode.
    """

    bound: float
    constant: float = 1.0
    shape: Size = ()
    ellipsoid: Tensor | None = None
    unpadded: "tuple[Signal, Size, str] | None" = None

    def times(self, constant: float, ellipsoid: Tensor | None = None) -> "Signal":
        return Signal(self.bound * constant if constant else 0.0, constant, ellipsoid=ellipsoid)

    def without_ellipsoid(self) -> "Signal":
        return replace(self, ellipsoid=None)


def combined(parts: Iterable[Signal], p: float) -> Signal:
    """Parts that fill different places of one tensor. With p = 1, also parts that are added."""
    parts = list(parts)
    bounds = [part.bound for part in parts]
    total = sum(bounds) if p == 1 else math.hypot(*bounds) if p == 2 else max(bounds)
    return replace(parts[0], unpadded=None) if len(parts) == 1 else Signal(total, max(part.constant for part in parts))


@dataclass(frozen=True)
class Call:
    """One operation. Each argument is a constant, or a Signal. Tensors are on the CPU, wherever the model is.

    Attributes:
        arguments: By their names in the operation's schema, with `input` for `self`.
        signals: The Signals among them, in order.
        shape: The shape of the first result.
        dtype: Its type.
        p: The norm.
        run: Runs the operation with the given float64 tensors in place of the Signals.
    """

    arguments: Mapping[str, Any]
    signals: list[Signal]
    shape: Size
    dtype: torch.dtype
    p: float
    run: Callable[..., Tensor]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def input(self) -> Signal:
        """The first argument, for rules under which no other may depend on the network's input."""
        first: object = next(iter(self.arguments.values()))
        if len(self.signals) > 1 or first is not self.signals[0]:
            raise NoBoundError("its parameters depend on the input")
        return self.signals[0]

    def scaled_output(self, scale: Tensor) -> "Call":
        """A linear layer or a convolution, with each output channel multiplied by its own factor."""
        weight = self["weight"].double()
        if self.arguments.get("transposed"):
            grouped = weight.unflatten(0, (self["groups"], -1))
            weight = (grouped * scale.view(self["groups"], 1, -1, *[1] * (weight.ndim - 2))).flatten(0, 1)
        else:
            weight = weight * scale.view(-1, *[1] * (weight.ndim - 1))
        return replace(self, arguments={**self.arguments, "weight": weight})

    def broadcast(self, signal: Signal) -> Signal:
        """The signal, repeated to fill the result."""
        copies = math.prod(self.shape) / max(math.prod(signal.shape), 1)
        return signal.times(math.pow(copies, 1 / self.p), signal.ellipsoid if signal.shape == self.shape else None)


# An operation with several results gives a tuple, with None for a result that has no bound.
Rule = Callable[[Call], Signal | tuple[Signal | None, ...]]
