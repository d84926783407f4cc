"""Measuring from inside a compiled LightningModule."""

import pytest
import torch
from torch import nn

from lightning_lip import CertifiedAccuracy, EmpiricalLipschitz, LayerSpectralNorm, audit
from tests.bounds.helpers import Function, jacobian_norm
from tests.helpers import Regressor, dense_norm, make_loader, make_trainer, mlp


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def by_update(model, x):
    model.steepest.update(model.net, x)
    return model.steepest.compute()


MEASURES = {
    "update": by_update,
    "forward": lambda model, x: model.steepest(model, x),
    "sigmas": lambda model, x: model.sigmas(model),
    "certified": lambda model, x: model.certified(model(x), model(x).argmax(1), 1.0),
    "audit": lambda model, x: audit(model, x, steps=2).to_dict(),
}


class Measured(Regressor):
    def __init__(self, measure):
        super().__init__(mlp(20, 24, 3))
        self.steepest, self.sigmas, self.certified = EmpiricalLipschitz(), LayerSpectralNorm(), CertifiedAccuracy(0.1)
        self.measure, self.seen = measure, []

    def training_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.measure(self, batch[0]))


@pytest.mark.parametrize("name", MEASURES)
def test_compiled_steps_get_the_eager_values(name):
    eager, compiled, loader = Measured(MEASURES[name]), Measured(MEASURES[name]), make_loader(batches=2)
    for model in (eager, torch.compile(compiled, backend="aot_eager")):
        make_trainer(max_epochs=1, limit_val_batches=1, num_sanity_val_steps=0).fit(model, loader, loader)
    assert len(compiled.seen) == 3
    if name == "audit":
        assert compiled.seen == eager.seen
    else:
        torch.testing.assert_close(compiled.seen, eager.seen)
    if name in ("update", "forward"):
        first = max(jacobian_norm(mlp(20, 24, 3), sample[None], 2) for sample in next(iter(loader))[0])
        assert compiled.seen[0] == pytest.approx(first, rel=1e-4)


def test_a_convolution_that_was_compiled_first_still_shows_its_input_size():
    layer, x = nn.Conv1d(2, 3, 3), torch.randn(1, 2, 9)
    model = torch.compile(nn.Sequential(layer).eval(), backend="aot_eager")
    with torch.no_grad():
        model(x)
    (sigma,) = LayerSpectralNorm(conv="operator")(model, x).values()
    assert sigma == pytest.approx(dense_norm(layer, (2, 9)), rel=1e-3)


def test_an_audits_warning_points_at_its_caller():
    with pytest.warns(UserWarning, match="There is no upper bound") as caught:
        audit(Function(lambda x: x if x.sum() > 0 else -x), torch.ones(1, 2), steps=1)
    assert [each.filename for each in caught if "upper bound" in str(each.message)] == [__file__]
