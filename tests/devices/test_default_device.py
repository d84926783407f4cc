"""Everything follows the model's device, whatever torch's default is."""

import math
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_lip as lip
from lightning_lip import functional
from lightning_lip.reporting import distributions
from lightning_lip.weights.coverage import linear_maps
from tests.bounds.helpers import Function
from tests.helpers import mlp


@contextmanager
def by_default(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


class Penalized(lip.LipschitzMixin, nn.Sequential):
    def configure_penalties(self):
        return [lip.GradientPenalty(at="perturbed"), lip.SpectralPenalty(conv="operator", target=0.5, relative=True)]


def make(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3).eval(), nn.Tanh(), nn.Flatten(), nn.Linear(48, 40)
    return nn.Sequential(*layers).to(device), torch.randn(2, 2, 4, 4, device="cpu").to(device)


def stepped(make_constraint):
    def step(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with make_constraint().attach(model):
            for _ in range(2):
                model(x).square().mean().backward()
                optimizer.step()
        return model.state_dict()

    return step


def penalized(model, x):
    model = Penalized(*model)
    penalty = model.lipschitz_penalty(x, only="gradient_perturbed")
    model(x)
    return torch.autograd.grad(penalty + model.lipschitz_penalty(x), model[0].weight)


def bounds(model, x, p=2):
    report = lip.audit(model, x, p=p, steps=1)
    assert report.upper_bound < math.inf
    return report.lower_bound, report.upper_bound


def moved(x):
    return F.interpolate(F.avg_pool2d(0.5 * x.repeat(1, 2, 1, 1), 2) / 3, (3, 3), mode="bicubic")


USES = {
    "audit": bounds,
    "audit without weights": lambda _, x: bounds(Function(moved), x),
    "audit with a scan": lambda _, x: bounds(Function(lambda x: x.repeat(1, 1, 1, 130)), x, math.inf),
    "layers": lambda model, x: lip.LayerSpectralNorm(conv="operator")(model, x),
    "spectral_norm": lambda model, _: functional.spectral_norm(model[-1].weight, exact=True),
    "operator_norm": lambda model, _: functional.operator_norm(model[-1].weight),
    "histograms": lambda model, _: distributions.singular_values(linear_maps(model)),
    "penalties": penalized,
    "normalization": stepped(lambda: lip.SpectralNormalization(conv="operator")),
    "cap": stepped(lambda: lip.SpectralNormalization(mode="cap", target=0.5, relative=True)),
    "clipping": stepped(lambda: lip.WeightClipping(0.05)),
    "batch norm": stepped(lambda: lip.BatchNormCap(0.5)),
}
# The model's device, and the default.
PAIRS = [("cpu", "meta"), *[("cpu", "cuda"), ("cuda", "meta")] * torch.cuda.is_available()]


@pytest.mark.filterwarnings("ignore:conv='operator' leaves out")
@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize(("device", "default"), PAIRS)
def test_the_default_device_changes_nothing(name, device, default):
    expected, inputs = USES[name](*make(device)), make(device)
    with by_default(default):
        actual = USES[name](*inputs)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("device", "default"), PAIRS)
def test_metrics_with_state_under_a_device_context(device, default):
    model, x = mlp(5, 8, 40).to(device), torch.randn(4, 5, device=device)
    steepest, certified = lip.EmpiricalLipschitz().to(device), lip.CertifiedAccuracy(0.1).to(device)

    def values():
        return steepest(model, x), certified(model(x), model(x).argmax(1), 1.0)

    with torch.device(default):
        actual = values()
    torch.testing.assert_close(actual, values())


def test_a_model_may_rely_on_the_default_device():
    seen = set()
    with torch.device("meta"):
        lip.audit(Function(lambda x: seen.add(torch.ones(1).device.type) or x), torch.ones(1, 2, device="cpu"), steps=1)
    assert seen == {"meta"}
