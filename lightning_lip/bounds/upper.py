"""The upper bound: each operation's rule, applied along the graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.operator_schemas import normalize_function

from lightning_lip.bounds.custom import MARKER, constant_by, user_rules
from lightning_lip.bounds.example import check_activation
from lightning_lip.bounds.graph import Graph, is_random, name_of, run
from lightning_lip.bounds.network import tensors_in
from lightning_lip.bounds.rules import REASONS, RULES
from lightning_lip.bounds.rules.normalization import BATCH_NORM, channel_scales
from lightning_lip.bounds.signal import Call, NoBoundError, Signal, combined

_UNKNOWN = Signal(math.inf, math.inf)


@dataclass
class Walk:
    """One pass over the graph.

    Attributes:
        signals: For each step, its first result.
        failures: Why a step has no bound.
        folded: For a linear step, the batch normalization that its constant includes.
    """

    graph: Graph
    p: float
    signals: dict[Node, Signal] = field(default_factory=dict)
    failures: dict[Node, str] = field(default_factory=dict)
    folded: dict[Node, Node] = field(default_factory=dict)
    _results: dict[Node, Signal | tuple[Signal | None, ...]] = field(default_factory=dict)

    def bound(self, advance: Callable[[], object]) -> float:
        graph = self.graph
        check_activation(max(_size(node) for node in (graph.input, *graph.steps)))
        self.signals[graph.input] = Signal(1.0, shape=_shape(graph.input))
        last_use = {source: node for node in graph.steps for source in graph.sources(node)}
        for node in graph.steps:
            try:
                result = self._apply_rule(node)
                first = result if isinstance(result, Signal) else result[0]
                if first is None or not math.isfinite(first.constant):
                    raise NoBoundError("its weights or its slope are not finite")
            except NoBoundError as error:
                result = first = _UNKNOWN
                self.failures[node] = str(error)
            self.signals[node] = replace(first, shape=_shape(node))
            if isinstance(result, tuple):
                self._results[node] = tuple(each and each.without_ellipsoid() for each in result)
            for source in graph.sources(node):
                if last_use[source] is node:  # Only the ellipsoids are large.
                    self.signals[source] = replace(self.signals[source], ellipsoid=None, unpadded=None)
            advance()
        if self.failures:
            return math.inf
        return combined([self.signals[node] for node in graph.outputs], self.p).bound if graph.outputs else 0.0

    def _apply_rule(self, node: Node) -> Signal | tuple[Signal | None, ...]:
        name, sources = name_of(node), [self.signals[source] for source in self.graph.sources(node)]
        if name == "getitem":
            return self._item(node)
        if name == MARKER:
            layer = self.graph.network.get_submodule(str(node.args[2]))
            return self._trusted(type(layer), layer, sources)
        if name in user_rules() and sources:
            constants = {
                key: value for key, value in self._call(node).arguments.items() if not isinstance(value, Signal)
            }
            return self._trusted(name, constants, sources)
        if name not in RULES:
            is_discrete = not (_example(node).is_floating_point() or _example(node).is_complex())
            default = (
                "it is random"
                if is_random(node)
                else "it is not continuous"
                if is_discrete
                else "no rule is known for it"
            )
            raise NoBoundError(REASONS.get(name, default))
        if not all(_is_plain(each) for each in (node, *self.graph.sources(node))):
            raise NoBoundError("it works on whole numbers, or on a shape, that depend on the input")
        if node in self.folded.values():
            return (sources[0].times(1.0, sources[0].ellipsoid),)
        return RULES[name](self._fold(node, self._call(node)))

    def _trusted(self, key: Any, subject: Any, sources: list[Signal]) -> Signal:
        if not sources:
            raise NoBoundError("it varies although its inputs do not")
        return combined(sources, self.p).times(constant_by(user_rules()[key], subject, self.p))

    def _item(self, node: Node) -> Signal:
        source, index = node.args
        assert isinstance(source, Node)
        assert isinstance(index, int)
        results = self._results.get(source)
        if index == 0 or not isinstance(results, tuple):
            return self.signals[source].times(1.0, self.signals[source].ellipsoid)
        if (result := results[index] if index < len(results) else None) is None:
            raise NoBoundError(f"it takes an index or a statistic from {name_of(source)}")
        return result

    def _value_of(self, argument: Node) -> Any:
        if argument in self.graph.varying:
            return self.signals[argument]
        value = self.graph.constant(argument)
        return value.detach().cpu() if isinstance(value, Tensor) else value

    def run_in_float64(self, node: Node, *values: Any) -> Any:
        """On the CPU, with these values for the arguments that vary."""
        remaining = iter(values)

        def stand_in(argument: Node) -> Any:
            value = next(remaining) if argument in self.graph.varying else self._value_of(argument)
            return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

        return run(node, stand_in)

    def _call(self, node: Node) -> Call:
        named = normalize_function(node.target, node.args, dict(node.kwargs), normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
        if named is None:
            raise NoBoundError("its arguments cannot be read")
        arguments = {key: map_arg(value, self._value_of) for key, value in named.kwargs.items()}
        sources = [self.signals[source] for source in self.graph.sources(node)]
        return Call(arguments, sources, _shape(node), _example(node).dtype, self.p, partial(self.run_in_float64, node))

    def _fold(self, node: Node, call: Call) -> Call:
        """Scale a layer's weight by the batch normalization that alone reads its output."""
        is_channelwise = name_of(node) == "aten.convolution" or (
            name_of(node) == "aten.linear" and len(call.shape) == 2
        )
        if not is_channelwise or len(node.users) != 1 or not isinstance(call["weight"], Tensor):
            return call
        (user,) = node.users
        if name_of(user) != f"aten.{BATCH_NORM}" or user.args[0] is not node or self.graph.sources(user) != [node]:
            return call
        _, weight, _, _, variance, _, eps = map_arg(
            user.args, lambda n: None if n is node else self.graph.constant(n).cpu()
        )
        self.folded[node] = user
        return call.scaled_output(channel_scales(weight, variance, eps))  # type: ignore[arg-type]


def _example(node: Node) -> Tensor:
    return next(iter(tensors_in(node.meta.get("val"))), torch.empty((), dtype=torch.bool))


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(side if isinstance(side, int) else -1 for side in _example(node).shape)


def _size(node: Node) -> int:
    return math.prod(_shape(node))


def _is_plain(node: Node) -> bool:
    return _example(node).is_floating_point() and -1 not in _shape(node)
