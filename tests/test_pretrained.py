"""Real pretrained networks, against the SVD."""

import math

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_lip import LayerSpectralNorm, SpectralNormalization, audit
from recipes.benchmarks.pretrained import resnet18
from tests.helpers import Regressor, make_loader, make_trainer, svd_sigmas

pytestmark = pytest.mark.pretrained


def check(model, loader, count):
    truth = svd_sigmas(model)
    assert len(truth) == count
    estimates = {name: sigma.item() for name, sigma in LayerSpectralNorm()(model).items()}
    assert estimates == pytest.approx(truth, rel=1e-3)
    make_trainer(SpectralNormalization(), max_epochs=1).fit(model, loader)
    assert svd_sigmas(model) == pytest.approx(dict.fromkeys(truth, 1.0), rel=0.02)


def test_resnet18():
    model = Regressor(resnet18(), lambda parameters: torch.optim.Adam(parameters, 1e-4))
    check(model, make_loader((3, 64, 64), (1000,), batches=5, batch_size=2), count=21)


def test_distilgpt2_with_its_conv1d_layers_and_its_tied_head():
    from transformers import AutoModelForCausalLM

    class LanguageModel(Regressor):
        def loss(self, batch):
            return self.net(batch, labels=batch).loss

    network = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    model = LanguageModel(network, lambda parameters: torch.optim.Adam(parameters, 1e-4))
    check(model, DataLoader(torch.randint(50257, (6, 16)), 2), count=2 + 6 * 4)
    assert network.lm_head.weight is network.transformer.wte.weight


def test_a_relative_cap_keeps_distilgpt2s_outputs_and_an_absolute_one_warns():
    from transformers import AutoModelForCausalLM

    network, tokens = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), torch.randint(50257, (2, 16))
    before = network(tokens).logits
    with SpectralNormalization(1.1, mode="cap", relative=True).attach(network):
        assert torch.equal(network(tokens).logits, before)
    with pytest.warns(UserWarning, match="up to 459 times.*relative=True"):
        SpectralNormalization(mode="cap").attach(network)


def test_resnet18_has_a_finite_bound_at_224():
    report = audit(resnet18(), torch.randn(1, 3, 224, 224))
    assert 1 < report.lower_bound < report.upper_bound < math.inf
    assert sum(layer.operation == "convolution + batch_norm" for layer in report.layers) == 20
