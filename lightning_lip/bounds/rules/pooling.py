"""Maxima and norms. A maximum moves no further than some input of its window, so an input counts once a window."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_lip.bounds.rules.arithmetic import choice
from lightning_lip.bounds.rules.movement import each_axis_count
from lightning_lip.bounds.signal import Call, NoBoundError, Rule, Signal


def _in_windows(call: Call, windows: int = 1) -> Signal:
    return call.input.times(windows ** (1 / call.p))


def on_each_axis(values: int | Sequence[int], axes: int) -> list[int]:
    return [values] * axes if isinstance(values, int) else list(values) * (axes // len(values))


def most_windows(arguments: Mapping[str, Any], outputs: Sequence[int]) -> int:
    """Of a pooling with outputs of this size, that hold any one input."""
    geometry = arguments["kernel_size"], arguments["stride"] or arguments["kernel_size"], arguments.get("dilation", 1)
    axes = zip(*(on_each_axis(each, len(outputs)) for each in geometry), outputs, strict=True)
    return math.prod(min(math.ceil(size * math.gcd(stride, gap) / stride), count) for size, stride, gap, count in axes)


def _max_pool(axes: int) -> Rule:
    return lambda call: _in_windows(call, most_windows(call.arguments, call.shape[-axes:]))


def _adaptive_max_pool(call: Call) -> Signal:
    # Input i lies in the windows from ⌊i·m/n⌋ up to, and not with, ⌈(i + 1)·m/n⌉.
    sizes = zip(call.input.shape, call.shape, strict=True)
    return _in_windows(call, math.prod(max(-(-(i + 1) * m // n) - i * m // n for i in range(n)) for n, m in sizes))


def _extreme(call: Call) -> Signal:
    return choice(call) if "other" in call.arguments else _in_windows(call)


def _vector_norm(call: Call) -> Signal:
    """A q-norm moves no further than the q-norm of the move."""
    if call["ord"] < 1:
        raise NoBoundError("its slope has no bound")
    count = math.prod(call.input.shape) / max(math.prod(call.shape), 1)
    return call.input.times(math.pow(count, max(1 / call["ord"] - 1 / call.p, 0)))


MAX_POOLS = each_axis_count("max_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d")

RULES: dict[str, Rule] = {
    **{f"max_pool{axes}d max_pool{axes}d_with_indices": _max_pool(axes) for axes in (1, 2, 3)},
    each_axis_count("adaptive_max_pool{}d"): _adaptive_max_pool,
    "max min": _extreme,
    "amax amin sort topk logsumexp": _in_windows,
    "linalg_vector_norm": _vector_norm,
}
