"""The training step, in which each network has a penalty of its own."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lip import PathLengthPenalty
from recipes.gan import GAN, Penalties
from recipes.patchgan.networks import Generator, TwoScaleCritic


def logistic_loss(scales: list[Tensor], *, is_real: bool) -> Tensor:
    return torch.stack([nn.functional.softplus(-scores if is_real else scores).mean() for scores in scales]).sum()


class PatchGAN(GAN):
    """For 32×32 grey images of ten classes.

    Args:
        penalties: Gradient and spectral penalties go to the critic's loss, and path length ones to the generator's.
        width: Channels next to the image. They double at each halving of its size.
        critic_lr: The critic's first learning rate. Both rates fall to 0 over the run.
        generator_lr: The generator's first learning rate.
    """

    generator: Generator
    noise_size = 32
    betas = (0.0, 0.99)

    def __init__(
        self, penalties: Penalties = (), width: int = 16, critic_lr: float = 2e-3, generator_lr: float = 1e-3
    ) -> None:
        super().__init__(penalties, 1, critic_lr, generator_lr)
        self.generator, self.critic = Generator(self.noise_size, width), TwoScaleCritic(width)
        self.of_generator = [penalty.name for penalty in penalties if isinstance(penalty, PathLengthPenalty)]
        self.of_critic = [penalty.name for penalty in penalties if not isinstance(penalty, PathLengthPenalty)]

    def latents(self, labels: Tensor) -> Tensor:
        noise = torch.randn(len(labels), self.noise_size).to(next(self.parameters()))
        latents: Tensor = self.generator.mapping(noise, labels.to(self.device))
        return latents

    @override
    def training_step(self, batch: tuple[Tensor, Tensor]) -> None:  # type: ignore[override]
        real, labels = batch
        generator_optimizer, critic_optimizer = cast(list[Optimizer], self.optimizers())
        with self.toggled_optimizer(critic_optimizer):
            fake = self.generator.synthesis(self.latents(labels))
            loss = logistic_loss(self.critic(real, labels), is_real=True)
            loss = loss + logistic_loss(self.critic(fake, labels), is_real=False)
            self.log("critic_loss", loss, prog_bar=True)
            if self.of_critic:
                loss = loss + self.lipschitz_penalty(real, fake, args=(labels,), only=self.of_critic)
            self.descend(critic_optimizer, loss)
        with self.toggled_optimizer(generator_optimizer):
            latents = self.latents(labels)
            loss = logistic_loss(self.critic(self.generator.synthesis(latents), labels), is_real=True)
            if self.of_generator:
                loss = loss + self.lipschitz_penalty(latents, only=self.of_generator)
            self.descend(generator_optimizer, loss)
        for scheduler in self.lr_schedulers():  # type: ignore[union-attr]
            scheduler.step()
