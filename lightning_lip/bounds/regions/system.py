"""Linear steps and activations as one system: each activation's input is linear in the source and in earlier ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_lip.bounds.graph.step import Step, constants_of, widened
from lightning_lip.bounds.regions.linearity import AMPLITUDE, PRODUCTS

# An elementwise operation waits for memory, and takes about as long as this many operations of a product.
_ENTRY_COST = 20


@dataclass(frozen=True)
class Port:
    """`step` is a function of each entry of `feed`, with slopes from `low` to `high`.

    If the two are one step, it is a linear one through which all later steps go.
    """

    feed: Step
    step: Step
    low: float = 1.0
    high: float = 1.0

    @property
    def is_activation(self) -> bool:
        return self.feed is not self.step


def _cost(step: Step) -> int:
    if step.kind == "convolution":
        positions = step.sources[0].size if step.arguments["transposed"] else step.size
        return 2 * positions * int(step.arguments["weight"][0].numel())
    if step.name in PRODUCTS and step.kind != "mul":
        factors = [value for value in step.arguments.values() if isinstance(value, (Step, Tensor))]
        return 2 * step.size * int(factors[step.kind in ("addmm", "baddbmm")].shape[-1])
    return _ENTRY_COST * step.size


@dataclass(frozen=True)
class System:
    """`steps` are the linear ones, in order."""

    source: Step
    steps: Sequence[Step]
    ports: Sequence[Port]
    end: Step

    @cached_property
    def inputs(self) -> list[Step]:
        return [self.source, *(port.step for port in self.ports)]

    @cached_property
    def outputs(self) -> list[Step]:
        return [*(port.feed for port in self.ports), self.end]

    @property
    def shares_a_weight(self) -> bool:
        """As the blocks do that are 1-Lipschitz by construction."""
        weights = (each for step in self.steps if step.name in PRODUCTS for each in constants_of(step) if each.ndim > 1)
        uses = Counter((each.numel(), float(each.abs().max())) for each in weights if each.numel() > max(each.shape))
        return any(count > 1 for count in uses.values())

    @cached_property
    def _reached(self) -> list[list[Step]]:
        found, cuts = [], {port.step for port in self.ports}
        for start in self.inputs:
            open_ends, steps = {start}, []
            for step in self.steps:
                if not open_ends.isdisjoint(step.sources):
                    steps.append(step)
                    open_ends.update({step} - cuts)
            found.append(steps)
        return found

    def cost(self, index: int) -> int:
        """The operations of one `respond`."""
        return sum(map(_cost, self._reached[index])) + self.inputs[index].size

    def fed_by(self, index: int) -> list[int]:
        """The outputs that an input reaches without passing a port."""
        reached = {*self._reached[index], self.inputs[index]}
        return [later for later in range(index, len(self.outputs)) if self._is_fed(later, index, reached)]

    def _is_fed(self, later: int, index: int, reached: set[Step]) -> bool:
        output, is_cut = self.outputs[later], later < len(self.ports) and not self.ports[later].is_activation
        # An activation straight after a cut is fed by that cut's port alone.
        return output in reached and (is_cut or output is self.inputs[index] or output not in self.inputs)

    def respond(self, index: int, value: Tensor) -> list[Tensor]:
        """How the outputs that it feeds move, when one input moves by this."""
        values, computed = {self.inputs[index]: value * AMPLITUDE}, {}
        for step in self._reached[index]:
            given = (
                values[source] if source in values else torch.zeros(source.shape, dtype=widened(source.dtype))
                for source in step.sources
            )
            computed[step] = step.run_in_float64(*given)
            if step not in self.inputs:
                values[step] = computed[step]
        return [(computed | values)[self.outputs[later]] / AMPLITUDE for later in self.fed_by(index)]
