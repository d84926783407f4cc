"""Private names of Lightning."""

from collections.abc import Sequence

from lightning.fabric import Fabric
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from torch import nn

from lightning_lip.internals import callers


def callbacks(trainer: Trainer) -> list[Callback]:
    """The Trainer's own list, which its type does not declare."""
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


def fabric_callbacks(fabric: Fabric) -> list[object]:
    return fabric._callbacks


def logger_step(trainer: Trainer) -> int:
    """The step axis of `self.log`. It counts batches that stepped, which `global_step` does not."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the current batch ends without an optimizer step."""
    return trainer.fit_loop._should_accumulate()


def fabric_stand_in() -> object:
    """From within `on_after_optimizer_step`, the optimizer that Fabric gave to the user."""
    return callers.variables_of("_FabricOptimizer").get("self")


def wandb_key(logger: Logger, key: str) -> str:
    """The key under which a `WandbLogger` logs, which may have a prefix of its own."""
    prefix = getattr(logger, "_prefix", "")
    return f"{prefix}-{key}" if prefix else key


def uses_local_sgd(strategy: object) -> bool:
    return type(getattr(strategy, "_ddp_comm_state", None)).__name__ == "PostLocalSGDState"


def tensors_to_prune(callback: Callback) -> Sequence[tuple[nn.Module, str]]:
    """The layers and attributes that a `ModelPruning` callback will mask; none for other callbacks."""
    return getattr(callback, "_parameters_to_prune", ())
