"""A checkpoint of each released format still opens whole. The stored files must never be rewritten."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_lip import (
    BatchNormCap,
    GradientPenalty,
    LayerSpectralNorm,
    LipschitzMixin,
    LipschitzMonitor,
    SpectralNormalization,
    SpectralPenalty,
    WeightClipping,
)
from tests.adapted import with_lora
from tests.custom_layers import mixed_network
from tests.helpers import Regressor, dense_norm, make_loader, make_trainer, svd_sigmas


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


class FineTuned(LipschitzMixin, Regressor):
    """Each kind that format 2 added."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Flatten(), nn.Linear(6, 20), nn.BatchNorm1d(20), mixed_network()))
        self.net = with_lora(self.net, ["3.4"]).requires_grad_()
        self.metric = LayerSpectralNorm(n_vectors=2)
        self.metric.persistent(True)

    def configure_penalties(self):
        return [SpectralPenalty(include="*model.1", target=0.9, relative=True)]

    def configure_callbacks(self):
        options = {"include": "*.3", "relative": True, "mode": "cap", "blocks": {"*.3.0": 2}}
        normalization = SpectralNormalization({"*": 1.01, "*.3.2": 0.9}, **options)
        return [normalization, BatchNormCap(0.8), LipschitzMonitor(alert_growth=2.0)]

    def on_train_epoch_end(self):
        self.metric.update(self)


def fit(epochs, model_class=Everything, **options):
    trainer = make_trainer(max_epochs=epochs, accelerator="cpu")
    trainer.fit(model_class(), make_loader((1, 6)), **options)
    return trainer


def flattened(value, path=()):
    if path[-1:] == ("format_version",):
        return {}
    if not isinstance(value, dict):
        return {path: value.tolist() if isinstance(value, torch.Tensor) else value}
    return {inner: leaf for key, item in value.items() for inner, leaf in flattened(item, (*path, key)).items()}


@pytest.mark.parametrize(("version", "model_class"), [(1, Everything), (2, FineTuned)])
def test_it_loads_whole_and_trains_on(version, model_class):
    shutil.copy(Path(__file__).with_name(f"format_{version}.ckpt"), "stored.ckpt")
    fit(1, model_class, ckpt_path="stored.ckpt", weights_only=True).save_checkpoint("again.ckpt")
    stored, again = torch.load("stored.ckpt"), torch.load("again.ckpt")
    for part in ("callbacks", "lipschitz_penalties", "state_dict"):
        expected, found = flattened(stored[part]), flattened(again[part])
        assert len(expected) > 10
        assert {path: found.get(path) for path in expected} == expected
    assert fit(2, model_class, ckpt_path="stored.ckpt", weights_only=True).global_step == 10


def test_a_run_from_format_1_keeps_its_guesses_and_warns_of_the_wrong_ones():
    """It was trained for an epoch with these two callbacks."""
    checkpoint = Path(__file__).with_name("format_1_guesses.ckpt")
    for epochs in (2, 3):
        model, trainer = Regressor(mixed_network()), make_trainer(SpectralNormalization(), LipschitzMonitor())
        trainer.fit_loop.max_epochs = epochs
        with pytest.warns(UserWarning, match="resumed from state of format 1") as caught:
            trainer.fit(model, make_loader(), ckpt_path=checkpoint)
        named = [str(warning.message).split()[0] for warning in caught if "format 1" in str(warning.message)]
        assert named == ["'net.0.weight'", "'net.2.weight'"]
        assert list(svd_sigmas(model).values()) == pytest.approx([1] * 3, rel=0.01)
        logged = [trainer.callback_metrics[f"lipschitz/{key}"] for key in ("sigma_max", "growth_max")]
        assert logged == pytest.approx([1, 1], rel=0.01)
        trainer.save_checkpoint(checkpoint := "again.ckpt")


def test_a_layer_that_was_pickled_with_format_1s_hook_runs():
    layer = nn.Conv1d(1, 1, 3)
    layer.register_forward_pre_hook(pickle.loads(b"clightning_lip.weights.input_sizes\n_Hook\n)R."), with_kwargs=True)
    assert layer(torch.zeros(1, 5)).shape == (1, 3)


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


@pytest.mark.parametrize("options", [{}, {"exact": True}], ids=str)
def test_whole_images_from_format_1_give_way_to_compact_state_and_the_scale_stays(options):
    """It was trained for an epoch with these two callbacks, and `n_vectors=2`."""
    checkpoint = Path(__file__).with_name("format_1_images.ckpt")
    constraint, monitor = SpectralNormalization(0.1, conv="operator", **options), LipschitzMonitor(conv="operator")
    model, stored = Regressor(nn.Conv1d(1, 1, 5, padding=2)), torch.load(checkpoint)
    make_trainer(constraint, monitor, max_epochs=1).fit(model, make_loader((1, 1030), (1, 1030)), ckpt_path=checkpoint)
    before, after = (
        state["estimates"]["net.weight"]
        for state in (stored["callbacks"][constraint.state_key], constraint.state_dict())
    )
    raw = stored["state_dict"]["net.weight"] * before["sigma"]
    torch.testing.assert_close(model.net.weight * after["sigma"], raw)
    assert (before["v"].numel(), after["v"].numel()) == (1030, 5)

    trainer = make_trainer(constraint, monitor)
    trainer.fit(model, make_loader((1, 1030), (1, 1030)), ckpt_path=checkpoint)
    assert dense_norm(model.net, (1, 1030)) == pytest.approx(0.1, rel=0.01)
    assert trainer.callback_metrics["lipschitz/sigma_max"] == pytest.approx(0.1, rel=0.01)
    assert len(monitor.history.steps) > len(stored["callbacks"][monitor.state_key]["history"]["steps"]) > 0
