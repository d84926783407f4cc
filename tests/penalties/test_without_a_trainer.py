"""The mixin on a plain module, in a plain loop."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_lip import GradientPenalty, LipschitzMixin, SpectralNormalization, SpectralPenalty
from tests.helpers import Regressor, adam, assert_same_weights, doubles, make_trainer, mlp, svd_sigmas


def penalties(self):
    return [GradientPenalty(0.3, at="real", every_n_steps=2), SpectralPenalty(0.1, include="net")]


class Plain(LipschitzMixin, nn.Module):
    configure_penalties = penalties

    def __init__(self, seed=0):
        super().__init__()
        self.net = mlp(seed=seed).double()

    def forward(self, x):
        return self.net(x)


class InLightning(LipschitzMixin, Regressor):
    configure_penalties = penalties


def train(model, optimizer):
    for x, y in doubles():
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) + model.lipschitz_penalty(x)).backward()
        optimizer.step()


@pytest.mark.parametrize("make", [Plain, lambda: InLightning(mlp().double())])
@pytest.mark.parametrize("uses_fabric", [False, True])
def test_it_trains_as_in_a_trainer(make, uses_fabric):
    model, reference = make(), InLightning(mlp().double())
    wrapped, optimizer = model, adam(model.parameters())
    if uses_fabric:
        wrapped, optimizer = L.Fabric(accelerator="cpu").setup(model, optimizer)
        wrapped.mark_forward_method("lipschitz_penalty")
    train(wrapped, optimizer)
    make_trainer(max_epochs=1, precision="64-true", accelerator="cpu").fit(reference, doubles())
    assert_same_weights(model, reference, 1e-9)


def test_the_value_is_the_hand_written_one():
    model, x = Plain(), next(iter(doubles()))[0]
    norms = torch.stack([torch.linalg.matrix_norm(torch.func.jacrev(model)(sample), 2) for sample in x])
    spectral = sum(sigma**2 for sigma in svd_sigmas(model).values())
    with torch.no_grad():
        assert model.lipschitz_penalty(only="spectral").item() == pytest.approx(0.1 * spectral, rel=1e-3)
        assert model.lipschitz_penalty(x, only="gradient_real").item() == pytest.approx(
            0.3 * (norms - 1).square().mean().item(), rel=1e-2
        )


def test_it_resumes_from_each_penaltys_state():
    unbroken, resumed = Plain(), Plain(seed=1)
    parts = [
        [model, adam(model.parameters()), model.get_penalty("gradient_real"), model.get_penalty("spectral")]
        for model in (unbroken, resumed)
    ]
    train(*parts[0][:2])
    torch.save([part.state_dict() for part in parts[0]], "state.pt")
    for part, state in zip(parts[1], torch.load("state.pt"), strict=True):
        part.load_state_dict(state)
    train(*parts[0][:2]), train(*parts[1][:2])
    assert_same_weights(resumed, unbroken)


def test_normalizing_a_penalized_weight_is_refused():
    with pytest.raises(ValueError, match="SpectralPenalty and SpectralNormalization both act on"):
        SpectralNormalization().attach(Plain())
