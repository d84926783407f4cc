"""`LipschitzMixin`, which adds penalties to a LightningModule's loss."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_lip.penalties import hooks
from lightning_lip.penalties.penalty import Penalty, PenaltyInputs


def _first_tensor(batch: Any) -> Tensor | None:
    if isinstance(batch, Tensor):
        return batch
    if isinstance(batch, Iterator):  # A step's `dataloader_iter` leads to the whole dataset, and to no batch.
        return None
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    items = batch if isinstance(batch, (list, tuple)) else getattr(batch, "__dict__", {}).values()
    return next((tensor for tensor in map(_first_tensor, items) if tensor is not None), None)


class LipschitzMixin:
    """Adds the penalties of `configure_penalties` to the loss.

    Under automatic optimization they are added to what `training_step` returns. Under manual
    optimization, add `lipschitz_penalty(...)` to the loss that should take them. The mixin has no
    `__init__`, and none of your hooks needs to call `super()` for it.

    Examples:
        >>> from lightning_lip import GradientPenalty
        >>> class Doubler(LipschitzMixin, LightningModule):
        ...     def forward(self, x):
        ...         return 2 * x
        ...
        ...     def configure_penalties(self):
        ...         return [GradientPenalty(10.0)]
        >>> Doubler().lipschitz_penalty(torch.randn(8, 1)).item()
        10.0
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        hooks.install(cls)

    def configure_penalties(self) -> Sequence[Penalty]:
        """Return the penalties. Like `configure_optimizers`, it is called once for each fit."""
        return []

    def penalty_inputs(self, batch: Any) -> Any:
        """Where the automatic gradient penalty is taken, which may be nested. By default, the batch's first tensor."""
        inputs = _first_tensor(batch)
        if inputs is None:
            raise ValueError(
                f"The batch, a {type(batch).__name__}, holds no tensor for the gradient penalty. Override "
                "`penalty_inputs(batch)`, or add `self.lipschitz_penalty(inputs)` to the loss yourself."
            )
        return inputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def lipschitz_penalty(
        self,
        real: Any = None,
        fake: Any = None,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        only: str | Sequence[str] | None = None,
    ) -> Tensor:
        """The weighted sum of the penalties, each one logged. Nothing more is added to this step's loss.

        Args:
            real: Samples along axis 0, in a tensor or in a tuple, list or dict of them. A path length penalty takes
                them for its latents, and a spectral penalty needs none.
            fake: Generated samples, nested in the same way.
            args: Further inputs of the network, such as class labels. They reach it unchanged.
            kwargs: The same, by name.
            only: The name, or names, of the penalties to sum. By default, all.
        """
        module = cast(LightningModule, self)
        return hooks.penalties_of(module).total(module, PenaltyInputs(real, fake, args, kwargs), only)

    def get_penalty(self, name: str) -> Penalty:
        """The penalty of this name, for example to change its `weight` during training."""
        return hooks.penalties_of(self).named(name)[0]
