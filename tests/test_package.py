"""What installing and importing the package does, and does not do."""

import importlib.metadata
import importlib.resources
import subprocess
import sys


def test_it_adds_no_callback_to_other_peoples_trainers():
    assert not importlib.metadata.distribution("lightning-lip").entry_points


def test_it_ships_its_types():
    assert (importlib.resources.files("lightning_lip") / "py.typed").is_file()


def test_a_monitored_fit_needs_no_wandb_transformers_or_triton():
    program = """
import sys, lightning, pytest
# From here on, as if these were not installed. Where they are, Lightning's own import loads them.
extras = "transformers", "triton"
sys.modules.update(dict.fromkeys(name for name in [*sys.modules, *extras] if name.startswith(extras)))
import lightning_lip
from lightning_lip import *
from lightning.pytorch.demos.boring_classes import BoringModel
logger, monitor = lightning.pytorch.loggers.CSVLogger("."), lightning_lip.LipschitzMonitor()
lightning.Trainer(max_epochs=1, devices=1, logger=logger, callbacks=[monitor]).fit(BoringModel())
assert "wandb" not in sys.modules
assert "lightning_lip.callbacks.hugging_face" not in sys.modules
with pytest.raises(ImportError, match="needs the `transformers` extra"):
    from lightning_lip import TransformersCallback
with pytest.raises(ImportError, match="needs the `triton` extra"):
    SpectralNormalization(backend="triton")
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
