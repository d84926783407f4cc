"""`MarginLoss`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import override

from lightning_lip import arguments


class MarginLoss(nn.Module):
    """The mean cross-entropy of temperature × (logits − margin on the true class).

    A 1-Lipschitz network cannot scale up its own logits. The temperature does that for it, and the margin asks
    for a lead that certifies a radius of about margin / √2.

    It takes what `nn.CrossEntropyLoss` takes. One logit for each sample means two classes, split at 0, whose
    labels are 0 and 1, or −1 and 1.

    Args:
        margin: The lead that the true class should have.
        temperature: A higher one favours accuracy, and a lower one large radii.

    Examples:
        >>> loss = MarginLoss(margin=1.0, temperature=4.0)
        >>> round(loss(torch.tensor([[1.0, 0.0]]), torch.tensor([0])).item(), 4)
        0.6931
    """

    def __init__(self, margin: float, temperature: float = 1.0) -> None:
        super().__init__()
        self.margin = arguments.non_negative("margin", margin)
        self.temperature = arguments.positive("temperature", temperature)

    @override
    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        if logits.shape[1:2] in ((), (1,)) and target.numel() == logits.numel():
            score, target = logits.flatten(), target.flatten() * (target.flatten() != -1)
            logits = torch.stack([torch.zeros_like(score), score], dim=1)
            target = torch.stack([1 - target, target], dim=1) if target.is_floating_point() else target
        if logits.ndim > 1 and target.is_floating_point() and target.shape == logits.shape:
            shares = target
        elif logits.ndim > 1 and not target.is_floating_point() and target.shape == logits[:, 0].shape:
            target, classes = target.long(), torch.arange(logits.shape[1], device=logits.device)
            shares = (target.unsqueeze(1) == classes.view(-1, *[1] * (logits.ndim - 2))).to(logits.dtype)
        else:
            raise ValueError(
                "`logits` must be (samples, classes), and `target` each sample's class index or its probabilities, "
                f"but got shape {tuple(logits.shape)} and {target.dtype} of shape {tuple(target.shape)}."
            )
        return F.cross_entropy(self.temperature * (logits - self.margin * shares), target)

    @override
    def extra_repr(self) -> str:
        return f"margin={self.margin}, temperature={self.temperature}"
