"""Run with `python -m recipes.finetune.compare`, for a table and a figure. Other options go to every run."""

import argparse
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from matplotlib.figure import Figure
from typing_extensions import override

from recipes.compare import runs
from recipes.finetune.data import PRETRAINED, Text
from recipes.finetune.model import LanguageModel
from recipes.tables import print_table

# Each is a config, and its rate if that is not the config's.
METHODS = {
    "Full, a sound rate": ("full_no_control", 1e-4),
    "Full": ("full_no_control", None),
    "Full, capped": ("full_capped", None),
    "LoRA, a sound rate": ("lora_no_control", 1e-3),
    "LoRA": ("lora_no_control", None),
    "LoRA, capped": ("lora_capped", None),
}


class Run(Callback):
    """Fits a config, and keeps what it showed."""

    def __init__(self, cli: Any) -> None:
        self.losses: list[float] = []
        self.growths: dict[int, float] = {}
        self._interval = cli.config.trainer.log_every_n_steps
        self.before = _validate(cli)
        cli.trainer.callbacks.append(self)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            runs.fit(cli)
        steps = re.findall(r"first reading at step (\d+)", " ".join(str(each.message) for each in caught))
        self.alert = int(steps[0]) if steps else None
        self.after, self.growth = _validate(cli), float(cli.model.growths().max())

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.losses.append(float(trainer.callback_metrics["loss"]))
        if trainer.global_step % self._interval == 0:
            self.growths[trainer.global_step - 1] = float(trainer.callback_metrics["lipschitz/growth_max"])


def _validate(cli: Any) -> float:
    quiet = Trainer(devices=1, logger=False, enable_progress_bar=False)
    return quiet.validate(cli.model, datamodule=cli.datamodule, verbose=False)[0]["val_loss"]


def _plot(results: Mapping[str, Run], path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, run in results.items():
        left.plot(run.losses, label=name, linewidth=1)
        (curve,) = right.plot(list(run.growths), list(run.growths.values()))
        if run.alert in run.growths:
            right.plot(run.alert, run.growths[run.alert], "o", color=curve.get_color())
    left.set(xlabel="step", ylabel="training loss")
    right.set(xlabel="step", ylabel="growth_max, with a dot at the alert")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=90)


def rows(seeds: int, directory: Path, overrides: Sequence[str]) -> Iterator[list[str]]:
    yield ["Method", "Validation loss before", "After", "Largest growth of σ₁", "Alert at step"]
    plotted = {}
    for name, (config, rate) in METHODS.items():
        options = [*overrides, *([f"--model.learning_rate={rate}"] if rate else [])]
        each = [Run(runs.set_up(LanguageModel, Text, config, seed, *options)) for seed in range(seeds)]
        plotted[name] = each[0]
        cells = [(f"{r.after:.2f}", f"{r.growth:.2f}", "none" if r.alert is None else str(r.alert)) for r in each]
        yield [name, f"{each[0].before:.2f}", *map(", ".join, zip(*cells, strict=True))]
    _plot(plotted, directory / "finetune.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default=PRETRAINED)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--directory", type=Path, default=Path("runs/compare"), help="for the figure")
    options, overrides = parser.parse_known_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    logging.disable(logging.INFO)
    options.directory.mkdir(parents=True, exist_ok=True)
    overrides += [f"--{part}.pretrained={options.pretrained}" for part in ("model", "data")]
    print_table("finetune", rows(options.seeds, options.directory, overrides))
    print(f"\nThe figure is in {options.directory}.")


if __name__ == "__main__":
    main()
