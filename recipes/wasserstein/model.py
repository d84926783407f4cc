"""The two samples, the critic, and both answers."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from scipy.optimize import linear_sum_assignment
from sklearn.datasets import load_digits
from torch import Tensor, nn
from typing_extensions import override

from lightning_lip import GroupSort, LipschitzMixin, audit
from recipes.batches import RandomBatches
from recipes.gan import Penalties
from recipes.networks import perceptron


class TwoSamples(RandomBatches):
    """896 of scikit-learn's digits 0–4 and as many of 5–9, as (count, 2, 64) with pixels in [0, 1]."""

    def __init__(self, batch_size: int = 256, batches_per_epoch: int = 500) -> None:
        digits = load_digits()
        pixels, is_low = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target < 5)
        super().__init__(torch.stack([pixels[is_low][:896], pixels[~is_low][:896]], 1), batch_size, batches_per_epoch)


class Critic(LipschitzMixin, LightningModule):
    """Raises its mean on the first sample over that on the second (Kantorovich and Rubinstein).

    Args:
        penalties: Terms to add to the loss.
        lr: The first learning rate. It falls to 0 over the run.
        drift: The factor on the mean squared score, which keeps a weakly penalized critic finite.
        width: Of its three hidden layers.
        sorts: Whether its activation is `GroupSort`, in ReLU's place.
    """

    def __init__(
        self, penalties: Penalties = (), lr: float = 2e-3, drift: float = 0.0, width: int = 128, sorts: bool = False
    ) -> None:
        super().__init__()
        self.critic = perceptron(
            64, width, width, width, 1, activation=partial(GroupSort, dim=-1) if sorts else nn.ReLU
        )
        self.penalties, self.lr, self.drift = penalties, lr, drift

    @override
    def configure_penalties(self) -> Penalties:
        return self.penalties

    @override
    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.lr, fused=True)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, int(self.trainer.estimated_stepping_batches))
        return [optimizer], [{"scheduler": decay, "interval": "step"}]

    @override
    def training_step(self, pairs: Tensor) -> Tensor:
        scores: Tensor = self.critic(pairs)
        gap = scores[:, 0].mean() - scores[:, 1].mean()
        self.log("gap", gap, prog_bar=True)
        loss = self.drift * scores.square().mean() - gap
        # Rolled, so that interpolation does not always join the same two digits.
        return loss + self.lipschitz_penalty(pairs[:, 0], pairs[:, 1].roll(1, 0)) if self.penalties else loss


def evaluate(model: Critic, pairs: Tensor) -> dict[str, float]:
    """The gap over a true upper bound is a true lower bound on the distance. The raw gap is only an estimate."""
    costs = torch.cdist(pairs[:, 0].double(), pairs[:, 1].double()).numpy()
    with torch.no_grad():
        first, second = model.critic(pairs.to(model.device)).mean(dim=0).flatten().tolist()
    report = audit(model.critic, pairs[:, 0], progress=False)
    return {
        "Exact W₁": float(costs[linear_sum_assignment(costs)].mean()),
        "Critic's gap": first - second,
        "Gap / upper bound": (first - second) / report.upper_bound,
        "Lower bound": report.lower_bound,
        "Upper bound": report.upper_bound,
    }
