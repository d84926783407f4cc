"""Gradients written by hand, weights that meet a cap, orders of loading, and models that share a layer."""

import copy
import gc

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_lip import LipschitzMonitor, SpectralNormalization
from tests.helpers import (
    Regressor,
    adam,
    assert_same_layers,
    assert_same_weights,
    doubles,
    largest_sigma,
    make_loader,
    make_trainer,
    mlp,
    parametrized,
    train_plainly,
)


def test_gradients_that_are_written_into_those_of_a_backward_pass_are_corrected():
    net, reference = mlp().double(), parametrized(mlp().double())
    SpectralNormalization(exact=True).attach(net)
    for model in (net, reference):
        parameters, (first, *others) = list(model.parameters()), doubles()
        optimizer = adam(parameters)
        train_plainly(model, optimizer, [first])
        for x, y in others:
            gradients = torch.autograd.grad(F.mse_loss(model(x), y), parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad.copy_(gradient)
            optimizer.step()
    assert_same_layers(net, reference)


def shrink(net):
    for parameter in net.parameters():
        parameter.data.mul_(0.8)
    return copy.deepcopy(net)


def test_enforce_leaves_an_edited_weight_that_meets_the_cap():
    with SpectralNormalization(0.5, mode="cap").attach(net := mlp()) as constraint:
        train_plainly(net, adam(net.parameters()), make_loader())
        expected = shrink(net)
        constraint.enforce()
    assert_same_weights(net, expected)


def test_weights_that_are_restored_below_the_cap_end_the_fit_and_reach_the_checkpoint():
    class Restoring(L.Callback):
        def on_train_end(self, trainer, module):
            self.expected = shrink(module.net)

    model, trainer = Regressor(), make_trainer(SpectralNormalization(0.5, mode="cap"), restoring := Restoring())
    trainer.fit(model, make_loader())
    trainer.save_checkpoint("last.ckpt")
    assert_same_weights(model.net, restoring.expected)


@pytest.mark.parametrize("target", [1.0, 2.0])
def test_state_that_is_loaded_after_the_model_and_attach_resumes_the_run(target):
    net, optimizer = (net := mlp().double()), adam(net.parameters())
    constraint = SpectralNormalization().attach(net)
    constraint.target = target
    train_plainly(net, optimizer, doubles())
    resumed, other = (resumed := copy.deepcopy(net)), adam(resumed.parameters())
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    SpectralNormalization().attach(resumed).load_state_dict(constraint.state_dict())
    train_plainly(net, optimizer, doubles())
    train_plainly(resumed, other, doubles())
    assert_same_weights(resumed, net, 1e-12)


def test_a_backbone_of_a_dropped_model_can_be_constrained_in_another():
    backbone = nn.Linear(4, 4)
    SpectralNormalization().attach(nn.Sequential(backbone, nn.Linear(4, 1)))
    gc.collect()
    SpectralNormalization(2.0).attach(model := nn.Sequential(backbone, nn.Linear(4, 2)))
    assert largest_sigma(model[0]) == pytest.approx(2, rel=1e-3)


def test_the_monitor_hears_an_optimizer_whose_layer_is_unfrozen_later():
    net, rows = mlp(), []
    optimizer = adam(net[0].requires_grad_(False).parameters())
    with LipschitzMonitor(every_n_batches=1).attach(net, rows.append):
        optimizer.step()
        net.requires_grad_()
        train_plainly(net, optimizer, make_loader())
    assert len(rows) == 5
