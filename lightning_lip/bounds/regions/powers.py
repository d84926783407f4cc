"""A q-th root of sums of q-th powers, as in L2 pooling, is a norm, although each of its steps is too steep."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_lip.bounds.graph.step import CPU, Step, kinds
from lightning_lip.bounds.regions.linearity import is_ours
from lightning_lip.bounds.rules.movement import REORDERINGS, RESHAPES, terms_of
from lightning_lip.bounds.rules.pooling import most_windows, on_each_axis
from lightning_lip.bounds.signal import Shortcut, Signal

# For a tensor u ≥ 0: the tensors from which u^(1/q) follows, each with the factor by which it moves that root.
Root = dict[Step, float]

_KEEP_THE_ROOT = kinds(RESHAPES, REORDERINGS, "relu abs")


def _least_and_greatest(constant: Any) -> tuple[float, float]:
    values = (constant.min(), constant.max()) if isinstance(constant, Tensor) else (constant, constant)
    return float(values[0]), float(values[1])


def _without_sign(step: Step) -> Step:
    while step.kind in ("abs", "relu") and is_ours(step):
        step = step.sources[0]
    return step


def _windows(step: Step, q: float, p: float) -> float | None:
    """The factor of an average pooling. A window that the border cuts may have few terms, each with a large weight."""
    arguments, axes = step.arguments, int(step.name[-2])
    if arguments.get("divisor_override"):
        return None
    terms = math.prod(on_each_axis(arguments["kernel_size"], axes))
    is_whole = not any(on_each_axis(arguments["padding"], axes))
    if is_whole and arguments["ceil_mode"]:
        sizes, strides = (
            on_each_axis(each, axes)
            for each in (arguments["kernel_size"], arguments["stride"] or arguments["kernel_size"])
        )
        ends = zip(step.shape[-axes:], strides, sizes, step.sources[0].shape[-axes:], strict=True)
        is_whole = all((count - 1) * stride + size <= length for count, stride, size, length in ends)
    mean = terms ** -min(1 / p, 1 / q) if is_whole else 1.0
    return math.pow(most_windows(arguments, step.shape[-axes:]), 1 / p) * mean


def _factor(step: Step, q: float, p: float) -> float | None:
    """For a step with one source ≥ 0, which it keeps so."""
    (source,), kind = step.sources, step.kind
    if kind in ("sum", "mean"):
        terms = max(terms_of(step), 1)
        return math.pow(terms, max(1 / q - 1 / p, 0) - (kind == "mean") / q)
    if kind in ("avg_pool1d", "avg_pool2d", "avg_pool3d"):
        return _windows(step, q, p)
    if source.size != step.size or (kind == "view" and source.dtype != step.dtype):
        return None
    if step.name in _KEEP_THE_ROOT or (kind in ("clamp", "clamp_min") and step.arguments.get("max") is None):
        return 1.0
    if kind not in ("add", "mul", "div") or step.arguments.get("rounding_mode") or step.arguments.get("alpha", 1) != 1:
        return None
    is_first = step.arguments["input"] is source
    least, greatest = _least_and_greatest(step.arguments["other" if is_first else "input"])
    if not least >= 0 or (kind == "div" and not (is_first and least > 0)):
        return None
    return math.pow({"add": 1.0, "mul": greatest, "div": 1 / (least or 1)}[kind], 1 / q)


def _total(values: Iterable[float], order: float) -> float:
    return float(torch.tensor(list(values), dtype=torch.float64, device=CPU).norm(order))


def _root(step: Step, q: float, p: float, root_of: Callable[[Step], Root | None]) -> Root | None:
    if not (step.sources and is_ours(step) and all(each.is_real for each in (step, *step.sources))):
        return None
    first, last = step.sources[0], step.sources[-1]
    if step.kind == "pow" and isinstance(exponent := step.arguments["exponent"], (int, float)):
        is_power = math.isclose(exponent, q, rel_tol=1e-15) and (exponent % 2 == 0 or first.kind in ("abs", "relu"))
        return {first: 1.0} if is_power else None
    if len(step.sources) == 1:
        factor = _factor(step, q, p)
        if factor is None or not (inner := root_of(first)):
            return None
        return {source: each * factor for source, each in inner.items()}
    if step.kind == "mul" and first is last:
        return {first: 1.0} if q == 2 else None
    if step.kind == "mul":  # torch's own pooling multiplies by the sign.
        signs = [each for each in (first, last) if each.kind == "sign" and is_ours(each)]
        other = last if signs == [first] else first
        return root_of(signs[0].sources[0]) if signs and signs[0].sources[0] is _without_sign(other) else None
    is_sum = step.kind == "add" and step.arguments["alpha"] == 1 and first.size == last.size == step.size
    if is_sum and (one := root_of(first)) and (two := root_of(last)):
        return {source: _total((one.get(source, 0), two.get(source, 0)), min(p, q)) for source in one | two}
    return None


def norm_shortcut(step: Step, p: float) -> Shortcut | None:
    """Terms add in the norm of order min(p, q), by Minkowski's inequality in whichever direction holds."""
    exponent = 0.5 if step.kind == "sqrt" else step.arguments["exponent"] if step.kind == "pow" else None
    if not (is_ours(step) and isinstance(exponent, float) and 0 < exponent < 1):
        return None
    root_of: Callable[[Step], Root | None] = cache(lambda each: _root(each, 1 / exponent, p, root_of))
    if not (root := root_of(step.sources[0])):
        return None

    def signal(sources: list[Signal], _: float) -> Signal:
        bounds = (source.times(factor).bound for source, factor in zip(sources, root.values(), strict=True))
        return Signal(_total(bounds, min(p, 1 / exponent)), max(root.values()))

    return Shortcut(list(root), signal)
