"""The networks, their training, and their certified accuracy."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from typing_extensions import override

from lightning_lip import GroupSort, MarginLoss, certify
from recipes import mnist
from recipes.networks import perceptron

RADII = {2.0: (0.5, 1.0, 1.58), math.inf: (0.05, 0.1)}


def dense() -> nn.Sequential:
    return perceptron(784, 128, 128, 128, 10, activation=GroupSort)


def convolutional() -> nn.Sequential:
    images = [nn.Conv2d(1, 16, 4, 2, 1), GroupSort(), nn.Conv2d(16, 32, 4, 2, 1), GroupSort()]
    head = perceptron(32 * 7 * 7, 128, 10, activation=GroupSort)
    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *images, nn.Flatten(), *head)


NETWORKS = {"dense": dense, "convolutional": convolutional}


class Certified(LightningModule):
    """Plain layers and `GroupSort`. The Trainer's callbacks keep them 1-Lipschitz.

    Args:
        network: 784-128-128-128-10, or two strided convolutions and two Linear layers.
        p: The norm of the certificates, 2 or "inf".
        margin: That of `MarginLoss`.
        temperature: Likewise.
        lr: The peak of Adam's one cycle.
    """

    def __init__(
        self,
        network: Literal["dense", "convolutional"] = "dense",
        p: float | str = 2,
        margin: float = 1.5,
        temperature: float = 4.0,
        lr: float = 3e-3,
    ) -> None:
        super().__init__()
        if p not in (*RADII, "2", "inf", ".inf"):
            raise ValueError(f"`p` must be 2 or 'inf', but got {p!r}.")
        self.net, self.p, self.lr = NETWORKS[network](), 2.0 if p in (2, "2") else math.inf, lr
        self.loss = MarginLoss(margin, temperature)

    @override
    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), fused=True)
        steps = int(self.trainer.estimated_stepping_batches)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    @override
    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.net(pixels)
        return logits

    @override
    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        loss: Tensor = self.loss(self(batch[0]), batch[1])
        self.log("margin_loss", loss, prog_bar=True)
        return loss


def proven_radii(network: nn.Module, p: float) -> Tensor:
    """For each test digit. A wrong answer gets −1, so that it counts at no radius."""
    pixels, labels = mnist.load()[1]
    predictions, radii = certify(network, pixels, p=p)
    return torch.where(predictions == labels, radii, -1.0)


def share_above(radii: Tensor, radius: float) -> float:
    return float((radii > radius).float().mean())


def figures(radii: Tensor, p: float) -> dict[str, float]:
    certified = {f"Certified at {radius:g}": share_above(radii, radius) for radius in RADII[p]}
    return {"Accuracy": share_above(radii, -1), **certified}
