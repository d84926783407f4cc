"""`certify`, against closed forms and against attacks."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from lightning_lip import GroupSort, MarginLoss, OperatorNormCap, Orthogonalization, audit, certify
from tests.bounds.helpers import Function
from tests.helpers import assert_same_weights, mlp

DUALS = {1: math.inf, 2: 2, math.inf: 1}
each_norm = pytest.mark.parametrize("p", DUALS)


def normalized_head():
    head = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(), Function(lambda x: x.mean(2) / 3 + 1))
    head(5 * torch.randn(9, 2, 5))
    return head


LINEAR = {
    "one layer": (lambda: nn.Linear(6, 4), (6,)),
    "two layers": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(6, 3), nn.Linear(3, 5)), (2, 3)),
    "a convolution and BatchNorm": (normalized_head, (2, 5)),
    "one logit": (lambda: nn.Linear(6, 1), (6,)),
    "one squeezed logit": (lambda: nn.Sequential(nn.Linear(6, 1), Function(torch.squeeze)), (6,)),
}


@each_norm
@pytest.mark.parametrize(("make", "shape"), LINEAR.values(), ids=LINEAR)
def test_the_radii_of_a_linear_model_are_its_distances_to_the_boundary(make, shape, p):
    model, x = make(), torch.randn(20, *shape)
    before, (predictions, radii) = copy.deepcopy(model), certify(model, x, p=p)
    assert model.training
    assert_same_weights(model, before)
    logits = model.eval()(x).detach().view(20, -1)
    rows = torch.autograd.functional.jacobian(model, x[:1]).view(logits.shape[1], -1)
    if len(rows) == 1:
        logits, rows = F.pad(logits, (1, 0)), F.pad(rows, (0, 0, 1, 0))
    assert torch.equal(predictions, logits.argmax(1))
    for own, best, radius in zip(logits, predictions, radii, strict=True):
        distances = [
            (own[best] - own[j]) / (rows[best] - rows[j]).norm(DUALS[p]) for j in range(len(rows)) if j != best
        ]
        assert radius.item() == pytest.approx(min(distances).item(), rel=1e-4)


@each_norm
def test_a_model_that_ends_otherwise_gets_the_radii_of_its_bound(p):
    model, x = mlp(6, 8, 4).append(GroupSort()), torch.randn(5, 6)
    best = model(x).topk(2).values.detach()
    expected = (best[:, 0] - best[:, 1]) / (2 ** (1 - 1 / p) * audit(model, x, p=p).upper_bound)
    torch.testing.assert_close(certify(model, x, p=p)[1], expected)


def flips(model, x, predictions, radii, p):
    """By steepest descent on each sample's lead, projected onto its own ball."""
    shift, flipped, radii = torch.zeros_like(x), torch.zeros(len(x), dtype=torch.bool), radii[:, None]
    for _ in range(50):
        logits = model(x + shift.requires_grad_())
        flipped |= logits.argmax(1) != predictions
        lead = logits.gather(1, predictions[:, None])[:, 0] - logits.scatter(1, predictions[:, None], -math.inf).amax(1)
        (slope,) = torch.autograd.grad(lead.sum(), shift)
        step = (
            slope * (slope.abs() == slope.abs().amax(1, keepdim=True)) if p == 1 else slope.sign() if p > 2 else slope
        )
        shift = shift.detach() - radii / 4 * F.normalize(step, p)
        shift = shift.clamp(-radii, radii) if p > 2 else shift * (radii / shift.norm(p, 1, keepdim=True)).clamp_max(1)
    return flipped


