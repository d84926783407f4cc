"""MNIST as 32×32 pixels in [-1, 1], with its labels."""

import torch
from torch import Tensor
from typing_extensions import override

from recipes import mnist
from recipes.batches import RandomBatches
from recipes.sngan.data import padded


class LabelledDigits(RandomBatches):
    """The digits to imitate.

    Args:
        batch_size: Digits in a batch, on each device.
        batches_per_epoch: Batches in an epoch, over all devices.
    """

    def __init__(self, batch_size: int = 16, batches_per_epoch: int = 600) -> None:
        pixels, self.labels = (torch.cat(parts) for parts in zip(*mnist.load(), strict=True))
        self.images = padded(pixels)
        super().__init__(torch.arange(len(pixels)), batch_size, batches_per_epoch)

    @override
    def on_before_batch_transfer(self, batch: Tensor, dataloader_idx: int) -> tuple[Tensor, Tensor]:
        return self.images[batch], self.labels[batch]
