"""An audit leaves the model as it was, whatever its forward pass does."""

import copy
import functools
import math
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from lightning_lip import EmpiricalLipschitz, LipschitzMonitor, audit
from tests.bounds.helpers import Function
from tests.helpers import Regressor, assert_same_weights, make_loader, make_trainer, mlp


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x.mul_(2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_model_the_input_and_the_generator_are_left_as_they_were(context):
    normalized = parametrizations.spectral_norm(nn.Linear(4, 4)), nn.utils.spectral_norm(nn.Linear(4, 4))
    model = Regressor(nn.Sequential(Counting(), *normalized, nn.BatchNorm1d(4), nn.Dropout().eval(), nn.Softsign()))
    x = torch.randn(3, 4)
    before, modes = copy.deepcopy((model.state_dict(), x, torch.get_rng_state())), [m.training for m in model.modules()]
    with context():
        report = audit(model, x)
    assert 0 < report.lower_bound <= report.upper_bound < math.inf
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert [m.training for m in model.modules()] == modes
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not model.net[-1]._forward_hooks
    model(x).sum().backward()


class Restless(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.count, self.draws = 0, []

    def forward(self, x):
        self.count += 1
        self.draws.append(random.random())
        self.weight.data *= 0.99
        self.features = super().forward(x)
        return self.features


@pytest.mark.filterwarnings("ignore:There is no upper bound")
@pytest.mark.parametrize("measure", [audit, EmpiricalLipschitz()])
def test_so_are_parameters_attributes_and_pythons_generator(measure):
    model = Restless()
    weight, before, generator = model.weight, copy.deepcopy(model), random.getstate()
    measure(model, torch.randn(2, 4))
    assert_same_weights(model, before)
    assert model.weight is weight
    assert (model.count, model.draws, hasattr(model, "features")) == (0, [], False)
    assert random.getstate() == generator


def test_a_cache_outside_the_model_gets_real_tensors():
    positions = functools.cache(lambda count: torch.arange(float(count)))
    assert audit(Function(lambda x: x * positions(4)), torch.randn(1, 4)).upper_bound == pytest.approx(3)
    assert positions(4).tolist() == [0, 1, 2, 3]


def test_tied_weights_stay_tied():
    model = mlp(4, 4, 4)
    model[2].weight = model[0].weight
    audit(model, torch.randn(1, 4))
    assert model[2].weight is model[0].weight


class Adapted(nn.Linear):
    """Merges a low-rank term into its weight for evaluation, as LoRA layers do."""

    def __init__(self):
        super().__init__(20, 3)
        self.down, self.up = nn.Parameter(torch.randn(2, 20)), nn.Parameter(torch.zeros(3, 2))
        self.is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).data
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.is_merged else x @ self.down.T @ self.up.T)


def test_auditing_during_a_fit_does_not_change_a_layer_that_overrides_train():
    def fit(*callbacks):
        torch.manual_seed(0)
        model = Regressor(Adapted())
        make_trainer(*callbacks, max_epochs=3).fit(model, make_loader())
        return model

    plain = fit()
    assert plain.net.up.any()
    assert_same_weights(fit(LipschitzMonitor(example_input=(1, 20))), plain)


def test_what_a_forward_pass_logs_during_an_audit_is_dropped():
    class Logging(Regressor):
        def forward(self, x):
            self.log("size", float(len(x)))
            return self.net(x)

        def training_step(self, batch):
            return self(batch[0]).mean()

    model, trainer = Logging(), make_trainer(LipschitzMonitor(example_input=(1, 20)), max_epochs=1)
    trainer.fit(model, make_loader())
    assert audit(model, torch.zeros(1, 20), steps=1).upper_bound < math.inf
    assert trainer.callback_metrics["size"] > 2
