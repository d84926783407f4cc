"""The Fréchet distance between real and generated digits, in the features of a small classifier.

It is FID's formula without its Inception network, so it compares runs of this recipe and nothing else.
"""

from functools import cache

import torch
from torch import Tensor, nn

from recipes import mnist
from recipes.sngan.data import padded
from recipes.sngan.model import SNGAN


@cache
def digit_classifier() -> nn.Sequential:
    pixels, labels = mnist.load()[0]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        convolutions = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.MaxPool2d(2)
        features = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, 64), nn.ReLU())
        classifier = nn.Sequential(features, nn.Linear(64, 10))
        optimizer = torch.optim.Adam(classifier.parameters(), 2e-3)
        for batch in torch.randint(len(labels), (500, 64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(classifier(padded(pixels[batch])), labels[batch]).backward()
            optimizer.step()
    return classifier


@torch.no_grad()
def frechet_distance(first: Tensor, second: Tensor) -> float:
    a, b = (digit_classifier()[0](images.float().cpu()).double().T for images in (first, second))
    overlap = torch.linalg.eigvals(a.cov() @ b.cov()).real.clamp_min(0).sqrt().sum()
    return float((a.mean(1) - b.mean(1)).square().sum() + a.cov().trace() + b.cov().trace() - 2 * overlap)


@torch.no_grad()
def evaluate(model: SNGAN, real: Tensor) -> dict[str, float]:
    return {"Fréchet distance": frechet_distance(model.eval().sample(len(real)), real)}
