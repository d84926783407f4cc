"""Each elementwise operation in terms of `Dual`s. A formula takes the operation's arguments by name."""

import math
from collections.abc import Callable
from typing import Any

import torch

from lightning_lip.bounds.graph.step import kinds
from lightning_lip.bounds.regions.curves.duals import Dual
from lightning_lip.bounds.rules import COMPARISONS

Formula = Callable[..., Dual]
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _clamp(x: Dual, low: Any = None, high: Any = None) -> Dual:
    x = x if low is None or low == -math.inf else (x - low).switched(x, low)
    return x if high is None or high == math.inf else (x - high).switched(high, x)


def _tanh(x: Dual) -> Dual:
    return (x * 2).sigmoid() * 2 - 1


def _elu(x: Dual, alpha: float, scale: float = 1.0, input_scale: float = 1.0) -> Dual:
    return x.switched(x, ((x * input_scale).exp() - 1) * alpha) * scale


def _gelu(input: Dual, approximate: str) -> Dual:
    if approximate == "tanh":
        return input * ((input + input**3 * 0.044715) * math.sqrt(8 / math.pi)).sigmoid()
    return input * ((input * math.sqrt(0.5)).erf() + 1) * 0.5


def _hardsigmoid(input: Dual) -> Dual:
    return _clamp(input + 3, 0, 6) * (1 / 6)


def _pow(input: Dual, exponent: Any) -> Dual:
    return (input.log() * exponent).exp() if isinstance(exponent, Dual) else input**exponent


def _comparison(name: str) -> Formula:
    return lambda input, other: (input - other).compared(getattr(torch, name))


_TABLE: dict[str, Formula] = {
    "clone _to_copy": lambda input, **_: input,
    "add": lambda input, other, alpha: input + other * alpha,
    "sub": lambda input, other, alpha: input - other * alpha,
    "rsub": lambda input, other, alpha: -input * alpha + other,
    "neg": lambda input: -input,
    "mul logical_and bitwise_and": lambda input, other: input * other,
    "logical_or bitwise_or": lambda input, other: input + other - input * other,
    "logical_not bitwise_not": lambda input: -input + 1,
    "div": lambda input, other, **_: input * input.lifted(other) ** -1,
    "reciprocal": lambda input: input**-1,
    "pow": _pow,
    "sqrt": lambda input: input**0.5,
    "rsqrt": lambda input: input**-0.5,
    "exp": lambda input: input.exp(),
    "expm1": lambda input: input.exp() - 1,
    "log": lambda input: input.log(),
    "log1p": lambda input: (input + 1).log(),
    "sin": lambda input: input.sin(),
    "cos": lambda input: (input + math.pi / 2).sin(),
    "atan": lambda input: input.inverse_function(torch.atan, -1),
    "asinh": lambda input: input.inverse_function(torch.asinh, -0.5),
    "erf": lambda input: input.erf(),
    "sigmoid": lambda input: input.sigmoid(),
    "tanh": lambda input: _tanh(input),
    "log_sigmoid": lambda input: -(-input).softplus(),
    "softplus": lambda input, beta, threshold: (input * beta).softplus() * (1 / beta),
    "logaddexp": lambda input, other: (input - other).softplus() + other,
    "silu": lambda input: input * input.sigmoid(),
    "mish": lambda input: input * _tanh(input.softplus()),
    "gelu": _gelu,
    "elu": lambda input, alpha, scale, input_scale: _elu(input, alpha, scale, input_scale),
    "selu": lambda input: _elu(input, _SELU_ALPHA, _SELU_SCALE),
    "celu": lambda input, alpha: _elu(input, alpha, 1.0, 1 / alpha),
    "abs": lambda input: input.switched(input, -input),
    "relu": lambda input: _clamp(input, 0),
    "relu6": lambda input: _clamp(input, 0, 6),
    "leaky_relu": lambda input, negative_slope: input.switched(input, input * negative_slope),
    "prelu": lambda input, weight: input.switched(input, input * weight),
    "hardtanh": lambda input, min_val, max_val: _clamp(input, min_val, max_val),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda input: input * _hardsigmoid(input),
    "clamp clamp_min clamp_max": lambda input, min=None, max=None: _clamp(input, min, max),
    "maximum max": lambda input, other: _clamp(input, other),
    "minimum min": lambda input, other: _clamp(input, None, other),
    "sign": lambda input: input.compared(torch.gt) - input.compared(torch.lt),
    "threshold": lambda input, threshold, value: (input - threshold).compared(torch.gt).chooses(input, value),
    "where": lambda condition, input, other: condition.chooses(input, other),
    "masked_fill": lambda input, mask, value: mask.chooses(value, input),
    **{name: _comparison(name) for name in COMPARISONS.split()},
}

FORMULAS = {name: formula for names, formula in _TABLE.items() for name in kinds(names)}
