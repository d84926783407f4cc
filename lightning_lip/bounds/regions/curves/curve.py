"""Elementwise steps that all follow from one tensor, as a function of one number."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_lip.bounds.graph.step import Step, kinds, widened
from lightning_lip.bounds.regions.curves.duals import Cells, Dual
from lightning_lip.bounds.regions.curves.formulas import FORMULAS
from lightning_lip.bounds.regions.curves.series import Series
from lightning_lip.bounds.regions.linearity import is_ours

_LOGIC = kinds("logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not")
# Other operations mean something else on truth values: their sum is an "or".
_GIVE_TRUTH = _LOGIC | kinds("gt ge lt le eq ne mul clone")
_WAVES = kinds("sin cos")


def is_elementwise(step: Step) -> bool:
    arguments, types = step.arguments, {source.dtype for source in step.sources}
    if step.name not in FORMULAS or not is_ours(step) or any(source.shape != step.shape for source in step.sources):
        return False
    if not all(each.is_real or each.dtype == torch.bool for each in (step, *step.sources)):
        return False
    if step.name in _LOGIC:
        return types == {torch.bool} and all(each.dtype == torch.bool for each in arguments.values())
    if step.kind in ("max", "min"):
        return "other" in arguments and step.is_real
    is_smooth = not arguments.get("rounding_mode") and (step.kind != "softplus" or arguments["threshold"] >= 20)
    return is_smooth and (step.is_real or step.name in _GIVE_TRUTH)


def _constant(step: Step, name: str) -> Tensor:
    value: Tensor = widened(step.arguments[name]).double()
    return value.view(-1, *[1] * (len(step.shape) - 2)) if step.kind == "prelu" else value


class Curve:
    """Tensors of constants make it a family of functions. `members` has a row of constants for each."""

    def __init__(self, source: Step, steps: Sequence[Step]) -> None:
        self._source, self._steps = source, steps
        self._places = [
            (step, name) for step in steps for name, value in step.arguments.items() if torch.is_tensor(value)
        ]
        columns = torch.broadcast_tensors(
            torch.zeros((), dtype=torch.float64), *(_constant(*each) for each in self._places)
        )
        self.members = torch.stack(columns, dim=-1).view(-1, len(columns))
        self.has_waves = any(step.name in _WAVES for step in steps)

    def merge_equal_members(self) -> None:
        self.members = self.members.unique(dim=0)

    def parts(self, size: int) -> Iterator["Curve"]:
        for members in self.members.split(size):
            part = copy.copy(self)
            part.members = members
            yield part

    def key(self) -> Hashable:
        """Equal for the same activation in another layer."""
        order = {step: index for index, step in enumerate((self._source, *self._steps))}

        def spelled(value: Any) -> Any:
            return (
                ("step", order[value])
                if isinstance(value, Step)
                else "tensor"
                if torch.is_tensor(value)
                else repr(value)
            )

        steps = tuple((step.name, *map(spelled, step.arguments.values())) for step in self._steps)
        return steps, self.members.numpy().tobytes()

    def on(self, inputs: Series, members: Tensor, cells: Cells) -> Dual:
        """`members` says which function each cell is for."""
        start = Dual(inputs, inputs.of([]), cells)
        values = {self._source: Dual(inputs, start.lifted(1.0).value, cells)}
        constants = dict(zip(self._places, self.members[members].T[1:], strict=True))
        for step in self._steps:
            arguments = {
                name: values[value] if isinstance(value, Step) else constants.get((step, name), value)
                for name, value in step.arguments.items()
            }
            for name, value in arguments.items():
                if torch.is_tensor(value) or name == "input":
                    arguments[name] = start.lifted(value)
            values[step] = FORMULAS[step.name](**arguments)
        return values[self._steps[-1]]
