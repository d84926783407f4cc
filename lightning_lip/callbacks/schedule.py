"""When Lightning logs, and when its callbacks and schedulers read logged keys."""

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_lip.internals import of_lightning


def is_logging_batch(trainer: Trainer) -> bool:
    """Whether Lightning sends `self.log` values at the end of the current training batch."""
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    if not interval or of_lightning.is_accumulating(trainer):
        return False
    return bool((of_lightning.logger_step(trainer) + 1) % interval == 0)


def keys_read_after_batch(trainer: Trainer) -> list[str]:
    """By plateau schedulers that act at each step."""
    batch_idx = trainer.fit_loop.batch_idx
    return [
        config.monitor
        for config in trainer.lr_scheduler_configs
        if config.monitor and config.interval == "step" and (batch_idx + 1) % config.frequency == 0
    ]


def keys_read_after_epoch(trainer: Trainer) -> list[str | None]:
    """By early stopping, checkpoints and plateau schedulers. None for one whose key only the user's code knows."""
    configs = [config for config in trainer.lr_scheduler_configs if isinstance(config.scheduler, ReduceLROnPlateau)]
    of_callbacks = [str(getattr(callback, "monitor", "")) for callback in of_lightning.callbacks(trainer)]
    is_manual = not trainer.lightning_module.automatic_optimization
    return [*of_callbacks, *(None if is_manual else str(config.monitor) for config in configs)]
