"""A small style-based generator, and a critic that returns a map of scores for each of two scales."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from typing_extensions import override

from recipes.networks import perceptron

CLASSES = 10


class Mapping(nn.Module):
    """From noise and a label to the latents, (batch, layers, width), which are the same for each layer."""

    def __init__(self, noise_size: int, layers: int) -> None:
        super().__init__()
        self.classes, self.layers = nn.Embedding(CLASSES, noise_size), layers
        self.body = perceptron(*[2 * noise_size] * 3)
        nn.init.normal_(self.classes.weight, std=0.5)

    @override
    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        given = torch.cat([noise, self.classes(labels)], dim=1)
        # A mapping that learns at the full rate soon ignores the noise. StyleGAN slows its own too.
        latents: Tensor = given + 0.1 * self.body(given)
        return latents[:, None].expand(-1, self.layers, -1)


class Synthesis(nn.Module):
    """From latents to a 32×32 image. The first draws 4×4 features, and each other scales those of one doubling."""

    layers = 4

    def __init__(self, latent_width: int, width: int) -> None:
        super().__init__()
        widths = [4 * width, 2 * width, width, 1]
        self.start = nn.Sequential(nn.Linear(latent_width, 16 * widths[0]), nn.Unflatten(1, (-1, 4, 4)))
        self.styles = nn.ModuleList(nn.Linear(latent_width, channels) for channels in widths[:-1])
        self.doublings = nn.ModuleList(nn.ConvTranspose2d(*pair, 4, 2, 1) for pair in pairwise(widths))
        # torch's weights start so small that the first steps would drown the noise.
        fans = [latent_width, *(2 * channels for channels in widths[:-1])]
        for layer, fan in zip([self.start[0], *self.doublings], fans, strict=True):
            nn.init.normal_(layer.get_parameter("weight"), std=fan**-0.5)

    @override
    def forward(self, latents: Tensor) -> Tensor:
        features: Tensor = self.start(latents[:, 0])
        for latent, style, double in zip(latents[:, 1:].unbind(1), self.styles, self.doublings, strict=True):
            features = nn.functional.leaky_relu(nn.functional.group_norm(features, 1), 0.2)
            features = double(features * (1 + 0.1 * style(latent)[..., None, None]))
        return features.tanh()


class Generator(nn.Module):
    def __init__(self, noise_size: int, width: int) -> None:
        super().__init__()
        self.mapping, self.synthesis = Mapping(noise_size, Synthesis.layers), Synthesis(2 * noise_size, width)

    @override
    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        images: Tensor = self.synthesis(self.mapping(noise, labels))
        return images


class PatchCritic(nn.Module):
    """Scores each patch of 22×22 pixels, by projecting its features on the label's (Miyato and Koyama, 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        pairs = pairwise([1, width, 2 * width, 4 * width])
        self.body = nn.Sequential(
            *[layer for pair in pairs for layer in (nn.Conv2d(*pair, 4, 2, 1), nn.LeakyReLU(0.2))]
        )
        self.score, self.classes = nn.Conv2d(4 * width, 1, 1), nn.Embedding(CLASSES, 4 * width)
        nn.init.normal_(self.classes.weight, std=0.1)

    @override
    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.body(images)
        scores: Tensor = self.score(features) + (features * self.classes(labels)[..., None, None]).sum(1, keepdim=True)
        return scores


class TwoScaleCritic(nn.Module):
    """As in pix2pixHD (Wang et al., 2018), one patch critic sees the image, and another sees it at half the size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fine, self.coarse = PatchCritic(width), PatchCritic(width)

    @override
    def forward(self, images: Tensor, labels: Tensor) -> list[Tensor]:
        return [self.fine(images, labels), self.coarse(nn.functional.avg_pool2d(images, 2), labels)]