@each_norm
def test_an_attack_flips_nothing_inside_the_radii_and_much_beyond_them(p):
    digits = load_digits()
    x, y = torch.tensor(digits.data[:300]) / 16, torch.tensor(digits.target[:300])
    model = nn.Sequential(nn.Linear(64, 32), GroupSort(), nn.Linear(32, 32), GroupSort(), nn.Linear(32, 10)).double()
    optimizer, loss = torch.optim.Adam(model.parameters(), 0.01), MarginLoss(0.3, 10)
    with (Orthogonalization() if p == 2 else OperatorNormCap(p=p)).attach(model):
        for _ in range(60):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
    predictions, radii = certify(model, x, p=p)
    assert (predictions == y).double().mean() > 0.7
    assert not flips(model, x, predictions, radii * (1 - 1e-9), p).any()
    assert flips(model, x, predictions, radii * (1.5 if p == 2 else 10), p).double().mean() > 0.5


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.exp(), r"aten.exp.*its slope has no bound"),
        (lambda x: x * 2 if x.sum() > 0 else x, "as a condition"),
        (lambda x: F.batch_norm(x, None, None, training=True), "depend on the rest of its batch"),
        (lambda x: x * len(x), "depend on the rest of its batch"),
        (lambda x: x + x.mean(0), "depend on the rest of its batch"),
    ],
)
def test_without_a_bound_the_radii_are_0_and_a_warning_says_why(function, cause):
    model, x = nn.Sequential(Function(function), nn.Linear(4, 3)), torch.randn(5, 4)
    with pytest.warns(UserWarning, match=f"Every radius is 0.*{cause}") as caught:
        predictions, radii = certify(model, x)
    assert len(caught) == 1
    assert torch.equal(predictions, model(x).argmax(1))
    assert not radii.any()


@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, 8), (torch.float16, 64), (torch.float32, 2**19)])
@pytest.mark.parametrize("runs_in_float64", [True, False])
def test_rounded_logits_do_not_overstate_a_radius(dtype, bias, runs_in_float64):
    identity, x = torch.eye(2, dtype=dtype), torch.tensor([[0.033, 0.029]], dtype=dtype)
    model = nn.Sequential(nn.Linear(2, 2), Function(lambda x: x if runs_in_float64 else x @ identity)).to(dtype)
    model[0].weight.data, model[0].bias.data = identity, torch.full((2,), bias, dtype=dtype)
    exact = (x[0, 0].item() - x[0, 1].item()) / math.sqrt(2)
    assert certify(model, x)[1].item() == pytest.approx(exact if runs_in_float64 else 0, rel=1e-5)


def test_a_batch_whose_first_samples_hide_that_they_depend_on_it():
    x = torch.zeros(6, 2, dtype=torch.bfloat16)
    x[4:, 0] = torch.tensor([0.5, -0.5])
    with pytest.warns(UserWarning, match="depend on the rest of its batch"):
        assert not certify(Function(lambda x: x - x.mean(0) + 10), x)[1].any()


def test_a_masked_class_does_not_count():
    model = Function(lambda x: x.masked_fill(torch.tensor([False, False, True]), -math.inf))
    assert certify(model, torch.tensor([[2.0, 1.0, 9.0]]), p=1)[1].item() == pytest.approx(1)


def test_ties_overflows_and_classes_that_cannot_be_overtaken():
    model = nn.Linear(1, 2)
    model.weight.data, model.bias.data = torch.tensor([[4.0], [-4.0]]), torch.zeros(2)
    assert certify(model, torch.tensor([[0.5], [0.0], [0.0], [0.0], [3e38]]))[1].tolist() == pytest.approx(
        [0.5, 0, 0, 0, 3e38]
    )
    model.weight.data, model.bias.data = torch.ones(2, 1), torch.tensor([1.0, 0.0])
    assert certify(model, torch.zeros(1, 1))[1].item() == math.inf


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Identity(), {"p": 3}, "`p` must be 1, 2 or"),
        (nn.Unflatten(1, (2, 2)), {}, r"returns logits.*\(3, 2, 2\)"),
        (Function(lambda x: (x, x)), {}, "returns logits"),
        (Function(lambda x: x.argmax(1)), {}, "returns logits.*int64"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(ValueError, match=message):
        certify(model, torch.ones(3, 4), **options)
