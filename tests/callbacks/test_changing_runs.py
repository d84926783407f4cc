"""Runs whose parameters, optimizers or limits are not the same throughout."""

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from torch import nn

from lightning_lip import SpectralNormalization
from tests.helpers import (
    AtBatch,
    ManualRegressor,
    Regressor,
    adam,
    assert_same_layers,
    assert_same_weights,
    make_loader,
    make_trainer,
    mlp,
    parametrized,
)


def grow(trainer, model):
    model.net.append(nn.Linear(3, 3).to(model.device))
    trainer.optimizers[0].add_param_group({"params": model.net[-1].parameters()})


def replace(trainer, model):
    model.load_state_dict({name: 3 * value for name, value in model.state_dict().items()}, assign=True)
    trainer.strategy.setup_optimizers(trainer)


@pytest.mark.parametrize("change", [grow, replace])
@pytest.mark.parametrize("epoch", [0, 1])
def test_parameters_that_join_during_a_fit_are_constrained(case, change, epoch):
    class Changing(Regressor):
        def on_train_epoch_start(self):
            if self.current_epoch == epoch:
                change(self.trainer, self)

    case.fit(Changing())


def test_the_other_weights_train_on_undisturbed():
    class Growing(Regressor):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.spare = nn.Linear(3, 3).to(self.device)
                self.trainer.optimizers[0].add_param_group({"params": self.spare.parameters()})

    grown, plain = Growing(), Regressor()
    for model in (grown, plain):
        make_trainer(SpectralNormalization()).fit(model, make_loader())
    assert_same_weights(grown.net, plain.net)


@pytest.mark.parametrize("backward_passes", [1, 2])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_weight_in_two_optimizers_trains_as_under_a_parametrization(backward_passes, set_to_none):
    class Shared(ManualRegressor):
        def training_step(self, batch):
            for optimizer in self.optimizers()[:backward_passes]:
                self.zero_grad(set_to_none)
                self.manual_backward(self.loss(batch))
                optimizer.step()
            for optimizer in self.optimizers()[backward_passes:]:
                optimizer.step()

        def configure_optimizers(self):
            return adam(self.net[:3].parameters()), torch.optim.SGD(self.net[2:].parameters(), 0.05)

    model, reference = Shared(mlp().double()), Shared(parametrized(mlp().double()))
    for each, callbacks in ((model, [SpectralNormalization(exact=True)]), (reference, [])):
        make_trainer(*callbacks, precision="64-true").fit(each, make_loader())
    assert_same_layers(model.net, reference.net)


@pytest.mark.parametrize(
    "averager", [lambda: EMAWeightAveraging(decay=0.99), lambda: StochasticWeightAveraging(0.01, swa_epoch_start=1)]
)
def test_a_lowered_limit_reaches_the_averaged_weights(case, averager):
    model, constraint = Regressor(), case.make()
    limit = getattr(constraint, case.limit)
    setattr(constraint, case.limit, 3 * limit)
    seen = case.watch(model.net)
    lower = AtBatch(8, lambda *_: (setattr(constraint, case.limit, limit), seen.clear()))
    trainer = make_trainer(lower, constraint, averager(), limit_val_batches=1, max_epochs=3)
    trainer.fit(model, make_loader(), make_loader())
    case.check(model, seen, averaged=True)
