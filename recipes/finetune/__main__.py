"""Run with `python -m recipes.finetune`, or add `--config recipes/finetune/<method>.yaml`."""

from pathlib import Path

from recipes import running
from recipes.finetune.data import Text
from recipes.finetune.model import LanguageModel


def main() -> None:
    cli = running.train(LanguageModel, Text, Path(__file__).with_name("full_capped.yaml"), from_data=["pretrained"])
    (results,) = cli.trainer.validate(cli.model, datamodule=cli.datamodule, verbose=False)
    if cli.trainer.is_global_zero:
        growths = cli.model.growths()
        figures = {"Largest growth of σ₁": float(growths.max()), "Median growth": float(growths.median())}
        running.print_figures({"Validation loss": results["val_loss"], **figures})
        running.finish(cli.trainer)


if __name__ == "__main__":
    main()
