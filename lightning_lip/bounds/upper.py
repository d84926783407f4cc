"""The upper bound: along the graph, each step gets the least of what its rule and any shortcut to it give."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_lip.bounds.custom import constant_by, user_rules
from lightning_lip.bounds.graph.graph import Graph
from lightning_lip.bounds.graph.step import Step, kinds
from lightning_lip.bounds.rules import REASONS, RULES
from lightning_lip.bounds.rules.movement import PIECES
from lightning_lip.bounds.signal import Call, NoBoundError, Shortcut, Signal, combined

_UNKNOWN = Signal(math.inf, math.inf)


class Walk:
    """One pass over the graph.

    Attributes:
        signals: For each step.
        causes: For each step, those up to it that leave it without a bound.
        failures: Why the steps that leave the outputs without a bound have none.
        layer_sources: For a step that ends a layer which was bounded as a whole, what goes into that layer.
    """

    def __init__(self, graph: Graph, p: float, shortcuts: Mapping[Step, Sequence[Shortcut]]) -> None:
        self.graph, self.p, self._shortcuts = graph, p, shortcuts
        self.signals = {graph.input: Signal(1.0, shape=graph.input.shape)}
        self.causes: dict[Step, frozenset[Step]] = {graph.input: frozenset()}
        self.failures: dict[Step, str] = {}
        self.layer_sources: dict[Step, list[Step]] = {}
        self._reasons: dict[Step, str] = {}

    @torch.no_grad()
    def bound(self, advance: Callable[[], object]) -> float:
        graph = self.graph
        last_use = {source: step for step in graph.steps for source in self._all_sources(step)}
        for step in graph.steps:
            signal, self.causes[step] = self._best(step)
            self.signals[step] = replace(signal, shape=step.shape)
            for source in self._all_sources(step):
                if last_use[source] is step:  # Only the ellipsoids are large.
                    self.signals[source] = replace(self.signals[source], ellipsoid=None, unpadded=None)
            advance()
        causes = self._causes_of(graph.outputs)
        self.failures = {step: self._reasons[step] for step in graph.steps if step in causes}
        if causes:
            return math.inf
        return combined([self.signals[step] for step in graph.outputs], self.p).bound if graph.outputs else 0.0

    def _all_sources(self, step: Step) -> list[Step]:
        return [*step.sources, *(source for each in self._shortcuts.get(step, ()) for source in each.sources)]

    def _causes_of(self, steps: Sequence[Step]) -> frozenset[Step]:
        return frozenset().union(*(self.causes[step] for step in steps))

    def _best(self, step: Step) -> tuple[Signal, frozenset[Step]]:
        causes = self._causes_of(step.sources)
        try:
            signal = self._by_rule(step)
            if not math.isfinite(signal.constant):
                raise NoBoundError("its weights or its slope are not finite")
            if not (causes or math.isfinite(signal.bound)):
                raise NoBoundError("each step up to it has a bound, but their product overflows float64")
        except NoBoundError as error:
            signal, causes, self._reasons[step] = _UNKNOWN, causes | {step}, str(error)
        signal = replace(signal, bound=math.inf) if causes else signal
        for shortcut in self._shortcuts.get(step, ()):
            its_causes = self._causes_of(shortcut.sources)
            if its_causes and its_causes == causes:
                continue
            other = shortcut.signal([self.signals[source] for source in shortcut.sources], signal.bound)
            if not (math.isfinite(other.constant) and (its_causes or math.isfinite(other.bound))):
                continue
            if its_causes < causes:
                signal, causes = replace(other, bound=math.inf) if its_causes else other, its_causes
            elif its_causes or other.bound >= signal.bound:
                continue
            elif other.ellipsoid is None:
                signal = signal.within(other.bound)
            else:
                signal = replace(other, constant=signal.constant)
            if shortcut.is_one_layer:
                self.layer_sources[step] = shortcut.sources
        return signal, causes

    def _by_rule(self, step: Step) -> Signal:
        if step.failure:
            raise NoBoundError(step.failure)
        sources = [self.signals[source] for source in step.sources]
        if step.layer is not None:
            return self._trusted(type(step.layer), step.layer, sources)
        arguments = step.filled(sources, lambda constant: constant.cpu() if isinstance(constant, Tensor) else constant)
        if step.name in user_rules():
            constants = {key: value for key, value in arguments.items() if not isinstance(value, Signal)}
            return self._trusted(step.name, constants, sources)
        _check_types(step)
        try:
            return RULES[step.name](Call(arguments, sources, step, self.p))
        except (ArithmeticError, LookupError, RuntimeError, TypeError) as error:
            raise NoBoundError(f"its rule does not cover these arguments ({type(error).__name__}: {error})") from error

    def _trusted(self, key: Any, subject: Any, sources: list[Signal]) -> Signal:
        return combined(sources, self.p).times(constant_by(user_rules()[key], subject, self.p))


def _check_types(step: Step) -> None:
    """Raises unless there is a rule for this step, and it takes real numbers to real numbers."""
    touched = step, *step.sources
    if any(each.dtype.is_complex for each in touched) and step.name not in REASONS:
        raise NoBoundError(
            "it works on complex numbers, which have a bound only within a linear stretch between real tensors, "
            "of a size that can be probed"
        )
    if step.name not in RULES:
        raise NoBoundError(
            REASONS.get(step.name, "no rule is known for it" if step.is_real else "it is not continuous")
        )
    if step.pick and step.name not in kinds(PIECES):
        raise NoBoundError("it gives an index or a statistic, which is not continuous")
    if any(each.dtype.is_floating_point and not each.is_real for each in touched):
        raise NoBoundError("it works on 8-bit numbers, which move in jumps")
    if not all(each.is_real and not each.is_ragged for each in touched):
        raise NoBoundError("it works on whole numbers, or on a shape, that depend on the input")
