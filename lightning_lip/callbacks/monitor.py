"""`LipschitzMonitor`, and when it reads the model in Lightning's Trainer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from typing_extensions import override

from lightning_lip import arguments
from lightning_lip.callbacks import averaging, run_facts, schedule
from lightning_lip.callbacks.plain_monitor import AttachableMonitor
from lightning_lip.internals import of_lightning
from lightning_lip.reporting.auditing import Auditor
from lightning_lip.reporting.displays import display_for
from lightning_lip.strategies import check_strategy, ranks_of
from lightning_lip.weights.selection import Blocks, Patterns, Selection, Types

_BOUNDS = {"lower_bound", "upper_bound"}


class LipschitzMonitor(AttachableMonitor):
    """Log an estimate of each chosen weight's σ₁ to all of the Trainer's loggers, and change nothing.

    The keys are `<prefix>/sigma/<weight name>`, with slashes for the name's dots, `<prefix>/sigma_max`,
    `<prefix>/log10_product` and more. They also reach `trainer.callback_metrics`. The product is no bound: its
    factors are estimates from below, and it knows nothing of how the layers are connected.

    Args:
        include: Dotted paths or globs of the weights to watch. By default, all.
        exclude: Dotted paths or globs to leave out.
        types: Only layers of these classes or their subclasses, as names or classes.
        blocks: By pattern, the number of separate matrices that a weight's outputs make, such as 3 for Q, K and V.
        conv: `"reshape"` measures a kernel flattened to a matrix, and `"operator"` the convolution itself.
        every_n_batches: Training batches between readings. By default it follows the Trainer's
            `log_every_n_steps`, and is 50 in a plain loop. The end of a fit, of `validate` and of `test` also
            gets a reading.
        module: What the bounds are of: the dotted path of a submodule or a method, or a callable. By default, the
            LightningModule.
        example_input: A tensor or a shape, with the batch on axis 0, or a list or dict of those. With it, `audit`
            runs at each epoch's end.
        args: As for `audit`.
        kwargs: As for `audit`.
        output: As for `audit`.
        tuning_seconds: As for `audit`.
        trust_reads: As for `audit`.
        prefix: The start of each key.
        alert_above: A σ₁ past which to warn, and to send a W&B alert.
        alert_growth: The same for a multiple of each weight's first reading, which then follows the first batch.
        panels: Whether W&B and TensorBoard get histograms, a heat map and a table at each epoch's end.
        every_n_epochs: Epochs between panels, and between audits. The last epoch always gets them.
            In other loops it counts readings, and there are no panels.
        max_curves: The most weights that get curves of their own. Past it they are evenly spaced.

    Examples:
        >>> monitor = LipschitzMonitor(include="critic", module="critic", example_input=(1, 64), alert_above=1.1)
        >>> trainer = Trainer(callbacks=[monitor])
    """

    def __init__(
        self,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        types: Types = None,
        blocks: Blocks = None,
        conv: str = "reshape",
        every_n_batches: arguments.Count | None = None,
        module: str | Callable[..., Any] | None = None,
        example_input: Any = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        output: int | str | None = None,
        tuning_seconds: float = 2.0,
        trust_reads: bool = False,
        prefix: str = "lipschitz",
        alert_above: float | None = None,
        alert_growth: float | None = None,
        panels: bool = True,
        every_n_epochs: arguments.Count = 1,
        max_curves: arguments.Count = 100,
    ) -> None:
        auditor = None
        has_args = not isinstance(args, (tuple, list)) or bool(args)
        if has_args or any(each is not None for each in (module, example_input, kwargs, output)):
            options: dict[str, Any] = {"tuning_seconds": tuning_seconds, "trust_reads": trust_reads}
            auditor = Auditor(module, example_input, args=args, kwargs=kwargs, output=output, **options)
        super().__init__(
            Selection(include, exclude, types, blocks),
            conv=conv,
            interval=None if every_n_batches is None else arguments.count("every_n_batches", every_n_batches),
            auditor=auditor,
            prefix=arguments.text("prefix", prefix, "lipschitz").rstrip("/"),
            alert_above=None if alert_above is None else arguments.positive("alert_above", alert_above),
            alert_growth=None if alert_growth is None else arguments.positive("alert_growth", alert_growth),
            epochs=arguments.count("every_n_epochs", every_n_epochs),
            max_curves=arguments.count("max_curves", max_curves),
        )
        self._has_panels = arguments.flag("panels", panels)
        self._shows_panels = False
        self._note_weights(are_new=False)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_strategy(trainer, "LipschitzMonitor")
        self._enter_trainer()
        self._start_afresh(keeps_history=stage != "fit")
        self._monitoring.use(ranks_of(trainer))
        self._note_weights(are_new=False)
        callbacks, averager = of_lightning.callbacks(trainer), averaging.last_averager(trainer)
        if averager is not None and callbacks.index(self) < averager:
            # The last reading must follow the averaged weights' arrival. A new list, as Lightning is walking this one.
            others = [callback for callback in callbacks if callback is not self]
            trainer.callbacks = [*others[:averager], self, *others[averager:]]  # type: ignore[attr-defined]
        monitors = [c for c in callbacks if isinstance(c, LipschitzMonitor)]
        if any(other is not self and other._prefix == self._prefix for other in monitors):
            rank_zero_warn(
                f"Two monitors log to '{self._prefix}/sigma_max' and '{self._prefix}/log10_product', which mixes "
                "their values. Give each its own `prefix`."
            )

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._monitoring.release()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rank_zero_info(self._monitoring.watch(pl_module).describe("LipschitzMonitor"))
        if self._auditor:
            self._auditor.network(pl_module)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._auditor:  # Not earlier, so that no forward pass comes before the constraints.
            self._auditor.try_example(pl_module)
        self._monitoring.note_zeros(pl_module)
        self._open(trainer, pl_module)
        # Panels need a reading, which all ranks take together, but only the first rank need have a logger.
        has_display = any(display_for(logger).has_panels for logger in trainer.loggers)
        self._shows_panels = self._has_panels and self._monitoring.ranks.from_first(has_display)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._note_weights(are_new=True)
        if self._interval is None:
            is_due = schedule.is_logging_batch(trainer)
        else:
            is_due = (trainer.fit_loop.total_batch_idx + 1) % self._interval == 0
        if is_due or self._wants_first_reading:
            self._log(trainer, pl_module, of_lightning.logger_step(trainer))
        if keys := schedule.keys_read_after_batch(trainer):
            self._serve(keys, trainer, pl_module, of_lightning.logger_step(trainer))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._serve(schedule.keys_read_after_epoch(trainer), trainer, pl_module, _last_step(trainer))
        if (trainer.current_epoch + 1) % self._epochs == 0:
            self._log_epoch(trainer, pl_module)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if averaging.last_averager(trainer) is not None:
            self._note_weights(are_new=True)
        if self._has_unlogged_batches:
            self._log(trainer, pl_module, _last_step(trainer))
        if self._has_unshown_epochs:
            self._log_epoch(trainer, pl_module)
        self._monitoring.dashboard.close()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._monitoring.watch(pl_module)
            self._open(trainer, pl_module)
        else:
            self._serve(schedule.keys_read_after_epoch(trainer), trainer, pl_module, of_lightning.logger_step(trainer))

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._log(trainer, pl_module, of_lightning.logger_step(trainer))
            self._log_bounds(trainer, pl_module, of_lightning.logger_step(trainer))

    on_test_start = on_validation_start
    on_test_end = on_validation_end

    def _note_weights(self, *, are_new: bool) -> None:
        self._has_unlogged_batches = self._has_unaudited_batches = self._has_unshown_epochs = are_new

    def _serve(self, keys: Sequence[str | None], trainer: Trainer, module: LightningModule, step: int) -> None:
        """Whatever reads a key between readings must not find it missing or stale. None stands for any σ₁."""
        start = f"{self._prefix}/"
        watched = {key and key.removeprefix(start) for key in keys if key is None or key.startswith(start)}
        if self._has_unlogged_batches and watched - _BOUNDS:
            self._log(trainer, module, step)
        if self._has_unaudited_batches and watched & _BOUNDS:
            self._log_bounds(trainer, module, step)

    def _open(self, trainer: Trainer, module: LightningModule) -> None:
        settings = run_facts.settings(of_lightning.callbacks(trainer), module)
        self._monitoring.dashboard.open(trainer.loggers if trainer.is_global_zero else (), settings)

    def _log(self, trainer: Trainer, module: LightningModule, step: int) -> None:
        self._has_unlogged_batches = False
        _publish(trainer, self._monitoring.log(module, step))

    def _log_bounds(self, trainer: Trainer, module: LightningModule, step: int) -> None:
        self._has_unaudited_batches = False
        _publish(trainer, self._monitoring.log_bounds(module, step))

    def _log_epoch(self, trainer: Trainer, module: LightningModule) -> None:
        self._has_unshown_epochs = False
        if self._has_unaudited_batches:
            self._log_bounds(trainer, module, _last_step(trainer))
        if self._shows_panels and (reading := self._monitoring.read(module)).sigmas:
            self._monitoring.dashboard.log_panels(reading, run_facts.gradient_norms(module), _last_step(trainer))


def _publish(trainer: Trainer, values: Mapping[str, float]) -> None:
    # Not `self.log`, which would send each value again at later steps, as if it were new.
    tensors = dict(zip(values, torch.tensor(list(values.values()), dtype=torch.float64, device="cpu"), strict=True))
    trainer.callback_metrics.update(tensors)
    trainer.logged_metrics.update(tensors)


def _last_step(trainer: Trainer) -> int:
    """After an epoch, Lightning's counter has already moved past the last batch."""
    return max(of_lightning.logger_step(trainer) - 1, 0)
