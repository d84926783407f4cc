"""The range of a curve's slope over all the reals: two tails, and between them cells that are split until tight."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lip.bounds.regions.curves.curve import Curve
from lightning_lip.bounds.regions.curves.duals import Cells, Dual
from lightning_lip.bounds.regions.curves.intervals import Interval
from lightning_lip.bounds.regions.curves.series import CONSTANT, LINEAR, Series
from lightning_lip.bounds.rules.activations import Slopes

_MAX_CELLS, _MAX_PIECES, _MAX_ROUNDS = 2**16, 32, 48
# A cell this narrow, relative to its place, is taken to hold one switch.
_NARROWEST, _ROUNDING = 2.0**-40, 1e-13
# Near 0 a place counts as 1, or as this little where the curve may jump, until rounding makes the cells multiply.
_LEAST_PLACE, _FEW_CELLS = 2.0**-100, 2**12
_TAIL_STARTS = [8.0**power for power in range(1, 11)]
_MEMBERS_AT_ONCE = 2**10
_COARSE_PHASES, _FINE_PHASES = 16, 2**15
# Relative to the steepest slope, for that end of the range and for the other.
_TOLERANCE, _LOOSE_TOLERANCE = 1e-5, 1e-3
_ANY: Slopes = (-math.inf, math.inf)


class _Cells(NamedTuple):
    low: Tensor
    high: Tensor
    members: Tensor

    def only(self, mask: Tensor) -> "_Cells":
        return _Cells(*(each[mask] for each in self))

    def split(self, pieces: int) -> "_Cells":
        edges = torch.lerp(self.low[:, None], self.high[:, None], torch.linspace(0, 1, pieces + 1, dtype=torch.float64))
        return _Cells(edges[:, :-1].flatten(), edges[:, 1:].flatten(), self.members.repeat_interleave(pieces))


def _slopes(result: Dual, count: int) -> Interval:
    span = Interval.of(*_ANY).where(result.cells.may_jump, result.slope.span())
    return Interval(span.low.expand(count), span.high.expand(count))


def _on(curve: Curve, cells: _Cells, side: int | None = None) -> Dual:
    return curve.on(Series({CONSTANT: Interval(cells.low, cells.high)}, 1.0), cells.members, Cells(side))


def _hull(*ranges: Slopes) -> Slopes:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _range(slopes: Interval) -> Slopes:
    return (float(slopes.low.min()), float(slopes.high.max())) if slopes.low.numel() else _ANY[::-1]


def _with_tolerance(slopes: Slopes) -> Slopes:
    low, high = slopes
    size = max(high, -low, 0.0)
    below, above = (size * (_TOLERANCE if end > 0.9 * size else _LOOSE_TOLERANCE) for end in (-low, high))
    return low - below, high + above


def _seen(curve: Curve, cells: _Cells) -> Slopes:
    """Slopes that the curve does reach. They only tell which cells are worth splitting."""
    middle = (cells.low + cells.high) / 2
    slopes = _slopes(_on(curve, _Cells(middle, middle, cells.members)), len(middle))
    return float(slopes.high.min()), float(slopes.low.max())


def _tails(curve: Curve, start: float, phases: int) -> Slopes:
    edges, count = torch.linspace(0, math.tau, phases + 1, dtype=torch.float64), len(curve.members)
    phase, members = (
        Interval(edges[:-1].repeat(count), edges[1:].repeat(count)),
        torch.arange(count).repeat_interleave(phases),
    )
    results = (
        curve.on(Series({LINEAR: Interval.of(sign)}, start), members, Cells(phase=phase)) for sign in (-1.0, 1.0)
    )
    return _hull(*(_range(_slopes(result, len(members))) for result in results))


def _first_cells(curve: Curve, end: float) -> _Cells:
    edges, count = 2.0 ** torch.arange(-3, math.log2(end) + 0.5, dtype=torch.float64), len(curve.members)
    edges = torch.cat([-edges.flip(0), edges.new_zeros(1), edges])
    return _Cells(
        edges[:-1].repeat(count), edges[1:].repeat(count), torch.arange(count).repeat_interleave(len(edges) - 1)
    )


def _tail_start(curve: Curve) -> float | None:
    """The first that is as good as any later one."""
    found: dict[float, Slopes] = {}
    enough = _with_tolerance(_seen(curve, _first_cells(curve, _TAIL_STARTS[0])))
    for start in _TAIL_STARTS:
        found[start] = last = _tails(curve, start, _COARSE_PHASES if curve.has_waves else 1)
        if _hull(last, enough) == enough:
            break
    enough = _with_tolerance(_hull(last, enough))
    return (
        None if math.isinf(last[1] - last[0]) else next(each for each in found if _hull(found[each], enough) == enough)
    )


def _across_switches(curve: Curve, cells: _Cells) -> Slopes:
    """The slopes on both sides of each, provided that the values there and on the switch agree."""
    results = [_on(curve, cells, side) for side in (-1, 0, 1)]
    low, high = _hull(*(_range(_slopes(result, len(cells.low))) for result in results[::2]))
    values = [result.value.span() for result in results]
    jump = values[0].low.maximum(values[1].low).maximum(values[2].low)
    jump = jump - values[0].high.minimum(values[1].high).minimum(values[2].high)
    allowed = max(high, -low) * (cells.high - cells.low) + _ROUNDING * abs(values[1]).high
    return (low, high) if (jump <= allowed).all() and not results[1].cells.may_jump.any() else _ANY


def _proven(curve: Curve) -> Slopes:
    if (start := _tail_start(curve)) is None:
        return _ANY
    proven = _tails(curve, start, min(4 * _MAX_CELLS // len(curve.members), _FINE_PHASES) if curve.has_waves else 1)
    cells, seen = _first_cells(curve, start), proven if curve.has_waves else _ANY[::-1]
    for remaining in reversed(range(_MAX_ROUNDS)):
        slopes, seen = _slopes(_on(curve, cells), len(cells.low)), _hull(seen, _seen(curve, cells))
        low, high = _with_tolerance(seen)
        is_loose = (slopes.low < low) | (slopes.high > high)
        least = torch.where(slopes.high.isinf() & (len(cells.low) < _FEW_CELLS), _LEAST_PLACE, 1.0)
        is_narrow = cells.high - cells.low <= _NARROWEST * cells.low.abs().maximum(least)
        if (is_loose & is_narrow).any():
            proven = _hull(proven, _across_switches(curve, cells.only(is_loose & is_narrow)))
        must_split = is_loose & ~is_narrow & bool(remaining)
        if must_split.sum() > _MAX_CELLS // 2:  # The loosest go on, and the others stand as they are.
            excess = (slopes.high - high).maximum(low - slopes.low).where(must_split, 0)
            must_split &= excess > max(float(excess.topk(_MAX_CELLS // 4).values[-1]), 0)
        is_done = ~(must_split | (is_loose & is_narrow))
        proven = _hull(proven, _range(Interval(slopes.low[is_done], slopes.high[is_done])))
        seen = _hull(seen, proven)
        if math.isinf(proven[1] - proven[0]) or not must_split.any():
            break
        cells = cells.only(must_split).split(min(_MAX_CELLS // int(must_split.sum()), _MAX_PIECES))
    return proven


def proven_slopes(curve: Curve) -> Slopes | None:
    """None unless the curve is continuous and its slope is bounded."""
    slopes = _ANY[::-1]
    for part in curve.parts(_MEMBERS_AT_ONCE):
        slopes = _hull(slopes, _proven(part))
        if not math.isfinite(slopes[1] - slopes[0]):
            return None
    return slopes
