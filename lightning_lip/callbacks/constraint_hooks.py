"""When a constraint acts in Lightning's Trainer.

A callback's hook runs before later callbacks' and the module's, which may still edit weights. Where that matters,
the last word comes from a wrapper on the strategy's method that follows them.
"""

import weakref
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lip.callbacks import averaging, conflicts
from lightning_lip.callbacks.constraint import AttachableConstraint
from lightning_lip.callbacks.schedule import is_logging_batch
from lightning_lip.class_names import nearest_class
from lightning_lip.constraints.constraint import Constraint, Occasion
from lightning_lip.engine import optimizers
from lightning_lip.engine.attachment import Attachment, Loop
from lightning_lip.engine.held import tensors
from lightning_lip.engine.methods import WrappedMethod
from lightning_lip.engine.replicas import Replicas
from lightning_lip.engine.stepping import Stepping
from lightning_lip.internals import of_lightning, of_torch
from lightning_lip.strategies import check_strategy, ranks_of

_TUNER_CALLBACKS = {"LearningRateFinder", "BatchSizeFinder"}
# No `on_train_batch_start` of these packages edits a weight that another constraint holds.
_HARMLESS = ("lightning.", "pytorch_lightning.", "lightning_lip.")

_trainers: "weakref.WeakKeyDictionary[Strategy, weakref.ref[Trainer]]" = weakref.WeakKeyDictionary()


