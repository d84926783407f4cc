"""How near the target each method holds the true σ₁, and what the network learns under it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset
from typing_extensions import override

from recipes import mnist
from recipes.benchmarks.contenders import Contender
from recipes.benchmarks.timing import quiet_trainer
from recipes.networks import perceptron

_STEPS, _BATCH, _READ_EVERY, _RADIUS = 1500, 128, 50, 0.5


def _separation(scores: Tensor, labels: Tensor) -> Tensor:
    return scores[labels < 5].mean() - scores[labels >= 5].mean()


class Task(LightningModule):
    """With ten outputs it classifies digits. With one, it separates digits 0–4 from 5–9, as a critic."""

    def __init__(self, contender: Contender, outputs: int, seed: int, steps: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.network = perceptron(784, 256, 256, 256, outputs)
        contender.rewrite(self.network)
        self.worst_sigma = 0.0
        data = TensorDataset(*mnist.load()[0])
        order = RandomSampler(data, num_samples=steps * _BATCH, generator=torch.Generator().manual_seed(seed))
        batches = torch.tensor(list(order)).split(_BATCH)
        quiet_trainer(contender.callbacks(), max_epochs=1).fit(self, DataLoader(data, None, sampler=batches))

    @override
    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        scores, labels = self.network(batch[0]), batch[1]
        return -_separation(scores, labels) if scores.shape[1] == 1 else nn.functional.cross_entropy(8 * scores, labels)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3, fused=True)

    @override
    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step % _READ_EVERY == 0:
            self.worst_sigma = max(self.worst_sigma, *(float(values[0]) for values in self.spectra()))

    @torch.no_grad()
    def spectra(self) -> list[Tensor]:
        self.eval()  # In training mode, reading a weight would advance torch's power iteration.
        spectra = [
            torch.linalg.svdvals(layer.weight.double()) for layer in self.network if isinstance(layer, nn.Linear)
        ]
        self.train()
        return spectra

    @torch.no_grad()
    def scores_over_bound(self, pixels: Tensor) -> Tensor:
        """The outputs of the network, rescaled to be 1-Lipschitz."""
        bound = math.prod(float(values[0]) for values in self.spectra())
        scores: Tensor = self.network.eval()(pixels) / bound
        return scores


def measure(contender: Contender, seed: int, steps: int = _STEPS) -> list[float]:
    train, test = mnist.load()
    classifier, critic = Task(contender, 10, seed, steps), Task(contender, 1, seed, steps)
    best = classifier.scores_over_bound(test[0]).topk(2)
    is_right = best.indices[:, 0] == test[1]
    is_certified = is_right & (best.values[:, 0] - best.values[:, 1] > math.sqrt(2) * _RADIUS)
    spectrum = classifier.spectra()[1]
    stable_rank = spectrum.square().sum() / spectrum[0] ** 2
    distance = _separation(critic.scores_over_bound(train[0]), train[1])
    return [
        classifier.worst_sigma,
        *map(float, (is_right.float().mean(), is_certified.float().mean(), stable_rank, distance)),
    ]


def rows(contenders: dict[str, Contender], seeds: int, steps: int = _STEPS) -> Iterator[list[str]]:
    """The worst σ₁ of any seed. For the rest, the mean and in brackets the lowest seed's."""
    yield ["Method", "Worst true σ₁", "Accuracy", "Certified", "Stable rank, layer 2", "W₁"]
    for name, contender in contenders.items():
        sigmas, *others = np.array([measure(contender, seed, steps) for seed in range(seeds)]).T
        cells = [f"{v.mean():.{d}f} ({v.min():.{d}f})" for v, d in zip(others, (3, 3, 0, 2), strict=True)]
        yield [name, f"{sigmas.max():.{6 if sigmas.max() < 1.001 else 4}f}", *cells]
