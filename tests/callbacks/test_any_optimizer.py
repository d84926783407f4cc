"""Optimizers that Lightning does not know of, or that do more than step."""

import copy

import lightning as L
import pytest
import schedulefree
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lip import SpectralNormalization
from tests.helpers import (
    ManualRegressor,
    Regressor,
    adam,
    assert_same_layers,
    assert_same_weights,
    doubles,
    make_loader,
    make_trainer,
    mlp,
    parametrized,
    svd_sigmas,
)


def assert_follows_torch(make_module, tolerance=1e-8, **options):
    ours, theirs = make_module(mlp().double()), make_module(parametrized(mlp().double()))
    for model, callbacks in ((ours, [SpectralNormalization(exact=True)]), (theirs, [])):
        make_trainer(*callbacks, precision="64-true", **options).fit(model, doubles(), doubles())
    assert_same_layers(ours.net, theirs.net, tolerance)


class Resets(ManualRegressor):
    def training_step(self, batch, batch_idx):
        if batch_idx in (0, 3):
            self.own = adam(self.parameters())
        self.own.zero_grad()
        self.manual_backward(self.loss(batch))
        self.own.step()


class ResetsInTheTrainer(ManualRegressor):
    def training_step(self, batch, batch_idx):
        if batch_idx == 3:
            self.trainer.strategy.setup_optimizers(self.trainer)
        super().training_step(batch, batch_idx)


class StepsInBackward(ManualRegressor):
    def configure_optimizers(self):
        optimizers = {parameter: adam([parameter]) for parameter in self.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step)

    def training_step(self, batch, batch_idx):
        self.loss(batch).backward()


class BindsItsStep(ManualRegressor):
    wrap = staticmethod(lambda step: step)

    def configure_optimizers(self):
        optimizer = adam(self.parameters())
        self.step = self.wrap(optimizer.step)
        return optimizer

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        self.step()


class CompilesItsStep(BindsItsStep):
    wrap = staticmethod(lambda step: torch.compile(step, backend="aot_eager"))


class StepsTwice(ManualRegressor):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.optimizers().step()


class WritesGradients(ManualRegressor):
    """Into the same tensors each time, with no backward pass that reaches `.grad`."""

    def training_step(self, batch, batch_idx):
        parameters = list(self.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(self.loss(batch), parameters), strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.copy_(gradient)
        self.optimizers().step()
        self.optimizers().step()


class ScheduleFree(Regressor):
    def configure_optimizers(self):
        return schedulefree.AdamWScheduleFree(self.parameters(), lr=0.01)

    def on_train_batch_start(self, *_):
        self.optimizers().train()

    def on_validation_start(self):
        self.optimizers().eval()

    def on_save_checkpoint(self, checkpoint):
        self.optimizers(use_pl_optimizer=False).eval()

    on_train_end = on_validation_start


MODULES = [Resets, ResetsInTheTrainer, StepsInBackward, BindsItsStep, CompilesItsStep, StepsTwice, WritesGradients]


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore:.*configure_optimizers` returned `None`")
@pytest.mark.parametrize("module_class", [*MODULES, ScheduleFree])
class TestEachWayToStep:
    def test_holds(self, case, module_class):
        case.fit(module_class(), limit_val_batches=1)

    def test_follows_torchs_parametrization(self, module_class):
        assert_follows_torch(module_class, limit_val_batches=1, num_sanity_val_steps=0)


def test_a_schedule_free_optimizers_checkpoints_hold(case, tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=3, save_top_k=-1)
    case.fit(ScheduleFree(), saver, enable_checkpointing=True)
    assert len(list(tmp_path.glob("*.ckpt"))) == 3
    for path in tmp_path.glob("*.ckpt"):
        case.check(Regressor.load_from_checkpoint(path))


@pytest.mark.parametrize("registered", ["before", "during"])
def test_an_optimizers_own_hooks_see_constrained_weights_and_change_nothing(case, registered):
    class Hooks(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if trainer.global_step == (0 if registered == "before" else 2):
                trainer.optimizers[0].register_step_post_hook(lambda *_: seen.append(case.readings(module)))
                trainer.optimizers[0].register_step_pre_hook(lambda *_: seen.append(case.readings(module)))

    seen, model, reference = [], Regressor(), Regressor()
    case.fit(model, Hooks())
    case.fit(reference)
    assert len(seen) == (20 if registered == "before" else 16)
    case.check(model, seen)
    assert_same_weights(model, reference)


def test_an_optimizer_that_moves_weights_without_gradients(case):
    class RandomSearch(torch.optim.Optimizer):
        def step(self, closure):
            closure()
            for parameter in self.param_groups[0]["params"]:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.02)

    class Searching(ManualRegressor):
        def training_step(self, batch, batch_idx):
            self.loss(batch)
            self.optimizers().step()

    model = Searching(optimizer=lambda parameters: RandomSearch(parameters, {}))
    case.fit(model.requires_grad_(False))


@pytest.mark.parametrize("exact", [False, True])
def test_a_decaying_layer_with_no_gradient_keeps_its_direction(exact):
    class Idle(Regressor):
        def training_step(self, batch, batch_idx):
            return 0 * self.loss(batch)

    model = Idle(optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=0.5, weight_decay=1.0))
    start = copy.deepcopy(model.net)
    make_trainer(SpectralNormalization(exact=exact), max_epochs=1).fit(model, make_loader(batches=200))
    assert list(svd_sigmas(model).values()) == pytest.approx([1, 1, 1], abs=1e-4)
    torch.testing.assert_close(model.net[0].weight, parametrized(start)[0].weight, rtol=0, atol=1e-4)
