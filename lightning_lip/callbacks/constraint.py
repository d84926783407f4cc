"""The life of a constraint in a Trainer, shared by clipping and normalization."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.optim import LBFGS, Optimizer
from typing_extensions import override

from lightning_lip import arguments
from lightning_lip.callbacks import averaging, conflicts
from lightning_lip.callbacks.attachment import Attachment
from lightning_lip.callbacks.schedule import is_logging_batch
from lightning_lip.callbacks.selecting import SelectingCallback
from lightning_lip.callbacks.step_guard import StepGuard, refusal
from lightning_lip.internals import of_lightning
from lightning_lip.lineage import nearest_class
from lightning_lip.spectrum.ranks import check_strategy
from lightning_lip.weights.coverage import Coverage
from lightning_lip.weights.selection import Patterns
from lightning_lip.weights.sharding import reshard
from lightning_lip.weights.weight import Weight

_TUNER_CALLBACKS = {"LearningRateFinder", "BatchSizeFinder"}


class Constraint(SelectingCallback):
    """Keeps the chosen weights constrained whenever the model can be seen."""

    def __init__(self, include: Patterns, exclude: Patterns) -> None:
        super().__init__(include, exclude)
        self._run = Attachment()
        self._limit_has_changed = False

    @abstractmethod
    def _enforce(self, weights: Sequence[Weight], *, is_evaluating: bool = False) -> list[str]:
        """Constrain weights outside any step. Safe to repeat. When evaluating, name those that changed."""

    @abstractmethod
    def _updating(self, weights: tuple[Weight, ...]) -> AbstractContextManager[None]:
        """Surround the optimizer's update, and leave the weights constrained however it ends."""

    @abstractmethod
    def _limit_copies(self, copies: Sequence[Weight]) -> None:
        """Bring averaged copies of the weights within the limit."""

    def _prepare_gradients(self, weights: tuple[Weight, ...]) -> None:
        """Adjust the gradients, once before each update."""

    def _attached(self, module: LightningModule) -> None:
        """Check and adopt the model of a new run."""

    @property
    @override
    def state_key(self) -> str:
        return f"{type(self).__name__}({self._selection})"

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_strategy(trainer, type(self).__name__)
        self._detach()
        # The Tuner searches inside its `on_fit_start`, with other callbacks removed, so it must come last.
        trainer.callbacks = sorted(of_lightning.callbacks(trainer), key=_is_tuner)  # type: ignore[attr-defined]

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `setup`: there the ranks still differ, and parameters may yet be replaced.
        conflicts.check_other_components(trainer, pl_module)
        self._begin_fit(trainer, pl_module)

    @override
    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enforce_at_start(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enforce_at_start(trainer)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._run.has_other_parameters(trainer):
            self._follow_parameters(trainer, pl_module)
        self._guard(trainer.optimizers)
        self._run.prepared.clear()
        self._run.is_in_batch = True
        if not self._run.has_started_training:
            self._enforce_at_start(trainer)
            self._run.has_started_training = True
        self._follow_limit(pl_module)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        # Here, and not in the guard, so that Lightning clips the adjusted gradients.
        if optimizer in self._run.guarded:
            self._run.prepared[optimizer] = self._prepare(optimizer)
        elif self._run.parameters_of(optimizer):
            raise ValueError(
                f"{type(self).__name__} did not see this {type(optimizer).__name__} before its step began. "
                "Add optimizers to the Trainer between batches, not within `training_step`."
            )

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._run.is_in_batch = False
        self._follow_limit(pl_module)
        if is_logging_batch(trainer):
            self._warn_of_non_finite()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._warn_of_non_finite()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._follow_limit(pl_module)
            return
        self._attach(trainer, pl_module)
        self._enforce_before_first_use(self._shaped_weights())

    on_test_start = on_predict_start = on_validation_start

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._detach()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._detach()

    def _begin_fit(self, trainer: Trainer, module: LightningModule) -> None:
        rank_zero_info(self._attach(trainer, module).describe(type(self).__name__))
        self._guard(trainer.optimizers)
        self._enforce_at_start(trainer)

    def _follow_parameters(self, trainer: Trainer, module: LightningModule) -> None:
        """A model may grow during a fit, or have its parameters replaced. The others keep their state."""
        run = self._run
        if {id(weight.tensor) for weight in self._choose(module).weights} != run.by_parameter.keys():
            run.weights = [weight for weight in run.weights if id(weight.tensor) in run.by_parameter]
            self._detach()
            self._begin_fit(trainer, module)
        for optimizer in self._run.guarded:
            self._run.watch_shared(optimizer)

    def _attach(self, trainer: Trainer, module: LightningModule) -> Coverage:
        owner = type(self).__name__
        coverage = self._choose(module)
        conflicts.refuse_computed(coverage.weights, trainer, owner)
        for other in of_lightning.callbacks(trainer):
            if isinstance(other, Constraint) and other is not self:
                owners = f"{self.state_key} and {other.state_key}"
                conflicts.refuse_second_constraint(coverage.weights, other._choose(module).weights, owners)
        self._run = Attachment(coverage.weights, trainer)
        if self._run.is_fitting and (broken := self._run.non_finite()):
            raise ValueError(f"{owner} cannot start: {arguments.listing(broken)} holds NaN or infinite values.")
        self._attached(module)
        for weight in coverage.weights:
            if weight.is_lazy:
                self._enforce_once_shaped(weight)
        return coverage

    def _detach(self) -> None:
        self._run.undo.close()
        self._run = Attachment()

    def _shaped_weights(self) -> list[Weight]:
        return [weight for weight in self._run.weights if not weight.is_lazy]

    def _enforce_before_first_use(self, weights: Sequence[Weight]) -> None:
        is_evaluating = not self._run.is_fitting
        if (changed := self._enforce(weights, is_evaluating=is_evaluating)) and is_evaluating:
            rank_zero_warn(
                f"{type(self).__name__} changed {arguments.listing(changed)} before evaluating, to meet its "
                "constraint. To evaluate the weights as they are, use a Trainer without this callback."
            )

    def _enforce_once_shaped(self, weight: Weight) -> None:
        def enforce(*_: Any) -> None:
            handle.remove()
            self._enforce_before_first_use([weight])

        # A lazy layer's own pre-hook, which was registered earlier, has made the weight by then.
        handle = weight.layer.register_forward_pre_hook(enforce)
        self._run.undo.callback(handle.remove)

    def _enforce_at_start(self, trainer: Trainer) -> None:
        """Repeated up to the first batch, because the module's own start hooks may set the weights."""
        reshard(trainer.lightning_module)
        weights = self._shaped_weights()
        self._enforce(weights)
        # Weight averaging copied the model in `setup`, and validates on that copy until its first update.
        for average in averaging.averages(trainer):
            if average.n_averaged == 0:
                for weight, copy in averaging.copies_in(average, weights):
                    copy.tensor.detach().copy_(weight.tensor.detach())

    def _follow_limit(self, module: LightningModule) -> None:
        if self._limit_has_changed:
            self._limit_has_changed = False
            reshard(module)
            self._enforce(self._shaped_weights())
            for average in averaging.averages(module.trainer):
                self._limit_copies([copy for _, copy in averaging.copies_in(average, self._shaped_weights())])

    def _guard(self, optimizers: Sequence[Optimizer]) -> None:
        """Not left to `on_before_optimizer_step`, which never fires for a raw optimizer."""
        run, owner = self._run, type(self).__name__
        for optimizer in optimizers:
            if optimizer not in run.guarded:
                if isinstance(optimizer, LBFGS) and run.parameters_of(optimizer):
                    raise refusal(optimizer, owner)
                guard = StepGuard(optimizer, partial(self._step, optimizer), partial(run.edit_count, optimizer), owner)
                run.undo.callback(guard.remove)
                run.guarded.append(optimizer)
                run.watch_shared(optimizer)

    def _prepare(self, optimizer: Optimizer) -> tuple[Weight, ...]:
        """Adjust the gradients of the weights that it is about to step, and return those."""
        weights = self._run.stepped_by(optimizer)
        self._run.shared.adjust_once(weights, self._prepare_gradients)
        return weights

    @contextmanager
    def _step(self, optimizer: Optimizer) -> Iterator[None]:
        weights = self._run.prepared.pop(optimizer, None)
        if weights is None:
            weights = self._prepare(optimizer)
        with self._updating(weights):
            yield

    def _warn_of_non_finite(self) -> None:
        if broken := [name for name in self._run.non_finite() if name not in self._run.reported]:
            self._run.reported.update(broken)
            rank_zero_warn(
                f"{arguments.listing(broken)} holds NaN or infinite values, so {type(self).__name__} cannot "
                "constrain it. Check the loss, the inputs and the learning rate."
            )


def _is_tuner(callback: Callback) -> bool:
    return nearest_class(callback, _TUNER_CALLBACKS) is not None
