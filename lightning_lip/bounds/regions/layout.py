"""The axes along which a system repeats itself, so that a few small matrices stand for its large ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lightning_lip.bounds.graph.step import Step
from lightning_lip.bounds.regions.system import System

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Every port has these axes, at the same places and of the same sizes. All others are dense.

    Attributes:
        same: Each position gets the same map, as each sample of a batch does.
        apart: Each position gets a map of its own.
        shifted: The map is a convolution along them.
        wraps: Whether that is circular. Otherwise it is padded with zeros.
    """

    same: Axes = ()
    apart: Axes = ()
    shifted: Axes = ()
    wraps: bool = True

    def _order(self, step: Step) -> list[int]:
        first = [*self.same, *self.apart, *self.shifted]
        return first + [axis for axis in range(len(step.shape)) if axis not in first]

    def sizes(self, step: Step) -> tuple[int, ...]:
        """(same, apart, *shifted, dense)."""
        same, apart = (math.prod(step.shape[axis] for axis in axes) for axes in (self.same, self.apart))
        shifted = [step.shape[axis] for axis in self.shifted]
        return same, apart, *shifted, step.size // (same * apart * math.prod(shifted))

    def packed(self, step: Step, values: Tensor) -> Tensor:
        return values.permute(self._order(step)).reshape(self.sizes(step))

    def unpacked(self, step: Step, values: Tensor) -> Tensor:
        order = self._order(step)
        return values.reshape([step.shape[axis] for axis in order]).permute([order.index(i) for i in range(len(order))])


def at_best(system: System) -> Layout:
    """From the shapes alone: the axes that may turn out not to be dense."""
    ports, shape = [*system.inputs, *system.outputs], system.source.shape
    axes = [
        axis for axis, size in enumerate(shape) if size > 1 and all(each.shape[axis:][:1] == (size,) for each in ports)
    ]
    if any(step.kind == "convolution" and step.arguments["weight"].shape[1] > 1 for step in system.steps):
        axes = [axis for axis in axes if axis != 1]
    return Layout(same=tuple(axes))


def find_layout(system: System, draw: Callable[[tuple[int, ...]], Tensor]) -> Layout:
    """By whether it commutes with a shift, and with a factor for each position. The matrices are checked later."""
    trials = [draw(step.shape) for step in system.inputs]
    responses = [system.respond(index, trial) for index, trial in enumerate(trials)]

    def commutes_with(change: Callable[[Tensor], Tensor]) -> bool:
        return all(
            torch.dist(changed, change(plain)) <= 1e-9 * plain.norm() + 1e-50
            for index, trial in enumerate(trials)
            for changed, plain in zip(system.respond(index, change(trial)), responses[index], strict=True)
        )

    layout = Layout()
    for axis in at_best(system).same:
        is_apart = commutes_with(partial(_scaled, axis=axis, factors=draw((system.source.shape[axis],))))
        is_shifted = commutes_with(partial(torch.roll, shifts=1, dims=axis))
        if kind := ("same" if is_shifted else "apart") if is_apart else "shifted" if is_shifted else None:
            layout = replace(layout, **{kind: (*getattr(layout, kind), axis)})  # type: ignore[arg-type]
    return layout


def _scaled(values: Tensor, axis: int, factors: Tensor) -> Tensor:
    return values * factors.view(-1, *[1] * (values.ndim - axis - 1))


def padded_with_zeros(system: System, layout: Layout) -> Layout | None:
    """A guess that the remaining spatial axes are those of convolutions.

    The system is then a circular one on a larger image, whose activations have the slope 0 outside. A cut has none.
    """
    axes = [axis for axis in at_best(system).same if axis > 1 and axis not in (*layout.same, *layout.apart)]
    has_convolution = any(step.kind == "convolution" for step in system.steps)
    if not (axes and has_convolution and not layout.shifted and all(port.is_activation for port in system.ports)):
        return None
    return replace(layout, shifted=tuple(axes), wraps=False)
