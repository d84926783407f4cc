"""`certify`: for each sample, a radius within which its prediction cannot change."""

import math
import warnings

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_lip.bounds.audit import ROUNDING, checked_order, examine
from lightning_lip.bounds.example import checked_example, first_samples
from lightning_lip.bounds.isolation import untouched
from lightning_lip.bounds.margins import lead_constants
from lightning_lip.bounds.network import Network
from lightning_lip.functional.numerics import round_down, working_dtype
from lightning_lip.functional.precision import never_compiled

# The lower bound serves only as a cross-check here.
_STEPS = 2
_MAX_BATCH_VALUES = 2**20
_COMPARED_SAMPLES = 4
_SHOWN_CAUSES = 3


@never_compiled
def certify(module: nn.Module, inputs: Tensor, *, p: float = 2) -> tuple[Tensor, Tensor]:
    """Each sample's predicted class, and a radius such that no smaller change of the sample alters it.

    The radii rest on `audit`'s upper bound, for the model in eval mode and in exact arithmetic. Where the model ends
    in linear layers, each pair of classes is treated apart, so the radii of a linear model are exact. A model with
    no finite bound gets radii of 0, and a warning. Each call audits the model, so pass all the samples at once.

    Args:
        module: The classifier. It returns (samples, classes), or one logit for two classes that are split at 0.
        inputs: Samples on axis 0.
        p: The norm of the change: 1, 2 or `math.inf`.

    Example:
        >>> model = nn.Linear(2, 2, bias=False)
        >>> _ = nn.init.eye_(model.weight)
        >>> predictions, radii = certify(model, torch.tensor([[3.0, 1.0]]), p=math.inf)
        >>> predictions.tolist(), round(radii.item(), 4)
        ([0], 1.0)
    """
    p = checked_order(p)
    samples, network = checked_example(module, inputs, p), Network(module)
    with untouched(module, samples.device):
        first = first_samples(network, samples[:1])
        logits = torch.cat(
            [_logits(network, part) for part in samples.split(max(_MAX_BATCH_VALUES // first.numel(), 1))]
        )
        scores = torch.cat([torch.zeros_like(logits), logits], dim=1) if logits.shape[1] == 1 else logits
        best, predictions = scores.max(dim=1)
        report, walk = examine(network, first, p, _STEPS, tqdm(disable=True))
        causes = [f"for {name}, {why}" for name, why in report.unbounded.items()]
        if not causes and not _stand_alone(network, samples, logits):
            causes = ["a sample's logits depend on the rest of its batch"]
        if walk is None or causes or report.upper_bound == math.inf:
            shown = "; ".join(causes[:_SHOWN_CAUSES]) or "the product of its layers' constants overflows"
            warnings.warn(f"Every radius is 0, because the model has no finite bound: {shown}.", stacklevel=3)
            radii = torch.zeros_like(best)
        else:
            leaders, rows = predictions.unique(return_inverse=True)
            constants = lead_constants(walk, leaders, logits.shape[1])[rows] * (1 + ROUNDING)
            each = ((best[:, None] - scores) / constants).scatter_(1, predictions[:, None], math.inf)
            radii = torch.where(scores.isfinite().all(dim=1), each.nan_to_num_(0.0, math.inf).amin(dim=1), 0.0)
    return predictions.to(inputs.device), round_down(radii, working_dtype(inputs.dtype)).to(inputs.device)


@torch.no_grad()
def _logits(network: Network, samples: Tensor) -> Tensor:
    """(samples, logits), in float64 on the CPU."""
    outputs = network(samples)
    shape = outputs[0].shape
    is_batch = len(samples) == 1 or shape[:1] == samples.shape[:1]
    if len(outputs) > 1 or not (outputs[0].is_floating_point() and is_batch) or sum(n > 1 for n in shape[1:]) > 1:
        got = ", ".join(f"{each.dtype} of shape {tuple(each.shape)}" for each in outputs)
        raise ValueError(f"`certify` needs a model that returns logits, as (samples, classes), but got {got}.")
    logits: Tensor = outputs[0].reshape(len(samples), -1).cpu().double()
    return logits


def _stand_alone(network: Network, samples: Tensor, logits: Tensor) -> bool:
    """The bound is that of a batch of one."""
    together = logits[:_COMPARED_SAMPLES].nan_to_num(0.0, 0.0, 0.0)
    alone = torch.cat([_logits(network, sample) for sample in samples[:_COMPARED_SAMPLES].split(1)])
    error = (alone.nan_to_num(0.0, 0.0, 0.0) - together).norm() if alone.shape == together.shape else math.inf
    return bool(error <= math.sqrt(torch.finfo(samples.dtype).eps) * together.norm())
