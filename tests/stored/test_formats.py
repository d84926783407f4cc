"""A checkpoint of each released format still opens whole. The stored files must never be rewritten."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_lip import (
    GradientPenalty,
    LayerSpectralNorm,
    LipschitzMixin,
    LipschitzMonitor,
    SpectralNormalization,
    SpectralPenalty,
    WeightClipping,
)
from tests.helpers import Regressor, make_loader, make_trainer


class Everything(LipschitzMixin, Regressor):
    """Each kind of state that a checkpoint can hold."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Conv1d(1, 2, 3), nn.Flatten(), nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 3)))
        self.metric = LayerSpectralNorm(n_vectors=2)
        self.metric.persistent(True)

    def configure_penalties(self):
        return [GradientPenalty(0.1, every_n_steps=3), SpectralPenalty(include="net.4")]

    def configure_callbacks(self):
        normalization = SpectralNormalization(include=["net.0", "net.2"], conv="operator")
        return [normalization, WeightClipping(0.4, include="net.4"), LipschitzMonitor(example_input=(1, 1, 6))]

    def on_train_epoch_end(self):
        self.metric.update(self)


def fit(epochs, **options):
    trainer = make_trainer(max_epochs=epochs, accelerator="cpu")
    trainer.fit(Everything(), make_loader((1, 6)), **options)
    return trainer


def flattened(value, path=()):
    if not isinstance(value, dict):
        return {path: value.tolist() if isinstance(value, torch.Tensor) else value}
    return {inner: leaf for key, item in value.items() for inner, leaf in flattened(item, (*path, key)).items()}


@pytest.mark.parametrize("version", [1])
def test_it_loads_whole_and_trains_on(version):
    shutil.copy(Path(__file__).with_name(f"format_{version}.ckpt"), "stored.ckpt")
    fit(1, ckpt_path="stored.ckpt", weights_only=True).save_checkpoint("again.ckpt")
    stored, again = torch.load("stored.ckpt"), torch.load("again.ckpt")
    for part in ("callbacks", "lipschitz_penalties", "state_dict"):
        expected, found = flattened(stored[part]), flattened(again[part])
        assert len(expected) > 10
        assert {path: found.get(path) for path in expected} == expected
    assert fit(2, ckpt_path="stored.ckpt", weights_only=True).global_step == 10


def test_objects_that_were_pickled_whole_keep_their_state_and_train_on():
    """As `save_hyperparameters` stores them. Beside each object lies its `state_dict` from the same release."""
    stored = torch.load(Path(__file__).with_name("format_1_objects.pt"), weights_only=False)
    for name, (component, state) in stored["objects"].items():
        expected, found = flattened(state), flattened(component.state_dict())
        assert {path: found.get(path) for path in expected} == expected, name
    objects = {name: component for name, (component, _) in stored["objects"].items()}
    callbacks = [objects[name] for name in ("normalization", "clipping", "monitor")]
    assert [callback.state_key for callback in callbacks] == stored["keys"]
    assert (objects["normalization"].target, objects["clipping"].value) == (0.8, 0.3)

    model = Everything()
    model.load_state_dict(stored["weights"])
    model.metric, model.configure_callbacks = objects["metric"], lambda: callbacks
    model.configure_penalties = lambda: [objects["gradient"], objects["spectral"]]
    trainer = make_trainer(max_epochs=1, accelerator="cpu")
    trainer.fit(model, make_loader((1, 6)))
    assert torch.linalg.matrix_norm(model.net[2].weight, 2).item() == pytest.approx(0.8, rel=0.01)
    assert model.net[4].weight.abs().max() <= 0.3
    assert trainer.callback_metrics["lipschitz/upper_bound"] > 0
