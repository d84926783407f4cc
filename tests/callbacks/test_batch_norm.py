"""`BatchNormCap`, against the Jacobian of the layer in eval mode."""

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

from lightning_lip import BatchNormCap, SpectralNormalization
from tests.custom_layers import jacobian_norm
from tests.helpers import Regressor, adam, assert_same_weights, make_loader, make_trainer, train_plainly


def network(norm=None):
    return nn.Sequential(nn.Linear(20, 6), norm or nn.BatchNorm1d(6), nn.Linear(6, 3))


def gains(layer):
    return layer.weight.detach().double().abs() / (layer.running_var.double() + layer.eps).sqrt()


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}, {"precision": "bf16-true"}])
@pytest.mark.parametrize(
    "others", [list, lambda: [SpectralNormalization(include="net.2")], lambda: [WeightAveraging()]]
)
def test_each_validation_and_the_end_hold(options, others):
    model, seen, callbacks = Regressor(network()), [], others()
    if "precision" in options and callbacks:
        options = {"precision": "bf16-mixed"}
    model.net[1].register_forward_pre_hook(lambda layer, _: None if layer.training else seen.append(gains(layer).max()))
    make_trainer(BatchNormCap(0.8), *callbacks, limit_val_batches=1, **options).fit(model, make_loader(), make_loader())
    assert 0.75 < max(seen) <= 0.8
    assert jacobian_norm(model.net[1].double().eval(), torch.randn(1, 6).double()) <= 0.8


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(6), nn.LazyBatchNorm1d])
def test_a_plain_loop_holds_after_each_step_as_the_variance_moves(make, is_frozen):
    net = network(make())
    with BatchNormCap(0.8).attach(net):
        net(torch.randn(4, 20))
        net[1].requires_grad_(not is_frozen)
        optimizer = adam([parameter for parameter in net.parameters() if parameter.requires_grad])
        for batch in make_loader():
            train_plainly(net, optimizer, [batch])
            assert 0.79 < gains(net[1]).max() <= 0.8


def test_only_the_channels_above_the_target_change_and_they_keep_their_sign():
    layer = nn.BatchNorm2d(3, eps=0.0)
    layer.weight.data, layer.running_var = torch.tensor([-5.0, 0.3, 5.0]), torch.tensor([4.0, 1.0, 100.0])
    with BatchNormCap().attach(layer) as constraint:
        assert layer.weight.tolist() == pytest.approx([-2, 0.3, 5])
        constraint.target = 0.25
        assert layer.weight.tolist() == pytest.approx([-0.5, 0.25, 2.5])


@pytest.mark.parametrize("argument", ["affine", "track_running_stats"])
def test_a_layer_that_it_cannot_bound_is_refused_unless_excluded(argument):
    net = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3, **{argument: False}))
    with pytest.raises(ValueError, match=f"cannot bound '1', which has `{argument}=False`"):
        BatchNormCap(0.5).attach(net)
    BatchNormCap(0.5, exclude="1").attach(net)
    assert gains(net[0]).max() <= 0.5
    with pytest.raises(ValueError, match="holds no BatchNorm layer"):
        BatchNormCap().attach(nn.LayerNorm(3))


def test_it_resumes_to_the_weights_of_an_unbroken_run():
    def fit(epochs, **options):
        torch.manual_seed(0)
        model, trainer = Regressor(network()), make_trainer(BatchNormCap(0.8), max_epochs=epochs)
        trainer.fit(model, make_loader(), **options)
        trainer.save_checkpoint("last.ckpt")
        return model

    unbroken, _ = fit(2), fit(1)
    assert_same_weights(fit(2, ckpt_path="last.ckpt"), unbroken)
