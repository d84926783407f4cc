"""Both constraints outside a plain fit: evaluation, a second fit, interruptions and broken weights."""

import copy
import pickle
import warnings

import pytest
import pytorch_lightning
import torch
from torch import nn

from lightning_lip import SpectralNormalization
from tests.helpers import (
    AtBatch,
    Regressor,
    adam,
    assert_same_weights,
    largest_sigma,
    make_loader,
    make_trainer,
    mlp,
)


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_evaluation_on_its_own_constrains_a_fresh_model_and_says_so(case, method):
    model = Regressor()
    seen = case.watch(model.net)
    with pytest.warns(UserWarning, match=r"changed 'net.0.weight'.*before evaluating"):
        getattr(make_trainer(case.make(), limit_val_batches=5), method)(model, make_loader())
    assert len(seen) == 5
    case.check(model, seen)
    case.fit(model)


def test_evaluation_leaves_a_trained_model_as_it_is(case):
    model = Regressor()
    trainer = case.fit(model)
    trainer.save_checkpoint("model.ckpt")
    trained = copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*before evaluating")
        trainer.test(model, make_loader())
        make_trainer(case.make()).test(model, make_loader())
        make_trainer(case.make()).test(model, make_loader(), ckpt_path="model.ckpt")
    assert_same_weights(model, trained)


@pytest.mark.parametrize("widths", [(20, 40, 32, 3), (20, 24, 3)])
def test_a_callback_handed_a_new_model_starts_afresh(case, widths):
    callback = case.make()
    make_trainer(callback).fit(Regressor(), make_loader())
    model, reference = Regressor(mlp(*widths, seed=5)), Regressor(mlp(*widths, seed=5))
    make_trainer(callback).fit(model, make_loader())
    case.fit(reference)
    assert_same_weights(model, reference)


def test_a_second_fit_continues_the_first(case):
    model, reference = (Regressor(optimizer=lambda p: torch.optim.SGD(p, lr=0.1)) for _ in range(2))
    callback = case.make()
    for _ in range(2):
        make_trainer(callback).fit(model, make_loader())
    case.fit(reference, max_epochs=4)
    assert_same_weights(model, reference)


def test_weights_that_the_modules_own_hook_sets_are_constrained(case):
    class Reinitializing(Regressor):
        def on_train_start(self):
            nn.init.normal_(self.net[0].weight)

    case.fit(Reinitializing())


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_an_exception_in_mid_step_leaves_the_weights_constrained(case, error, when):
    class Failing(torch.optim.SGD):
        def step(self, closure):
            closure()
            if when == "post":
                super().step()
            raise error

    model, trainer = Regressor(optimizer=lambda p: Failing(p, lr=5.0)), make_trainer(case.make())
    with pytest.raises(SystemExit if error is KeyboardInterrupt else error):
        trainer.fit(model, make_loader())
    case.check(model)
    assert "step" not in vars(trainer.optimizers[0])


def test_the_callback_and_the_optimizer_pickle_during_training(case):
    def pickle_both(trainer, _):
        copies.extend(pickle.loads(pickle.dumps(item)) for item in (trainer.callbacks[0], trainer.optimizers[0]))

    copies = []
    make_trainer(case.make(), AtBatch(3, pickle_both)).fit(Regressor(), make_loader())
    assert "step" not in vars(copies[1])
    model, reference = Regressor(), Regressor()
    make_trainer(copies[0]).fit(model, make_loader())
    case.fit(reference)
    assert_same_weights(model, reference)


def test_pytorch_lightning_imports(case):
    class Standalone(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, batch_idx):
            return nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return adam(self.parameters())

    model, reference = Standalone(), Regressor()
    make_trainer(case.make(), trainer_class=pytorch_lightning.Trainer).fit(model, make_loader())
    case.fit(reference)
    assert_same_weights(model, reference)


def test_non_finite_weights_are_reported_by_name(case):
    model = Regressor()
    poison = AtBatch(2, lambda *_: model.net[2].weight.data.fill_(torch.nan))
    with pytest.warns(UserWarning, match=r"'net.2.weight'.* holds NaN"):
        make_trainer(case.make(), poison).fit(model, make_loader())
    with pytest.raises(ValueError, match=r"cannot start.*'net.2.weight'"):
        make_trainer(case.make()).fit(model, make_loader())


@pytest.mark.parametrize("n_vectors", [1, 16])
def test_non_finite_weights_do_not_poison_the_vectors(n_vectors):
    model = Regressor(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1e-4))
    callback, healthy = SpectralNormalization(n_vectors=n_vectors), mlp(seed=3).state_dict()
    poison = AtBatch(2, lambda *_: model.net[2].weight.data.fill_(torch.nan))
    vectors = []

    def heal(*_):
        vectors.extend(callback.u.values())
        model.net.load_state_dict(healthy)

    make_trainer(callback, poison, AtBatch(4, heal), max_epochs=30).fit(model, make_loader())
    assert all(u.isfinite().all() for u in vectors)
    assert largest_sigma(model) == pytest.approx(1.0, abs=0.02)
