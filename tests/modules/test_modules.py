import math

import pytest
import torch
import torch.nn.functional as F

from lightning_lip import GroupSort, MarginLoss, audit


@pytest.mark.parametrize(("size", "dim"), [(1, 1), (2, 1), (3, 1), (2, -1), (4, 3), (2, 0)])
def test_group_sort_sorts_neighbours(size, dim):
    x = torch.randn(2, 6, 3, 4).to(memory_format=torch.channels_last)
    expected = torch.cat([group.sort(dim).values for group in x.split(size, dim)], dim)
    assert torch.equal(GroupSort(size, dim)(x), expected)


@pytest.mark.parametrize("size", [2, 4])
def test_its_jacobian_is_a_permutation_also_at_ties(size):
    jacobian = torch.autograd.functional.jacobian(GroupSort(size), torch.tensor([[0.0, 0.0, 2.0, 1.0]]))[0, :, 0]
    assert torch.equal(jacobian @ jacobian.T, torch.eye(4))


@pytest.mark.parametrize("p", [1, 2, math.inf])
@pytest.mark.parametrize("size", [2, 3])
def test_the_audit_knows_its_constant(size, p):
    report = audit(torch.nn.Sequential(GroupSort(size), GroupSort(size, -1)), torch.randn(2, 6, 6), p=p, steps=1)
    assert (report.lower_bound, report.upper_bound) == pytest.approx((1, 1), rel=1e-3)


def test_margin_loss_follows_its_formula_for_every_kind_of_target():
    logits, labels, loss = torch.randn(5, 3, 2), torch.randint(3, (5, 2)), MarginLoss(1.5, 4)
    chosen = F.one_hot(labels, 3).movedim(-1, 1).float()
    expected = -((4 * (logits - 1.5 * chosen)).log_softmax(1) * chosen).sum(1)
    torch.testing.assert_close((loss(logits, labels), loss(logits, chosen)), (expected.mean(),) * 2)
    labels[0] = -100
    torch.testing.assert_close(loss(logits[..., 0], labels[:, 0]), expected[1:, 0].mean())


@pytest.mark.parametrize("shape", [(6,), (6, 1), (1, 1, 2, 3)])
@pytest.mark.parametrize("dtype", [torch.long, torch.float32, torch.bool])
def test_one_logit_means_two_classes(shape, dtype):
    scores, labels = torch.randn(6), torch.tensor([0, 1, 1, 0, 1, 0])
    expected = F.softplus(-4 * ((2 * labels - 1) * scores - 1.5)).mean()
    torch.testing.assert_close(MarginLoss(1.5, 4)(scores.view(shape), labels.to(dtype)), expected)
    torch.testing.assert_close(MarginLoss(1.5, 4)(scores, 2.0 * labels - 1), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GroupSort(0), "`group_size` must be a whole number of at least 1"),
        (lambda: GroupSort(dim=0.5), "`dim` must be a whole number"),
        (lambda: GroupSort(2)(torch.zeros(2, 5)), r"groups of 2 on axis 1 of shape \(2, 5\)"),
        (lambda: GroupSort(2)(torch.zeros(4)), r"axis 1 of shape \(4,\)"),
        (lambda: MarginLoss(-1), "`margin` must be"),
        (lambda: MarginLoss(1, 0), "`temperature` must be"),
        (lambda: MarginLoss(1)(torch.zeros(4, 3), torch.zeros(4)), "class index or its probabilities"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
