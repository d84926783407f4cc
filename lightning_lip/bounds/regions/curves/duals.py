"""A function's value and slope together, each enclosed on many cells at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_lip.bounds.regions.curves.intervals import Interval
from lightning_lip.bounds.regions.curves.series import Series


@dataclass
class Cells:
    """What all the numbers of one evaluation share.

    Attributes:
        side: For cells so small that they hold one switch: −1 before it, 0 on it, or 1 after it.
        phase: On a tail, where t lies within the period of the first sine.
        frequency: That sine's.
        may_jump: The cells in which a comparison may go either way.
    """

    side: int | None = None
    phase: Interval | None = None
    frequency: Tensor | None = None
    may_jump: Tensor = field(default_factory=lambda: torch.tensor(False))


@dataclass(frozen=True)
class Dual:
    value: Series
    slope: Series
    cells: Cells

    def lifted(self, other: "Dual | Tensor | float") -> "Dual":
        if isinstance(other, Dual):
            return other
        return Dual(self.value.constant(Interval.of(other)), self.value.of([]), self.cells)

    def _chained(self, value: Series, slope: Series) -> "Dual":
        return Dual(value, slope * self.slope, self.cells)

    def __add__(self, other: "Dual | float") -> "Dual":
        other = self.lifted(other)
        return Dual(self.value + other.value, self.slope + other.slope, self.cells)

    def __neg__(self) -> "Dual":
        return Dual(-self.value, -self.slope, self.cells)

    def __sub__(self, other: "Dual | float") -> "Dual":
        return self + -other

    def __mul__(self, other: "Dual | float") -> "Dual":
        if other is self:
            return self**2
        other = self.lifted(other)
        return Dual(self.value * other.value, self.slope * other.value + self.value * other.slope, self.cells)

    def __pow__(self, exponent: float) -> "Dual":
        if exponent in (0, 1):
            return self if exponent else self.lifted(1.0)
        lower = self.value if exponent == 2 else self.value ** (exponent - 1)
        return self._chained(self.value**exponent, lower * self.lifted(exponent).value)

    def exp(self) -> "Dual":
        value = self.value.exp()
        return self._chained(value, value)

    def log(self) -> "Dual":
        return self._chained(self.value.log(), self.value**-1)

    def sigmoid(self) -> "Dual":
        return self._chained(*self.value.saturated(torch.sigmoid, lambda u: u.sigmoid() * (-u).sigmoid()))

    def erf(self) -> "Dual":
        return self._chained(*self.value.saturated(torch.erf, lambda u: 2 / math.sqrt(math.pi) * (-u * u).exp()))

    def softplus(self) -> "Dual":
        """The value is in a form that cannot overflow, and whose kink the slope must not see."""
        value = self.switched(self, 0.0) + ((-self.switched(self, -self)).exp() + 1).log()
        return self._chained(value.value, self.sigmoid().value)

    def inverse_function(self, function: Callable[[Tensor], Tensor], exponent: float) -> "Dual":
        """One whose slope is (1 + u²) to that power."""
        return self._chained(self.value.constant(self.value.span().through(function)), (self**2 + 1).value ** exponent)

    def sin(self) -> "Dual":
        angle, cells = self.value.span(), self.cells
        if cells.phase is not None and (line := self.value.line()):
            cells.frequency = line[0] if cells.frequency is None else cells.frequency
            turns = (line[0] / cells.frequency).nan_to_num(0.5, 0.5, 0.5)
            angle = (Interval.of(turns) * cells.phase + line[1]).where(turns == turns.round(), angle)
        sine, cosine = (self.value.constant((angle + Interval.of(shift)).sine()) for shift in (0, math.pi / 2))
        return self._chained(sine, cosine)

    def _signs(self) -> Interval:
        """The least and the greatest sign in each cell."""
        span = self.value.factored()[1]
        signs = Interval(span.low.sign(), span.high.sign())
        if self.cells.side is None:
            return signs
        slope = self.slope.span()
        is_monotone = (slope.low >= 0) ^ (slope.high <= 0)
        forced = Interval.of(self.cells.side * (slope.low + slope.high).sign())
        return forced.where(is_monotone & (signs.low != signs.high), signs)

    def either(self, other: "Dual", is_this: Tensor, is_other: Tensor) -> "Dual":
        value, slope = (
            self.value.either(other.value, is_this, is_other),
            self.slope.either(other.slope, is_this, is_other),
        )
        return Dual(value, slope, self.cells)

    def switched(self, above: "Dual | float", below: "Dual | float") -> "Dual":
        """One where this is positive and the other where it is negative. The two must be equal where it is 0."""
        signs = self._signs()
        # On the switch itself a slope means nothing, and the cells beside it give both.
        return self.lifted(above).either(self.lifted(below), signs.low >= 0, signs.high <= 0)

    def compared(self, comparison: Callable[[Tensor, float], Tensor]) -> "Dual":
        """With 0. The result is 0 or 1."""
        signs = self._signs()
        self.cells.may_jump = self.cells.may_jump | (signs.low != signs.high)
        return self.lifted(comparison(signs.low, 0).double())

    def chooses(self, first: "Dual | float", second: "Dual | float") -> "Dual":
        is_true = self.value.span().low > 0.5
        return self.lifted(first).either(self.lifted(second), is_true, ~is_true)
