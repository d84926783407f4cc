"""Elementwise operations on several tensors, which may broadcast."""

import math

import torch

from lightning_lip.bounds.signal import Call, NoBoundError, Rule, Signal, combined


def _sum(call: Call, *weights: float) -> Signal:
    terms = zip((call["input"], call["other"]), weights, strict=True)
    parts = [(call.broadcast(term), abs(weight)) for term, weight in terms if isinstance(term, Signal)]
    return combined((Signal(p.times(w).bound, p.constant * w, ellipsoid=p.ellipsoid) for p, w in parts), 1)


def _scaled(call: Call, signal: Signal, factors: torch.Tensor) -> Signal:
    if 0 in call.shape:
        return signal.times(0.0)
    ellipsoid = signal.ellipsoid if factors.numel() == 1 and signal.shape == call.shape else None
    spread = factors.abs().expand(call.shape)
    largest = spread.max() if call.p == math.inf else spread.pow(call.p).sum_to_size(signal.shape).max() ** (1 / call.p)
    return signal.times(float(largest), ellipsoid)


def _product(call: Call) -> Signal:
    if len(call.signals) > 1:
        raise NoBoundError("it multiplies two activations")
    factors = call["other"] if isinstance(call["input"], Signal) else call["input"]
    return _scaled(call, call.signals[0], torch.as_tensor(factors, dtype=torch.float64, device="cpu"))


def _quotient(call: Call) -> Signal:
    if isinstance(call["other"], Signal):
        raise NoBoundError("it divides by an activation")
    if call.arguments.get("rounding_mode"):
        raise NoBoundError("it is not continuous")
    return _scaled(call, call.input, 1 / torch.as_tensor(call["other"], dtype=torch.float64, device="cpu"))


def choice(call: Call) -> Signal:
    """Each result moves no further than the operand that moves most there."""
    return combined((call.broadcast(signal).without_ellipsoid() for signal in call.signals), call.p)


RULES: dict[str, Rule] = {
    "add sub": lambda call: _sum(call, 1, call["alpha"]),
    "rsub": lambda call: _sum(call, call["alpha"], 1),
    "mul": _product,
    "div": _quotient,
    "maximum minimum clamp clamp_min clamp_max logaddexp": choice,
}
