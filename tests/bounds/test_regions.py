"""Bounds for several steps together: each is tight where it should be, and its near misses get no false one."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_lip import audit, certify
from recipes.benchmarks.blocks import AOL, CPL, SLL, Cayley, Sandwich, max_min
from tests.bounds.helpers import NORMS, Function, jacobian_norm, secants, steepest_seen, upper_bound

each_norm = pytest.mark.parametrize("p", NORMS)


@each_norm
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Upsample(scale_factor=1.1), (1, 4, 4, 4)),
        (nn.Upsample(scale_factor=2.1), (1, 8)),
        (Function(lambda x: F.interpolate(x, (7, 1), mode="bilinear", antialias=True)), (1, 6, 5)),
        (nn.Upsample(scale_factor=1.1, mode="bicubic"), (2, 5, 4)),
    ],
)
def test_resampling_has_the_norm_of_its_forward_pass(layer, shape, p):
    x = torch.randn(1, *shape)
    assert upper_bound(layer, x, p=p) == pytest.approx(secants(layer, x, 1.0)[p], rel=1e-5)


def circular(x, kernel):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), kernel)


KERNEL = torch.linspace(-1, 2, 36, dtype=torch.float64).sin().view(2, 2, 3, 3)
LINEAR = {
    "centering": lambda x: x - x.mean((2, 3), keepdim=True),
    "centering of channels": lambda x: x - x.sum(1, keepdim=True) / 2,
    "differences": lambda x: (x[..., 1:] - x[..., :-1]).cumsum(3),
    "a Haar step": lambda x: torch.cat([x[..., ::2] + x[..., 1::2], x[..., ::2] - x[..., 1::2]], 1),
    "up and down": lambda x: F.avg_pool2d(F.interpolate(x, scale_factor=2), 2) * KERNEL[:, :1, :1, :1].view(2, 1, 1),
    "a filter": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * torch.tensor([1, 2j, -3])),
    "parts of a transform": lambda x: torch.cat([(y := torch.fft.fft(x).conj()).real, 2 * y.imag], 1),
    "a circular skip": lambda x: x - circular(x, KERNEL) + 1e6,
    "a padded skip": lambda x: x - F.conv2d(x, KERNEL, padding=1),
    "two outputs": lambda x: (x[:, 0] + x[:, 1], x[:, 0] - x[:, 1]),
}


@each_norm
@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_stretch_is_one_map(name, p):
    x = torch.randn(1, 2, 4, 4, dtype=torch.float64)
    assert upper_bound(LINEAR[name], x, p=p) == pytest.approx(secants(LINEAR[name], x, 1.0)[p], rel=1e-6)


def test_so_it_is_at_sizes_where_its_matrix_would_not_fit():
    x = torch.randn(2, 8, 64, 64)
    assert upper_bound(LINEAR["centering"], x) == pytest.approx(1)
    assert upper_bound(LINEAR["a Haar step"], x) == pytest.approx(math.sqrt(2))


@each_norm
def test_a_large_padded_one_is_bounded_by_the_circular_one_round_it(p):
    function, x = LINEAR["a padded skip"], torch.randn(1, 2, 12, 12, dtype=torch.float64)
    truth = jacobian_norm(function, x, p)
    assert truth <= upper_bound(function, x, p=p) < 1.08 * truth


def by_reductions(x):
    pairs = x.view(len(x), -1, 2, *x.shape[2:])
    return torch.cat([pairs.min(2, keepdim=True)[0], pairs.max(2, keepdim=True)[0]], 2).view(x.shape)


def by_relu(x):
    a, b = x[:, ::2], x[:, 1::2]
    return torch.stack([a - (a - b).relu(), b + (a - b).relu()], 2)


def by_abs(x):
    a, b = x.chunk(2, 1)
    return torch.cat([(a + b + (a - b).abs()) / 2, (a + b - (b - a).abs()) / 2], 1)


def by_where(x):
    a, b = x.chunk(2, 1)
    return torch.cat([torch.where(a > b, a, b), torch.where(b >= a, a, b)], 1)


def by_writes(x):
    out = torch.empty_like(x)
    out[:, ::2], out[:, 1::2] = torch.max(x[:, ::2], x[:, 1::2]), torch.min(x[:, 1::2], x[:, ::2])
    return out


def householder(x, error=0.0, above=torch.gt):
    angle, (a, b) = torch.tensor([0.7, 2.0]).view(2, 1), x.chunk(2, 1)
    side = a * (angle / 2 + error).sin() - b * (angle / 2).cos()
    mirrored = a * angle.cos() + b * angle.sin(), a * angle.sin() - b * angle.cos()
    return torch.cat([old * (side <= 0) + new * above(side, 0) for old, new in zip((a, b), mirrored, strict=True)], 1)


@each_norm
@pytest.mark.parametrize(
    "function",
    [max_min, by_reductions, by_relu, by_abs, by_where, by_writes, lambda x: torch.cat([x.relu(), (-x).relu()], 1)],
)
def test_sorted_pairs_are_a_permutation_however_they_are_spelled(function, p):
    assert upper_bound(lambda x: function(function(x).flatten(1)), torch.randn(2, 4, 3), p=p) == pytest.approx(1)


def test_so_are_those_of_two_layers():
    def forward(x, first, second):
        a, b = first(x).tanh(), second(x).tanh()
        return torch.cat([torch.maximum(a, b), torch.minimum(a, b)], 1)

    layers, x = (nn.Linear(4, 3), nn.Linear(4, 3)), torch.randn(1, 4)
    expected = math.hypot(*(jacobian_norm(layer, x, 2) for layer in layers))
    assert upper_bound(Function(forward, *layers), x) == pytest.approx(expected)


@each_norm
@pytest.mark.parametrize(
    "function",
    [
        householder,
        lambda x: torch.cat([torch.maximum(x[:, :2], x[:, 2:]), torch.minimum(x[:, :2], x[:, 2:].flip(1))], 1),
        lambda x: torch.cat([torch.maximum(x[:, :2], x[:, 2:]), torch.minimum(x[:, :2], x[:, 2:] + 1)], 1),
        lambda x: torch.cat([torch.maximum(x[:, :2], x[:, 2:])] * 2, 1),
        lambda x: torch.cat([x.relu(), (1 - x).relu()], 1),
    ],
)
def test_their_neighbours_get_no_less_than_the_truth(function, p):
    model = Function(function)
    assert steepest_seen(model, (4, 3), p, [1] * 4) <= upper_bound(model, torch.randn(1, 4, 3), p=p) < 2.01


def test_16_bits_do_not_excuse_a_jump():
    x = torch.randn(1, 3).bfloat16()
    assert upper_bound(lambda x: torch.where(x > 0, x + 100, x + 98), x) == math.inf
    assert upper_bound(lambda x: torch.where(x[:, :1] > 0, x[:, 1:], 1.05 * x[:, 1:]), x) == math.inf


def test_probing_is_silent(capfd):
    assert upper_bound(by_writes, torch.randn(1, 4, 3)) == pytest.approx(1)
    assert not capfd.readouterr().err


def test_a_householder_activation_is_one_only_if_its_pieces_meet():
    x = torch.randn(1, 4, 3)
    assert upper_bound(householder, x) == pytest.approx(1)
    assert upper_bound(lambda x: householder(x, error=1e-4), x) == math.inf
    assert upper_bound(lambda x: householder(x, above=torch.ge), x) == math.inf


NORM_LIKE = {
    "L2 pool": (nn.LPPool2d(2, 2), 1),
    "overlapping": (nn.LPPool2d(2, 3, 1), 2),
    "L4 pool": (nn.LPPool2d(4, 2), 1),
    "cut windows": (nn.LPPool2d(2, 3, 3, ceil_mode=True), 3),
    "root mean square": (Function(lambda x: (x * x).mean(3).add(1e-3).sqrt()), 0.5),
    "a 3-norm": (Function(lambda x: x.abs().pow(3).sum(2).pow(1 / 3)), 1),
    "two terms": (Function(lambda x: (4 * x.square() + x.flip(2) ** 2).sqrt()), math.sqrt(5)),
}


@pytest.mark.parametrize(("model", "expected"), NORM_LIKE.values(), ids=NORM_LIKE)
def test_roots_of_powers_are_norms(model, expected):
    bounds = {p: upper_bound(model, torch.randn(1, 1, 4, 4), p=p) for p in NORMS}
    assert bounds[2] == pytest.approx(expected)
    assert all(steepest_seen(model, (1, 4, 4), p) <= bound < math.inf for p, bound in bounds.items())


RATES = torch.tensor([0.5, 1.0, 3.0])
BY_HAND = {
    "swish": (lambda x: x * x.sigmoid() / 1.1, 1.099839 / 1.1),
    "swish by exp": (lambda x: x / (1 + (-x).exp()), 1.099839),
    "swish for each channel": (lambda x: x * (RATES * x).sigmoid(), 1.099839),
    "snake": (lambda x: x + (RATES * x).sin() ** 2 / RATES, 2),
    "gelu": (lambda x: 0.5 * x * (1 + (0.7978845608 * (x + 0.044715 * x**3)).tanh()), 1.128993),
    "mish": (lambda x: x * (1 + x.exp()).log().tanh(), 1.088498),
    "elu": (lambda x: torch.where(x > 0, x, x.exp() - 1), 1),
    "elu by relu": (lambda x: x.relu() - (1 - x.exp()).relu(), 1),
    "leaky": (lambda x: x.clamp(min=0) + 0.1 * x.clamp(max=0), 1),
    "huber": (lambda x: torch.where(x.abs() < 1, x * x / 2, x.abs() - 0.5), 1),
    "squareplus": (lambda x: (x + (x * x + 4).sqrt()) / 2, 1),
    "gaussian": (lambda x: (-x * x).exp(), math.sqrt(2 / math.e)),
    "a far bump": (lambda x: x + 30 * (1 - (x - 1e6).abs()).relu(), 31),
    "a narrow step": (lambda x: x + 1e-6 * (1e8 * (x - 0.123)).tanh(), 101),
    "a tail that grows slowly": (lambda x: x.tanh() + 1e-30 * x * x, math.inf),
    "a growing wave": (lambda x: 1e-9 * x * x.sin(), math.inf),
    "a tiny jump": (lambda x: torch.where(x > 70, x + 1e-3, x), math.inf),
    "a jump beside a large value": (lambda x: torch.where(x > 0, 1000.0004, 1000.0), math.inf),
    "two jumps close together": (lambda x: x + ((x > 1e-14) & (x < 1e-13)), math.inf),
    "a hole": (lambda x: (x + 1) * (x > 0) + (x + 1) * (x < 0), math.inf),
    "a cusp": (lambda x: (x - 77).abs().sqrt().tanh(), math.inf),
    "a jump by division": (lambda x: (1 / (x - 77)).atan(), math.inf),
}


@pytest.mark.parametrize(("function", "truth"), BY_HAND.values(), ids=BY_HAND)
def test_an_activation_by_hand_has_the_constant_of_the_function_that_it_is(function, truth):
    report = audit(function, torch.randn(2, 3), steps=1)
    assert truth <= report.upper_bound <= truth * (1 + 1e-3)
    assert bool(report.unbounded) == (truth == math.inf)


def test_so_has_one_with_thousands_of_parameters():
    rates = torch.linspace(0, 3, 2500)
    assert 1.0998 < upper_bound(lambda x: x * (rates * x).sigmoid(), torch.randn(1, 2500)) < 1.11


def test_it_counts_as_an_activation_in_a_stack_and_hides_its_unbounded_parts():
    layers, x = [nn.Linear(8, 8) for _ in range(2)], torch.randn(1, 8)
    by_hand = audit(nn.Sequential(layers[0], Function(lambda x: x / (1 + (-x).exp())), layers[1]), x, steps=1)
    assert by_hand.upper_bound == pytest.approx(
        upper_bound(nn.Sequential(layers[0], nn.SiLU(), layers[1]), x), rel=2e-3
    )
    assert all(layer.bound < math.inf for layer in by_hand.layers)


UNARY = [torch.sigmoid, torch.tanh, torch.relu, torch.abs, torch.sin, torch.erf, F.softplus, F.silu, F.elu, torch.atan]
UNARY += [
    lambda u: (-u * u).exp(),
    lambda u: (1 + u * u).sqrt(),
    lambda u: 1 / (1 + u.abs()),
    lambda u: (1 + u**2).log(),
]
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, lambda u, v: u * v.sigmoid()]
lines = st.tuples(st.sampled_from([-3.0, -1.0, 0.05, 1.0, 2.0]), st.sampled_from([0.0, 1.0, -40.0]))
formulas = st.recursive(
    lines,
    lambda parts: st.tuples(st.sampled_from(UNARY), parts) | st.tuples(st.sampled_from(BINARY), parts, parts),
    max_leaves=4,
)


def evaluate(formula, x):
    first, *rest = formula
    return first(*(evaluate(part, x) for part in rest)) if callable(first) else first * x + rest[0]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.tuples(st.sampled_from(BINARY), *[st.tuples(st.sampled_from(UNARY), formulas)] * 2))
def test_no_secant_of_a_random_formula_is_above_its_bound(formula):
    grid = torch.linspace(-12, 12, 100_001, dtype=torch.float64).sinh()
    steepest = (evaluate(formula, grid).diff() / grid.diff()).abs().max().item()
    report = audit(lambda x: evaluate(formula, x), torch.zeros(1, 1, dtype=torch.float64), steps=1)
    assert steepest <= report.upper_bound * (1 + 1e-6) + 1e-6
    assert "the model" not in report.unbounded


@pytest.mark.parametrize(
    ("block", "depth", "shape", "limit"),
    [
        (SLL, 8, (32,), 1.0001),
        (CPL, 4, (32,), 1.0001),
        (AOL, 4, (32,), 1.0001),
        (Cayley, 4, (32,), 1.0001),
        (Sandwich, 4, (16,), 1.15),
        (SLL, 2, (4, 12, 12), 1.0001),
        (CPL, 2, (4, 12, 12), 1.0001),
        (Cayley, 2, (4, 12, 12), 1.0001),
        (Sandwich, 1, (4, 6, 6), 1.15),
    ],
)
def test_blocks_that_are_1_lipschitz_by_construction_are_proven(block, depth, shape, limit):
    model = nn.Sequential(*(block(shape[0], len(shape) > 1) for _ in range(depth)))
    report = audit(model, torch.randn(2, *shape), steps=2, tuning_seconds=100)
    assert 0 < report.lower_bound <= report.upper_bound < limit


def test_certificates_rest_on_them():
    model, x = nn.Sequential(*(SLL(8, False) for _ in range(4))), torch.randn(5, 8)
    best = model(x).topk(2).values.detach()
    torch.testing.assert_close(certify(model, x, tuning_seconds=0)[1], (best[:, 0] - best[:, 1]) / math.sqrt(2))


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(-0.6), nn.SiLU(), nn.Sigmoid()], ids=str)
def test_tuned_skips_are_bounded_for_every_pattern_of_extreme_slopes(activation):
    def forward(x, a, b, c, d):
        h = x + b(activation(a(x)))
        return d(activation(c(h)) - h) + x

    grid = torch.linspace(-20, 20, 4001).requires_grad_()
    slopes = torch.stack(torch.autograd.grad(activation(grid).sum(), grid)[0].aminmax()).double()
    patterns, layers = torch.cartesian_prod(*[slopes] * 6)[:, :, None], [nn.Linear(3, 3).double() for _ in range(4)]
    a, b, c, d = (layer.weight.detach() for layer in layers)
    h = torch.eye(3) + b @ (patterns[:, :3] * a)
    steepest = torch.linalg.matrix_norm(d @ (patterns[:, 3:] * c - torch.eye(3)) @ h + torch.eye(3), 2).max()
    assert steepest <= upper_bound(Function(forward, *layers), torch.zeros(1, 3), tuning_seconds=100) < 1.1 * steepest


@pytest.mark.parametrize(("depth", "gain"), [(3, 1.15), (10, 2)])
def test_tuning_beats_eclipse_fast_on_random_stacks(depth, gain):
    layers = [nn.Linear(24, 24) for _ in range(depth)]
    model, x = nn.Sequential(*[each for layer in layers for each in (layer, nn.ReLU())][:-1]), torch.randn(1, 24)
    report = audit(model, x, steps=2, tuning_seconds=100)
    assert report.lower_bound <= report.upper_bound < upper_bound(model, x, tuning_seconds=0) / gain
    assert report.layers[-1].bound == pytest.approx(report.upper_bound)
