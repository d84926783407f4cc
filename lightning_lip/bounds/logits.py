"""A classifier's predictions, and by how much each leads the other classes in exact arithmetic."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lip.bounds.network import Network

_MAX_BATCH_VALUES = 2**20
_SINGLE_SAMPLES = 4
# For a model that cannot run in float64, a lead is cut by this many roundings of the largest logit.
_ROUNDINGS = 8

Forward = Callable[[Tensor], list[Tensor]]


class Logits(NamedTuple):
    """Tensors are on the CPU. One logit is that of class 1, and class 0 has the constant 0."""

    predictions: Tensor  # (samples,), in the model's own precision
    leads: Tensor  # (samples, classes), in float64
    width: int  # Logits for each sample.
    stand_alone: bool  # Whether a sample gets the same logits in any batch.


def _of_batch(forward: Forward, samples: Tensor) -> Tensor:
    outputs = forward(samples)
    shape = outputs[0].shape
    is_batch = len(samples) == 1 or shape[:1] == samples.shape[:1]
    if len(outputs) > 1 or not (outputs[0].is_floating_point() and is_batch) or sum(n > 1 for n in shape[1:]) > 1:
        got = ", ".join(f"{each.dtype} of shape {tuple(each.shape)}" for each in outputs)
        raise ValueError(f"`certify` needs a model that returns logits, as (samples, classes), but got {got}.")
    return outputs[0].reshape(len(samples), -1).cpu()


def _of_all(forward: Forward, samples: Tensor, parts: int = 1) -> Tensor:
    parts = min(max(parts, samples.numel() // _MAX_BATCH_VALUES), len(samples))
    return torch.cat([_of_batch(forward, part) for part in samples.tensor_split(parts)])


def _in_float64(network: Network) -> Forward:
    tensors = (*network.named_parameters(), *network.named_buffers())
    doubles = {name: tensor.double() for name, tensor in tensors if tensor.is_floating_point()}
    return partial(torch.func.functional_call, network, doubles)


def _stand_alone(forward: Forward, samples: Tensor, logits: Tensor) -> bool:
    """All are tried in other company, and a few alone."""
    few = samples[:_SINGLE_SAMPLES]
    try:
        again = _of_all(forward, few, len(few)), _of_all(forward, samples.roll(1, 0), 3).roll(-1, 0)
    except (ValueError, RuntimeError):  # As from batch statistics of one sample.
        return False
    size = logits.nan_to_num(0.0, 0.0, 0.0).abs().amax(dim=1, keepdim=True)
    tolerance = math.sqrt(torch.finfo(logits.dtype).eps) * (size + size.median())
    return all(
        each.shape[1] == logits.shape[1] and not ((each - logits[: len(each)]).abs() > tolerance[: len(each)]).any()
        for each in again
    )


def _scores(logits: Tensor) -> Tensor:
    logits = logits.double()
    return torch.cat([torch.zeros_like(logits), logits], dim=1) if logits.shape[1] == 1 else logits


@torch.no_grad()
def read_logits(network: Network, samples: Tensor, given: Tensor) -> Logits:
    """`samples` are the `given` inputs in the model's type. Rounded logits could overstate a lead."""
    forward: Forward = network
    logits = _of_all(forward, samples)
    predictions = _scores(logits).argmax(dim=1)
    with suppress(RuntimeError, TypeError):  # It may hold other tensors of its own type, or be on an Apple GPU.
        wide, doubles = _in_float64(network), given.to(samples.device, torch.float64)
        logits, forward, samples = _of_all(wide, doubles), wide, doubles
    scores = _scores(logits)
    leads = scores.gather(1, predictions[:, None]) - scores
    if logits.dtype != torch.float64:
        size = scores.nan_to_num(0.0, 0.0, 0.0).abs().amax(dim=1, keepdim=True)
        leads -= _ROUNDINGS * torch.finfo(logits.dtype).eps * size
    # A class at −∞ is masked, and cannot win. A winner at +∞ has overflowed.
    leads[scores.amax(dim=1) == math.inf] = 0
    return Logits(predictions, leads, logits.shape[1], _stand_alone(forward, samples, logits))
