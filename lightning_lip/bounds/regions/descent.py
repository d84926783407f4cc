"""L-BFGS for a loss that may be undefined. torch's cannot back off from there, and would fire optimizer hooks."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

_MEMORY, _BACKTRACKS = 10, 6
_LONGEST_STEP, _FIRST_STEP = 2.0, 0.3
_LEAST_GAIN = 1e-5


def _direction(gradient: Tensor, history: list[tuple[Tensor, Tensor]]) -> Tensor:
    if not history:
        return -gradient * (_FIRST_STEP / gradient.abs().max().clamp_min(1e-300))
    direction, weights = -gradient, []
    for move, change in reversed(history):
        weights.append(move @ direction / (move @ change))
        direction = direction - weights[-1] * change
    direction = direction * (history[-1][0] @ history[-1][1]) / (history[-1][1] @ history[-1][1])
    for move, change in history:
        direction = direction + (weights.pop() - change @ direction / (move @ change)) * move
    return direction * (_LONGEST_STEP / direction.abs().max()).clamp_max(1)


@torch.enable_grad()
def descend(loss: Callable[[list[Tensor]], Tensor], start: list[Tensor], steps: int, deadline: float) -> list[Tensor]:
    def shaped(flat: Tensor) -> list[Tensor]:
        return [
            part.view_as(each) for part, each in zip(flat.split([each.numel() for each in start]), start, strict=True)
        ]

    def evaluate(flat: Tensor, ceiling: float) -> tuple[float, Tensor] | None:
        flat = flat.detach().requires_grad_()
        try:
            value = loss(shaped(flat))
            return (
                (value.item(), torch.autograd.grad(value, flat)[0].nan_to_num(0.0, 0.0, 0.0))
                if value < ceiling
                else None
            )
        except RuntimeError:  # A factorization has failed.
            return None

    point = torch.cat([each.flatten() for each in start])
    here, history = evaluate(point, math.inf), list[tuple[Tensor, Tensor]]()
    for _ in range(steps):
        if here is None:
            break
        move, there = _direction(here[1], history), None
        for _ in range(_BACKTRACKS):
            if time.monotonic() >= deadline or (there := evaluate(point + move, here[0])):
                break
            move = move / 3
        if there is None:
            break
        if move @ (there[1] - here[1]) > 0:
            history = [*history[1 - _MEMORY :], (move, there[1] - here[1])]
        point, here = point + move, there if here[0] - there[0] > _LEAST_GAIN else None
    return shaped(point)
