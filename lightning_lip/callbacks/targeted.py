"""A constraint with one number for its target."""

from lightning_lip.callbacks.constraint_hooks import ConstraintCallback


class TargetedCallback(ConstraintCallback):
    @property
    def target(self) -> float:
        """It may be changed during training. It holds from a Trainer's next batch on, and in a plain loop at once."""
        return float(self._engine.constraint.limit.value)

    @target.setter
    def target(self, value: float) -> None:
        self._engine.set_limit(value)