class ConstraintCallback(AttachableConstraint):
    """Keeps the chosen weights constrained whenever the model can be seen."""

    def __init__(self, constraint: Constraint) -> None:
        super().__init__(constraint)
        self._followed_limit: object = None
        self._has_had_a_batch = False
        self._evaluated_counts: list[int] | None = None

    @property
    def _stepping(self) -> Stepping | None:
        """None after `detach`, which may be called during a fit."""
        return self._engine.stepping

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_strategy(trainer, type(self).__name__)
        self._enter_trainer()
        self._engine.detach()
        self._is_dismissed = False
        # The Tuner searches inside its `on_fit_start`, with other callbacks removed, so it must come last.
        trainer.callbacks = sorted(of_lightning.callbacks(trainer), key=_is_tuner)  # type: ignore[attr-defined]
        _trainers[trainer.strategy] = weakref.ref(trainer)
        WrappedMethod.once(trainer.strategy, "lightning_module_state_dict", _before_state_dict)
        WrappedMethod.once(trainer.strategy, "save_checkpoint", _before_writing)
        WrappedMethod.once(trainer.strategy, "on_train_end", _after_end_hooks)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `setup`: there the ranks still differ, and parameters may yet be replaced.
        conflicts.check_other_components(trainer, pl_module)
        self._begin_in(trainer, Loop.TRAINER)
        self._has_had_a_batch, self._followed_limit = False, None
        self._announce_optimizers(trainer)
        self._review_at_start(trainer)

    @override
    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._review_at_start(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._review_at_start(trainer)
        if _has_users_batch_hook(trainer):
            WrappedMethod.once(trainer.strategy, "training_step", _after_batch_hooks)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._stepping:
            if not self._has_had_a_batch:
                self._review_at_start(trainer)
                self._has_had_a_batch = True
            self._stepping.start_batch()
            self._announce_optimizers(trainer)
            self._follow_limit(trainer)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        # Here, and not at the update, so that Lightning clips the adjusted gradients.
        if self._stepping and self._stepping.follows(optimizer):
            self._stepping.prepare(optimizer)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._follow_limit(trainer)
        if is_logging_batch(trainer):
            self._review(Occasion.TRAINING)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine.attachment:
            self._review_leaving(trainer, "the fit's end")

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluated_counts = None
        if trainer.state.fn == "fit":
            self._follow_limit(trainer)
            self._review(Occasion.TRAINING)
        else:
            self._begin_in(trainer, Loop.EVALUATION)
            self._review(_occasion(trainer, Loop.EVALUATION))

    @override
    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        attachment = self._engine.attachment
        if attachment and _edit_counts(attachment) != self._evaluated_counts:
            self._review(_occasion(trainer, attachment.loop))
            self._evaluated_counts = _edit_counts(attachment)

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not self._is_attached():
            self._engine.detach()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._engine.detach()

    def _begin_in(self, trainer: Trainer, loop: Loop) -> None:
        conflicts.check_other_callbacks(self, trainer)
        self._begin(trainer.lightning_module, loop, Replicas(ranks_of(trainer)))

    def _announce_optimizers(self, trainer: Trainer) -> None:
        """No hook would find a wrapper that skips `Optimizer.__init__`, or a schedule-free `train()`."""
        for optimizer in trainer.optimizers:
            if self._stepping:
                self._stepping.refuse_lbfgs(optimizer)
            if optimizers.announce(optimizer) and optimizers.own_mode(optimizer) is not None:
                stand_ins = trainer.lightning_module.optimizers()
                for stand_in in stand_ins if isinstance(stand_ins, list) else [stand_ins]:
                    optimizers.announce_stand_in(stand_in, stand_in.optimizer)

    def _review(self, occasion: Occasion) -> None:
        if attachment := self._engine.attachment:
            attachment.review(occasion)

    def _review_at_start(self, trainer: Trainer) -> None:
        """Repeated up to the first batch, because the module's own start hooks may set the weights."""
        if attachment := self._engine.attachment:
            attachment.review()
            averaging.seed(trainer, attachment.held.weights)

    def _follow_limit(self, trainer: Trainer) -> None:
        attachment, constraint = self._engine.attachment, self._engine.constraint
        if attachment and self._followed_limit != constraint.limit.value:
            # At the start, a resumed average that holds must stay as it is.
            occasion = Occasion.AVERAGED if self._followed_limit is None else Occasion.TRAINING
            self._followed_limit = constraint.limit.value
            attachment.check(Occasion.BATCH)
            averaging.limit(trainer, attachment, occasion)

    def _review_leaving(self, trainer: Trainer, before: str) -> None:
        with self._engine.only_warning(before), self._engine.visiting(trainer.lightning_module) as attachment:
            attachment.review(_occasion(trainer, attachment.loop), before=before)
            attachment.stop_waiting()
            averaging.limit(trainer, attachment, Occasion.AVERAGED)


def _occasion(trainer: Trainer, loop: Loop) -> Occasion:
    if averaging.last_averager(trainer) is not None:
        return Occasion.AVERAGED
    return Occasion.EVALUATION if loop is Loop.EVALUATION else Occasion.TRAINING


def _edit_counts(attachment: Attachment) -> list[int]:
    return of_torch.edit_counts(tensors(attachment.held.shaped(attachment.held.weights)))


def _is_tuner(callback: Callback) -> bool:
    return nearest_class(callback, _TUNER_CALLBACKS) is not None


def _has_users_batch_hook(trainer: Trainer) -> bool:
    """Whether one runs after the first constraint's. Only then does a batch pay for a second measurement."""
    callbacks = of_lightning.callbacks(trainer)
    first = min(place for place, callback in enumerate(callbacks) if isinstance(callback, ConstraintCallback))
    hooks = [trainer.lightning_module.on_train_batch_start, *(each.on_train_batch_start for each in callbacks[first:])]
    return not all(str(getattr(hook, "__module__", "")).startswith(_HARMLESS) for hook in hooks)


def _constraints(strategy: Strategy) -> list[tuple[ConstraintCallback, Trainer]]:
    if strategy not in _trainers or (trainer := _trainers[strategy]()) is None:
        return []
    callbacks = of_lightning.callbacks(trainer)
    return [(each, trainer) for each in callbacks if isinstance(each, ConstraintCallback) and not each._is_dismissed]


def _after_batch_hooks(strategy: Strategy, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for callback, _ in _constraints(strategy):
        if callback._stepping:
            callback._stepping.start_batch()
    return method(*args, **kwargs)


def _after_end_hooks(strategy: Strategy, method: Callable[[], None]) -> None:
    for callback, trainer in _constraints(strategy):
        if callback._engine.attachment:
            callback._review_leaving(trainer, "the fit's end")
    method()


def _before_state_dict(strategy: Strategy, method: Callable[[], Any]) -> Any:
    for callback, trainer in _constraints(strategy):
        callback._review_leaving(trainer, "saving")
    return method()


def _before_writing(
    strategy: Strategy, method: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """The checkpoint shares the weights' memory, so it shows what `on_save_checkpoint` did to them."""
    for callback, trainer in _constraints(strategy):
        callback._review_leaving(trainer, "saving")
        if callback.state_key in checkpoint.get("callbacks", ()):
            checkpoint["callbacks"][callback.state_key] = callback.state_dict()
    method(checkpoint, *args, **kwargs)
