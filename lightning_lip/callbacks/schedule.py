"""The batches at which Lightning logs, which are also those that may wait for the device."""

from lightning.pytorch import Trainer

from lightning_lip.internals import of_lightning


def is_logging_batch(trainer: Trainer) -> bool:
    """Whether Lightning sends `self.log` values at the end of the current training batch."""
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    if not interval or of_lightning.is_accumulating(trainer):
        return False
    return bool((of_lightning.logger_step(trainer) + 1) % interval == 0)
