"""Proof that a graph of few samples stands for a larger batch: both do the same to each sample, and to it alone."""

from typing import Any

import torch
from torch import Tensor

from lightning_lip.bounds.custom import MARKER
from lightning_lip.bounds.graph.graph import Graph
from lightning_lip.bounds.graph.step import Step, kinds
from lightning_lip.bounds.rules import ELEMENTWISE
from lightning_lip.bounds.rules.movement import PADDINGS, RESHAPES
from lightning_lip.bounds.rules.pooling import MAX_POOLS
from lightning_lip.bounds.rules.resampling import RESAMPLINGS
from lightning_lip.internals import of_torch

# These keep samples apart, if at two sizes of batch it is on axis 0 before and after, and the constants are equal.
_ON_EACH_SAMPLE = {
    MARKER,
    *kinds(RESHAPES, RESAMPLINGS, MAX_POOLS, "permute transpose pixel_shuffle pixel_unshuffle"),
    *kinds("linear matmul mm mv convolution layer_norm rms_norm group_norm instance_norm"),
    *kinds("channel_shuffle im2col col2im"),
}
_BROADCASTING = ELEMENTWISE | kinds("expand repeat addmm")
_AXIS_ARGUMENTS = ("dim", "dims", "dimension")


def _keeps_samples_apart(step: Step) -> bool:
    arguments, axes = step.arguments, max((len(source.shape) for source in step.sources), default=0)
    if step.name in _BROADCASTING or (step.kind in ("max", "min") and "other" in arguments):
        # A source with fewer axes has its samples lined up with another axis of the result.
        return all(len(source.shape) == len(step.shape) for source in step.sources)
    if step.name == "aten.batch_norm":
        return not arguments["training"]
    if step.name in kinds(PADDINGS):
        return len(arguments.get("pad", ())) < 2 * axes
    if step.name == "aten.index":
        return arguments["indices"][0] is None
    if step.name in _ON_EACH_SAMPLE:
        return True
    named = next((arguments[key] for key in _AXIS_ARGUMENTS if key in arguments), None)
    named = [named] if isinstance(named, int) else named or []
    return bool(named) and all(axis % (axes + (step.name == "aten.stack")) for axis in named)


def _is_copy(step: Step) -> bool:
    """torch makes these by the strides, which differ for one sample."""
    return step.kind in ("clone", "view", "_unsafe_view") and _form(step) == _form(step.sources[0])


def _form(step: Step) -> tuple[Any, ...]:
    return step.shape, step.dtype, step.failure


def _spelled(graph: Graph) -> list[Any]:
    """All that its steps do, but for the size of the batch."""
    places: dict[Step, int] = {graph.input: 0}
    words: list[Any] = []
    for step in graph.steps:
        if step.sources and _is_copy(step):
            places[step] = places[step.sources[0]]
            continue
        # A target shape holds the batch's size, and is compared as the result's.
        leaves, structure = of_torch.flattened({key: value for key, value in step.arguments.items() if key != "size"})
        words += [step.name.replace("_unsafe_", ""), step.pick, step.layer, step.shape[1:], step.dtype, structure]
        words += [("step", places[leaf]) if isinstance(leaf, Step) else leaf for leaf in leaves]
        places[step] = len(words)
    return [*words, *(places[output] for output in graph.outputs)]


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one, other)
    return type(one) is type(other) and bool(one == other)


def stands_for(few: Graph, many: Graph) -> bool:
    """Where this cannot be shown, the bound has to come from the larger batch itself."""
    for graph in (few, many):
        if not all(step.shape[:1] == graph.input.shape[:1] and _keeps_samples_apart(step) for step in graph.steps):
            return False
    first, second = _spelled(few), _spelled(many)
    return len(first) == len(second) and all(map(_is_same, first, second))
