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
    *ELEMENTWISE,
    *kinds(RESHAPES, RESAMPLINGS, MAX_POOLS, "expand repeat permute transpose pixel_shuffle pixel_unshuffle"),
    *kinds("linear matmul mm mv addmm convolution layer_norm rms_norm group_norm instance_norm"),
    *kinds("channel_shuffle im2col col2im"),
}
_AXIS_ARGUMENTS = ("dim", "dims", "dimension")


def _keeps_samples_apart(step: Step) -> bool:
    arguments, axes = step.arguments, max((len(source.shape) for source in step.sources), default=0)
    if step.name == "aten.batch_norm":
        return not arguments["training"]
    if step.name in kinds(PADDINGS):
        return len(arguments.get("pad", ())) < 2 * axes
    if step.name == "aten.index":
        return arguments["indices"][0] is None
    if step.name in _ON_EACH_SAMPLE:
        return True
    named = next((arguments[key] for key in _AXIS_ARGUMENTS if key in arguments), None)
    named = [named] if isinstance(named, int) else named
    return bool(named) and all(axis % (axes + (step.name == "aten.stack")) for axis in named)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Step) and isinstance(other, Step):
        return one.index == other.index
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and torch.equal(one, other)
    return type(one) is type(other) and one == other  # type: ignore[no-any-return]


def _do_the_same(one: Step, other: Step) -> bool:
    (first, first_form), (second, second_form) = (
        # A target shape holds the batch's size, and is compared as the result's.
        of_torch.flattened({key: value for key, value in step.arguments.items() if key != "size"})
        for step in (one, other)
    )
    facts = [(step.name, step.pick, step.layer, step.shape[1:], step.dtype, step.failure) for step in (one, other)]
    return facts[0] == facts[1] and first_form == second_form and all(map(_is_same, first, second))


def stands_for(few: Graph, many: Graph) -> bool:
    """Where this cannot be shown, the bound has to come from the larger batch itself."""
    if len(few.steps) != len(many.steps) or [each.index for each in few.outputs] != [
        each.index for each in many.outputs
    ]:
        return False
    batches = few.input.shape[:1], many.input.shape[:1]
    return all(
        (one.shape[:1], other.shape[:1]) == batches and _do_the_same(one, other) and _keeps_samples_apart(other)
        for one, other in zip(few.steps, many.steps, strict=True)
    )
