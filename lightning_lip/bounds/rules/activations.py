"""Functions of one number, each by the range of its slope."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_lip.bounds.signal import NoBoundError, Rule, Signal

Slopes = tuple[float, float]
Arguments = Mapping[str, Any]


def _next_ellipsoid(ellipsoid: Tensor, low: float, high: float) -> Tensor:
    """The step of ECLipsE-Fast (Xu and Sivaranjani, 2024), which has low = 0, for any |low| < high.

    It is the S-procedure on (z − low·a)(high·a − z) ≥ 0, with the multiplier that is best for the longest axis.
    That axis grows by `high`, as in the plain product, and the others by less.
    """
    values, vectors = torch.linalg.eigh(ellipsoid)
    top = max(float(values[-1]), 1.0)
    values = (values / top).clamp(0, 1)
    middle, radius = (high + low) / 2, (high - low) / 2
    result: Tensor = vectors * (top * radius / (high - middle**2 * values / (radius + low * values))) @ vectors.T
    return result


def with_slopes(signal: Signal, *slopes: float) -> Signal:
    low, high = min(slopes), max(slopes)
    ellipsoid = signal.ellipsoid
    # Near either end of this range the formula loses its digits, and a ball is still sound.
    if ellipsoid is not None and low != high:
        ellipsoid = _next_ellipsoid(ellipsoid, low, high) if abs(low) < 0.99 * high else None
    return signal.times(max(high, -low), ellipsoid)


def _elu(call: Arguments) -> Slopes:
    if call["input_scale"] < 0:
        raise NoBoundError("its slope has no bound")
    slopes = 0, call["scale"], call["alpha"] * call["scale"] * call["input_scale"]
    return min(slopes), max(slopes)


def _provided(condition: bool, reason: str) -> Slopes:
    if not condition:
        raise NoBoundError(reason)
    return 0, 1


def _prelu(call: Arguments) -> Slopes:
    return min(float(call["weight"].min()), 1), max(float(call["weight"].max()), 1)


def _rrelu(call: Arguments) -> Slopes:
    _provided(not call["training"], "it is random")
    return (call["lower"] + call["upper"]) / 2, 1


# Extremes that have no closed form are rounded outwards.
_SLOPES: dict[str, Slopes | Callable[[Arguments], Slopes]] = {
    "relu relu6 hardtanh tanh atan asinh log_sigmoid": (0, 1),
    "abs sin cos": (-1, 1),
    "neg": (-1, -1),
    "sigmoid": (0, 0.25),
    "hardsigmoid": (0, 0.166667),
    "hardswish": (-0.5, 1.5),
    "silu": (-0.099840, 1.099840),
    "mish": (-0.112527, 1.088499),
    "erf": (0, 2 / math.sqrt(math.pi)),
    "gelu": lambda call: (-0.128994, 1.128994) if call["approximate"] == "tanh" else (-0.128905, 1.128905),
    "leaky_relu": lambda call: (call["negative_slope"], 1),
    "prelu _prelu_kernel": _prelu,
    "rrelu": _rrelu,
    "elu": _elu,
    "selu": (0, 1.758100),
    "celu": lambda call: _provided(call["alpha"] > 0, "its slope has no bound"),
    # From its threshold on, torch's softplus is the identity. At the default, the jump is below float32's rounding.
    "softplus": lambda call: _provided(call["threshold"] >= 20, "it jumps at its threshold"),
    "threshold": lambda call: _provided(call["threshold"] == call["value"], "it jumps at its threshold"),
}


_BY_NAME = {f"aten.{name}": slopes for names, slopes in _SLOPES.items() for name in names.split()}
ACTIVATIONS = " ".join(_SLOPES)


def slopes_of(name: str, arguments: Arguments) -> Slopes:
    slopes = _BY_NAME[name]
    slopes = slopes(arguments) if callable(slopes) else slopes
    return min(slopes), max(slopes)


RULES: dict[str, Rule] = {ACTIVATIONS: lambda call: with_slopes(call.input, *slopes_of(call.step.name, call.arguments))}
