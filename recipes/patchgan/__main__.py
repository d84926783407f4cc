"""Run with `python -m recipes.patchgan`, or add `--config recipes/patchgan/no_control.yaml`."""

from pathlib import Path

import torch

from recipes import pictures, running
from recipes.patchgan.data import LabelledDigits
from recipes.patchgan.model import PatchGAN
from recipes.patchgan.networks import CLASSES
from recipes.patchgan.quality import evaluate


def main() -> None:
    cli = running.train(PatchGAN, LabelledDigits, Path(__file__).with_name("regularized.yaml"))
    if cli.trainer.is_global_zero:
        running.print_figures(evaluate(cli.model, cli.datamodule.images, cli.datamodule.labels))
        picture = Path(cli.trainer.default_root_dir, "samples.png")
        samples = cli.model.generator.synthesis(cli.model.latents(torch.arange(100) % CLASSES))
        pictures.save_sheets(
            {"Real": cli.datamodule.images[:100], "Generated, a class in each column": samples}, picture
        )
        running.finish(cli.trainer, picture)


if __name__ == "__main__":
    main()
