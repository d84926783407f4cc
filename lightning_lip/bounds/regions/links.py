"""The graph as chains. A step's link holds all between it and the nearest real tensor that its every path passes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from lightning_lip.bounds.graph.graph import Graph, leading_to
from lightning_lip.bounds.graph.step import Step, kinds
from lightning_lip.bounds.rules.movement import PADDINGS

_PADDINGS = kinds(PADDINGS)


@dataclass(frozen=True)
class Link:
    source: Step
    steps: list[Step]

    @property
    def end(self) -> Step:
        return self.steps[-1]

    @property
    def branches(self) -> bool:
        return any(len(step.sources) > 1 for step in self.steps)


class Links:
    def __init__(self, graph: Graph) -> None:
        self._input = graph.input
        self._dominators: dict[Step, Step] = {}
        for step in graph.steps:
            self._dominators[step] = reduce(self._meeting, step.sources) if step.sources else graph.input

    def _meeting(self, one: Step, other: Step) -> Step:
        while one is not other:
            one, other = (self._dominators[one], other) if one.index > other.index else (one, self._dominators[other])
        return one

    def of(self, end: Step) -> Link:
        source = self._dominators[end]
        # A padding belongs with the convolution after it, which gives the old size back.
        while source is not self._input and (
            not source.is_real or (source.name in _PADDINGS and end.kind == "convolution")
        ):
            source = self._dominators[source]
        return Link(source, leading_to([end], source))

    def chain(self, end: Step, fits: Callable[[Link], bool], limit: int | None = None) -> list[Link]:
        """The longest that ends here and whose links all fit."""
        found: list[Link] = []
        while end is not self._input and len(found) != limit and fits(link := self.of(end)):
            found.append(link)
            end = link.source
        return found[::-1]
