"""When the monitor reads the model, and what it reads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from typing_extensions import override

from lightning_lip import arguments, saved_state
from lightning_lip.callbacks import averaging, surroundings
from lightning_lip.callbacks.auditing import Auditor
from lightning_lip.callbacks.schedule import is_logging_batch
from lightning_lip.callbacks.selecting import SelectingCallback
from lightning_lip.internals import of_lightning
from lightning_lip.metrics.layer_spectral_norm import LayerSpectralNorm
from lightning_lip.reporting.dashboard import Dashboard, Reading
from lightning_lip.reporting.displays import display_for
from lightning_lip.reporting.history import History, worst
from lightning_lip.spectrum.drift import replica_drifts
from lightning_lip.spectrum.ranks import Ranks, check_strategy
from lightning_lip.weights.batch import frobenius_norms
from lightning_lip.weights.coverage import Coverage, weight_matrices
from lightning_lip.weights.selection import Patterns

# Above the rounding by which two kinds of device may differ in one product.
_MAX_DRIFT = 1e-5
_BOUNDS = {"lower_bound", "upper_bound"}


class LipschitzMonitor(SelectingCallback):
    """Log an estimate of each chosen weight's σ₁ to all of the Trainer's loggers, and change nothing.

    The keys are `<prefix>/sigma/<weight name>`, with slashes for the name's dots, `<prefix>/sigma_max`,
    `<prefix>/log10_product` and more. They also reach `trainer.callback_metrics`. The product is no bound: its
    factors are estimates from below, and it knows nothing of how the layers are connected.

    Args:
        include: Dotted paths or globs of the weights to watch. By default, all.
        exclude: Dotted paths or globs to leave out.
        conv: `"reshape"` measures a kernel flattened to a matrix, and `"operator"` the convolution itself.
        every_n_batches: Training batches between readings. By default it follows the Trainer's
            `log_every_n_steps`. The end of a fit, of `validate` and of `test` also gets a reading.
        module: The dotted path of the submodule whose bounds are logged. By default, the LightningModule.
        example_input: A tensor or a shape, with the batch on axis 0. With it, `audit` runs at each epoch's end.
        prefix: The start of each key.
        alert_above: A σ₁ past which to warn, and to send a W&B alert.
        panels: Whether W&B and TensorBoard get histograms, a heat map and a table at each epoch's end.
        every_n_epochs: Epochs between panels, and between audits. The last epoch always gets them.
        max_curves: The most weights that get curves of their own. Past it they are evenly spaced.

    Example:
        >>> monitor = LipschitzMonitor(include="critic", module="critic", example_input=(1, 64), alert_above=1.1)
        >>> trainer = Trainer(callbacks=[monitor])
    """

    def __init__(
        self,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        conv: str = "reshape",
        every_n_batches: arguments.Count | None = None,
        module: str | None = None,
        example_input: Sequence[arguments.Count] | Tensor | None = None,
        prefix: str = "lipschitz",
        alert_above: float | None = None,
        panels: bool = True,
        every_n_epochs: arguments.Count = 1,
        max_curves: arguments.Count = 100,
    ) -> None:
        super().__init__(include, exclude)
        self._conv = conv
        self._interval = None if every_n_batches is None else arguments.count("every_n_batches", every_n_batches)
        self._auditor = None if module is None and example_input is None else Auditor(module, example_input)
        self._prefix = arguments.text("prefix", prefix, "lipschitz").rstrip("/")
        self._alert_above = None if alert_above is None else arguments.positive("alert_above", alert_above)
        self._has_panels = arguments.flag("panels", panels)
        self._epochs = arguments.count("every_n_epochs", every_n_epochs)
        self._max_curves = arguments.count("max_curves", max_curves)
        self._start_afresh(Ranks())
        self._history = self._dashboard.history

    def _start_afresh(self, ranks: Ranks) -> None:
        include, exclude = self._selection.include or None, self._selection.exclude
        self._metric = LayerSpectralNorm(
            include=include, exclude=exclude, conv=self._conv, sync_on_compute=ranks.are_many
        )
        self._metric.persistent(True)
        self._dashboard = Dashboard(self._prefix, self._max_curves, self._alert_above)
        self._has_unlogged_batches = self._has_unaudited_batches = self._has_unshown_epochs = False

    @property
    def history(self) -> History:
        """The readings of the latest fit, for the functions of `lightning_lip.reporting.plots`."""
        return self._history

    @override
    def _choose(self, module: nn.Module) -> Coverage:
        return weight_matrices(module, self._selection)

    @override
    def _settings(self) -> dict[str, Any]:
        own = {"conv": str(self._conv), "every_n_batches": self._interval, "alert_above": self._alert_above}
        return {**self._selection.settings(), **own, **(self._auditor.settings() if self._auditor else {})}

    @property
    @override
    def state_key(self) -> str:
        return f"LipschitzMonitor({self._selection}, prefix={self._prefix!r})"

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_strategy(trainer, "LipschitzMonitor")
        self._start_afresh(Ranks.of(trainer))
        if stage == "fit":
            self._history = self._dashboard.history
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
        self._metric._tracker.sizes.release()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rank_zero_info(self._watch(pl_module).describe("LipschitzMonitor"))
        if self._auditor:
            self._auditor.network(pl_module)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._auditor:  # Not earlier, so that no forward pass comes before the constraints.
            self._auditor.try_example(pl_module)
        self._open(trainer, pl_module)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._note_new_weights()
        if self._interval is None:
            is_due = is_logging_batch(trainer)
        else:
            is_due = (trainer.fit_loop.total_batch_idx + 1) % self._interval == 0
        if is_due:
            self._log(trainer, pl_module, of_lightning.logger_step(trainer))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._serve_watchers(trainer, pl_module, _last_step(trainer))
        if (trainer.current_epoch + 1) % self._epochs == 0:
            self._log_epoch(trainer, pl_module)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if averaging.last_averager(trainer) is not None:
            self._note_new_weights()
        if self._has_unlogged_batches:
            self._log(trainer, pl_module, _last_step(trainer))
        if self._has_unshown_epochs:
            self._log_epoch(trainer, pl_module)
        self._dashboard.close()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._watch(pl_module)
            self._open(trainer, pl_module)
        else:
            self._serve_watchers(trainer, pl_module, of_lightning.logger_step(trainer))

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._log(trainer, pl_module, of_lightning.logger_step(trainer))
            self._log_bounds(trainer, pl_module, of_lightning.logger_step(trainer))

    on_test_start = on_validation_start
    on_test_end = on_validation_end

    def _note_new_weights(self) -> None:
        self._has_unlogged_batches = self._has_unaudited_batches = self._has_unshown_epochs = True

    def _serve_watchers(self, trainer: Trainer, module: LightningModule, step: int) -> None:
        """Early stopping and checkpoints check their key between readings, and must not find it missing or stale."""
        keys = [str(getattr(callback, "monitor", "")) for callback in of_lightning.callbacks(trainer)]
        watched = {key.removeprefix(f"{self._prefix}/") for key in keys if key.startswith(f"{self._prefix}/")}
        if self._has_unlogged_batches and watched - _BOUNDS:
            self._log(trainer, module, step)
        if self._has_unaudited_batches and watched & _BOUNDS:
            self._log_bounds(trainer, module, step)

    def _watch(self, module: LightningModule) -> Coverage:
        coverage = self._choose(module)
        self._metric._tracker.watch(coverage.weights)
        return coverage

    def _open(self, trainer: Trainer, module: LightningModule) -> None:
        self._dashboard.open(trainer.loggers if trainer.is_global_zero else (), surroundings.settings(trainer, module))

    def _read(self, module: LightningModule) -> Reading:
        self._metric.update(module)
        sigmas = {name: sigma.item() for name, sigma in self._metric.compute().items()}
        weights = [weight for weight in self._watch(module).weights if weight.name in sigmas]
        norms = frobenius_norms(weights)
        return Reading(weights, sigmas, {name: sigma and (norms[name] / sigma) ** 2 for name, sigma in sigmas.items()})

    def _publish(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        # Not `self.log`, which would send each value again at later steps, as if it were new.
        tensors = dict(zip(values, torch.tensor(list(values.values()), dtype=torch.float64, device="cpu"), strict=True))
        trainer.callback_metrics.update(tensors)
        trainer.logged_metrics.update(tensors)

    def _log(self, trainer: Trainer, module: LightningModule, step: int) -> None:
        self._has_unlogged_batches = False
        reading = self._read(module)
        if not reading.sigmas:  # Every chosen layer waits for its first input.
            return
        logarithms = (math.log10(sigma) if sigma else -math.inf for sigma in reading.sigmas.values())
        totals = {"sigma_max": worst(reading.sigmas.values()), "log10_product": sum(logarithms)}
        if (share := surroundings.clipped_share(trainer)) is not None:
            totals["clipped_share"] = share
        if trainer.world_size > 1 and (drifts := replica_drifts(self._choose(module).weights, Ranks.of(trainer))):
            totals["replica_drift"] = worst(drifts.values())
            self._dashboard.alert(
                "Replicas have drifted apart",
                [name for name, drift in drifts.items() if drift > _MAX_DRIFT],
                "has drifted apart between ranks, and its logged σ₁ is rank 0's. Look for code that changes "
                "weights or gradients on some ranks only.",
            )
        totals = {f"{self._prefix}/{name}": value for name, value in totals.items()}
        self._publish(trainer, {**self._dashboard.per_layer(reading, reading.sigmas), **totals})
        self._dashboard.log_reading(reading, totals, step)

    def _log_bounds(self, trainer: Trainer, module: LightningModule, step: int) -> None:
        self._has_unaudited_batches = False
        if self._auditor and (bounds := self._auditor.bounds(trainer, module)):
            values = {f"{self._prefix}/lower_bound": bounds[0], f"{self._prefix}/upper_bound": bounds[1]}
            self._dashboard.history._add_bounds(step, *bounds)
            self._publish(trainer, values)
            self._dashboard.log(values, step)

    def _log_epoch(self, trainer: Trainer, module: LightningModule) -> None:
        self._has_unshown_epochs = False
        if self._has_unaudited_batches:
            self._log_bounds(trainer, module, _last_step(trainer))
        if self._has_panels and any(display_for(logger).has_panels for logger in trainer.loggers):
            reading = self._read(module)
            if reading.sigmas:
                self._dashboard.log_panels(reading, surroundings.gradient_norms(module), _last_step(trainer))

    @override
    def state_dict(self) -> dict[str, Any]:
        return {**self._metric.state_dict()["state"], "history": asdict(self._dashboard.history)}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved_state.check_version(state_dict, "LipschitzMonitor")
        self._metric.load_state_dict({"state": state_dict})
        self._history = self._dashboard.history = History(**state_dict["history"])


def _last_step(trainer: Trainer) -> int:
    """After an epoch, Lightning's counter has already moved past the last batch."""
    return max(of_lightning.logger_step(trainer) - 1, 0)
