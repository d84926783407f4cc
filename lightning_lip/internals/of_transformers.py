"""Private names of Hugging Face's `transformers`, whose callbacks are given neither the Trainer nor its checkpoint."""

from typing import Any

from lightning_lip.internals import callers


def running_trainer() -> Any:
    """From within a callback's event."""
    return callers.variables_of("Trainer")["self"]


def resumed_folder() -> str | None:
    """From within `on_train_begin`, the checkpoint that the run resumes from."""
    return callers.variables_of("Trainer", "resume_from_checkpoint")["resume_from_checkpoint"] or None


def callbacks(trainer: Any) -> list[Any]:
    return list(trainer.callback_handler.callbacks)


def set_callbacks(trainer: Any, ordered: list[Any]) -> None:
    trainer.callback_handler.callbacks = ordered
