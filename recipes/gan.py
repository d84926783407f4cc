"""The training loop of every GAN here. Only its penalties know of this library: constraints come from callbacks."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lip import GradientPenalty, LipschitzMixin, PathLengthPenalty, SpectralPenalty

Penalties = Sequence[GradientPenalty | PathLengthPenalty | SpectralPenalty]


class GAN(LipschitzMixin, LightningModule):
    """Subclasses set the two networks and the class attributes. The default loss is Wasserstein's."""

    generator: nn.Module
    critic: nn.Module
    noise_size: int
    betas = (0.5, 0.9)
    last_rate_factor = 0.0

    def __init__(
        self, penalties: Penalties, critic_steps: int, critic_lr: float, generator_lr: float, drift: float = 0.0
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.penalties, self.critic_steps, self.drift = penalties, critic_steps, drift
        self.rates = (generator_lr, critic_lr)

    @override
    def configure_penalties(self) -> Penalties:
        return self.penalties

    @override
    def configure_optimizers(self) -> Any:
        steps = int(self.trainer.estimated_stepping_batches)
        networks = zip((self.generator, self.critic), self.rates, strict=True)
        optimizers = [
            torch.optim.Adam(network.parameters(), rate, self.betas, fused=True) for network, rate in networks
        ]
        return optimizers, [
            torch.optim.lr_scheduler.LinearLR(each, 1.0, self.last_rate_factor, steps) for each in optimizers
        ]

    @override
    def on_train_start(self) -> None:
        # Each rank, and each resumed run, must draw data and noise of its own.
        torch.manual_seed(hash((torch.initial_seed(), self.global_rank, self.global_step)))

    def sample(self, count: int) -> Tensor:
        samples: Tensor = self.generator(torch.randn(count, self.noise_size).to(next(self.parameters())))
        return samples

    def critic_loss(self, real_scores: Tensor, fake_scores: Tensor) -> Tensor:
        return (
            fake_scores.mean() - real_scores.mean() + self.drift * torch.cat([real_scores, fake_scores]).square().mean()
        )

    @override
    def training_step(self, real: Tensor) -> None:
        generator_optimizer, critic_optimizer = cast(list[Optimizer], self.optimizers())
        with self.toggled_optimizer(critic_optimizer):
            for fake in self.sample(self.critic_steps * len(real)).chunk(self.critic_steps):
                real_scores, fake_scores = self.critic(torch.cat([real, fake])).chunk(2)
                loss = self.critic_loss(real_scores, fake_scores)
                self.descend(critic_optimizer, loss + self.lipschitz_penalty(real, fake) if self.penalties else loss)
        with self.toggled_optimizer(generator_optimizer):
            self.descend(generator_optimizer, -self.critic(self.sample(len(real))).mean())
        for scheduler in self.lr_schedulers():  # type: ignore[union-attr]
            scheduler.step()
        self.log("critic_distance", real_scores.mean() - fake_scores.mean(), prog_bar=True)

    def descend(self, optimizer: Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
