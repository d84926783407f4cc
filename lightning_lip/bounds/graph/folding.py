"""A batch normalization in eval mode becomes part of the linear layer or convolution that only it reads."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from lightning_lip.bounds.graph.graph import Graph, leading_to
from lightning_lip.bounds.graph.step import Step, widened
from lightning_lip.bounds.rules.normalization import channel_scales


def _can_fold(layer: Step, normalization: Step) -> bool:
    if normalization.arguments["training"] or normalization.arguments["input"] is not layer:
        return False
    if layer.name not in ("aten.linear", "aten.convolution") or layer.sources != [layer.arguments["input"]]:
        return False
    # Only then is axis 1 of the result the axis of the weight's outputs.
    return layer.arguments["weight"].ndim == len(layer.shape) and layer.failure is None


def _fold(layer: Step, normalization: Step) -> None:
    """The normalization's step becomes the two together."""
    own, norm = (step.filled([None], widened) for step in (layer, normalization))
    weight, scale = own["weight"], channel_scales(norm["weight"], norm["running_var"], norm["eps"])
    if own.get("transposed"):
        grouped = weight.unflatten(0, (own["groups"], -1))
        weight = (grouped * scale.view(own["groups"], 1, -1, *[1] * (weight.ndim - 2))).flatten(0, 1)
    else:
        weight = weight * scale.view(-1, *[1] * (weight.ndim - 1))
    before, after = (torch.zeros_like(scale) if each["bias"] is None else each["bias"] for each in (own, norm))
    bias, unfolded = (before - norm["running_mean"]) * scale + after, layer.function

    def function(input: Tensor, weight: Tensor, bias: Tensor, **others: Any) -> Any:
        if not others:
            return torch.nn.functional.linear(input, weight.to(input), bias.to(input))
        return unfolded(input=input, weight=weight.to(input), bias=bias.to(input), **others)

    normalization.name, normalization.path, normalization.sources = layer.name, layer.path, layer.sources
    normalization.arguments = {**layer.arguments, "weight": weight, "bias": bias}
    normalization.function, normalization.is_folded = function, True


def fold_normalizations(graph: Graph) -> None:
    uses = Counter([*graph.outputs, *(source for step in graph.steps for source in step.sources)])
    for step in graph.steps:
        if step.name == "aten.batch_norm" and len(step.sources) == 1 and step.failure is None:
            (layer,) = step.sources
            if uses[layer] == 1 and _can_fold(layer, step):
                _fold(layer, step)
                layer.arguments = {}  # Frees its weight at once.
    graph.steps = leading_to(graph.outputs, graph.input)
