"""How each kind of logger shows what is not a plain number."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_lip.class_names import nearest_class
from lightning_lip.internals import of_lightning
from lightning_lip.reporting.distributions import bin_edges
from lightning_lip.reporting.history import History

Rows = Sequence[Sequence[Any]]

_BINS = 64
# W&B drops an alert that comes within this time of another with its title. It takes 0 for its default, a minute.
_ALERT_WAIT_SECONDS = 0.001


class Display:
    """A logger that takes numbers alone. Each method is one panel."""

    has_panels = False

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def settings(self, key: str, settings: Mapping[str, Any]) -> None: ...

    def keep_maxima(self, keys: Sequence[str]) -> None:
        """Have the summary hold the largest value of these curves."""

    def maxima(self, values: Mapping[str, float]) -> None:
        """Add to the summary the largest values of keys that have no curve."""

    def alert(self, title: str, text: str) -> None: ...

    def histograms(self, samples: Mapping[str, Tensor], step: int) -> None: ...

    def figure(self, key: str, figure: Any, step: int) -> None: ...

    def table(self, key: str, columns: Sequence[str], rows: Rows, step: int) -> None: ...

    def bounds(self, key: str, history: History, step: int) -> None: ...


class WandbDisplay(Display):
    """All goes through `log_metrics`, which adds Lightning's step axis. W&B drops rows that name a step themselves."""

    has_panels = True

    def _log(self, step: int, make: Callable[[Any], Mapping[str, Any]]) -> None:
        import wandb

        self.logger.log_metrics(make(wandb), step=step)

    def settings(self, key: str, settings: Mapping[str, Any]) -> None:
        self.logger.experiment.config.update({key: settings}, allow_val_change=True)

    def keep_maxima(self, keys: Sequence[str]) -> None:
        run = self.logger.experiment
        axis = "global_step" if run.settings.sync_tensorboard else "trainer/global_step"
        for key in keys:  # Each by its exact name, since any glob would compete with Lightning's "*".
            run.define_metric(of_lightning.wandb_key(self.logger, key), step_metric=axis, summary="max,last")

    def maxima(self, values: Mapping[str, float]) -> None:
        summary = {of_lightning.wandb_key(self.logger, key): {"max": value} for key, value in values.items()}
        self.logger.experiment.summary.update(summary)

    def alert(self, title: str, text: str) -> None:
        self.logger.experiment.alert(title=title, text=text, level="WARN", wait_duration=_ALERT_WAIT_SECONDS)

    def histograms(self, samples: Mapping[str, Tensor], step: int) -> None:
        counted = {key: np.histogram(values.numpy(), bin_edges(values, _BINS)) for key, values in samples.items()}
        self._log(step, lambda wandb: {key: wandb.Histogram(np_histogram=each) for key, each in counted.items()})

    def figure(self, key: str, figure: Any, step: int) -> None:
        self._log(step, lambda wandb: {key: wandb.Image(figure)})

    def table(self, key: str, columns: Sequence[str], rows: Rows, step: int) -> None:
        self._log(step, lambda wandb: {key: wandb.Table(columns=list(columns), data=list(rows))})

    def bounds(self, key: str, history: History, step: int) -> None:
        steps, *series = map(list, zip(*history.bounds, strict=True))
        options = {
            "keys": ["lower bound", "upper bound"],
            "title": "Lipschitz constant",
            "xname": "trainer/global_step",
        }
        self._log(step, lambda wandb: {key: wandb.plot.line_series(steps, series, **options)})


class TensorBoardDisplay(Display):
    has_panels = True

    def histograms(self, samples: Mapping[str, Tensor], step: int) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # It also stores sums, which no panel shows.
            for key, values in samples.items():
                self.logger.experiment.add_histogram(key, values.numpy(), step, bins=bin_edges(values, _BINS))

    def figure(self, key: str, figure: Any, step: int) -> None:
        self.logger.experiment.add_figure(key, figure, step, close=False)

    def table(self, key: str, columns: Sequence[str], rows: Rows, step: int) -> None:
        cells = [
            [f"{cell:.4g}" if isinstance(cell, float) else " ".join(str(cell).split()) for cell in row]
            for row in (columns, *rows)
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        # Indented, so that Markdown reads it as a block of code and leaves the names alone.
        self.logger.experiment.add_text(
            key, "\n".join("    " + "  ".join(map(str.ljust, row, widths)) for row in cells), step
        )

    def bounds(self, key: str, history: History, step: int) -> None:
        from lightning_lip.reporting import plots

        self.figure(key, plots.bounds(history), step)


_DISPLAYS = {"WandbLogger": WandbDisplay, "TensorBoardLogger": TensorBoardDisplay}


def display_for(logger: Any) -> Display:
    name = nearest_class(logger, _DISPLAYS)
    return (_DISPLAYS[name] if name else Display)(logger)
