"""The map that each layer applies, against the dense Jacobian of its own forward pass."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_lip import LayerSpectralNorm, SpectralNormalization, WeightMap, register_layer
from tests.custom_layers import Custom, Equalized, Noisy, jacobian_norm, norms
from tests.helpers import CONVOLUTIONS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# The weight's shape, what the layer does, and the shape of its input.
MATRICES = {
    "a divisor": ((6, 5), lambda x, w: F.linear(x, w / 16), (1, 5)),
    "several factors": ((6, 5), lambda x, w: F.linear(x, -(0.5 * w).mul(torch.tensor(3.0))), (1, 5)),
    "on the right": ((5, 6), lambda x, w: x @ w, (1, 5)),
    "on the left": ((6, 5), lambda x, w: (w @ x.T).T, (1, 5)),
    "on a vector": ((6, 5), lambda x, w: w @ x, (5,)),
    "a transpose": ((6, 5), lambda x, w: x.matmul(w.t() * 0.1), (2, 3, 5)),
    "addmm": ((6, 5), lambda x, w: torch.addmm(x.new_ones(6), x, w.T, alpha=0.25), (1, 5)),
    "a cast": ((6, 5), lambda x, w: F.linear(x.double(), w.double() * 2), (1, 5)),
    "heads as outputs": ((5, 2, 3), lambda x, w: torch.einsum("bi,ihd->bhd", x, w), (1, 5)),
    "heads as inputs": ((2, 3, 5), lambda x, w: torch.einsum("bhd,hdo->bo", x, w), (1, 2, 3)),
    "tensordot": ((3, 4, 2), lambda x, w: torch.tensordot(x, w, ([1], [1])), (1, 4)),
    "a reshape": ((6, 2, 3), lambda x, w: F.linear(x, w.flatten(1)), (1, 6)),
    "an ensemble": ((4, 5, 6), lambda x, w: x @ w, (4, 1, 5)),
    "baddbmm": ((4, 6, 5), lambda x, w: torch.baddbmm(x.new_ones(6), x, w.mT / 3), (4, 1, 5)),
    "groups last": ((5, 6, 4), lambda x, w: torch.einsum("bgi,iog->bgo", x, w), (1, 4, 5)),
    "two stack axes": ((2, 3, 4, 5), lambda x, w: x @ w, (2, 3, 1, 4)),
    "a loop over members": ((3, 6, 5), lambda x, w: torch.stack([F.linear(x[i], w[i]) for i in range(3)]), (3, 1, 5)),
    "groups by a view": ((12, 5), lambda x, w: x @ w.view(3, 4, 5), (3, 1, 4)),
    "outputs in chunks": ((12, 5), lambda x, w: torch.cat([F.linear(x, part) for part in w.chunk(3)], 1), (1, 5)),
    "inputs in chunks": ((5, 12), lambda x, w: sum(map(F.linear, x.chunk(3, 1), w.chunk(3, 1))), (1, 12)),
    "column by column": ((5, 4), lambda x, w: sum(map(F.linear, x.split(1, 1), w.split(1, 1))), (1, 4)),
}
KERNELS = {
    "plain": ((4, 3, 3, 3), lambda x, w: F.conv2d(x, w, padding=1), (1, 3, 6, 7)),
    "equalized": ((4, 3, 3, 3), lambda x, w: F.conv2d(x, w * 0.2, stride=2, padding=(2, 1)), (1, 3, 8, 7)),
    "one output": ((1, 2, 3, 3), lambda x, w: F.conv2d(x, w), (1, 2, 6, 6)),
    "dilated": ((4, 2, 3), lambda x, w: F.conv1d(x, w, dilation=2, groups=2), (1, 4, 12)),
    "same": ((2, 2, 3, 3), lambda x, w: F.conv2d(x, w, padding="same"), (1, 2, 5, 5)),
    "3d": ((2, 2, 2, 2, 2), lambda x, w: F.conv3d(x, w), (1, 2, 3, 4, 3)),
    "transposed": ((3, 2, 3, 3), lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1), (1, 3, 4, 4)),
    "swapped": ((2, 3, 3, 3), lambda x, w: F.conv_transpose2d(x, w.transpose(0, 1), stride=2), (1, 3, 4, 4)),
    "flipped": ((2, 3, 3, 2), lambda x, w: F.conv2d(x, w.flip(2, 3), stride=2), (1, 3, 6, 5)),
    "causal": ((3, 2, 3), lambda x, w: F.conv1d(F.pad(x, (2, 0)), w), (1, 2, 9)),
    "reflected": ((3, 2, 3, 3), lambda x, w: F.conv2d(F.pad(x, (1,) * 4, "reflect"), w), (1, 2, 5, 5)),
    "circular": ((3, 2, 3, 3), lambda x, w: F.conv2d(F.pad(x, (1,) * 4, mode="circular"), w), (1, 2, 5, 5)),
}
LAYERS = [
    *(pytest.param(*each, "reshape", id=name) for name, each in MATRICES.items()),
    *(pytest.param(*each, "operator", id=name) for name, each in KERNELS.items()),
]


def train(layer, x, steps=4):
    optimizer = torch.optim.Adam(layer.parameters(), 0.003)
    for _ in range(steps):
        optimizer.zero_grad()
        (layer(x) - 1).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(("shape", "use", "size", "conv"), LAYERS)
def test_the_metric_reads_the_jacobians_norm(shape, use, size, conv):
    layer, x = Custom(shape, use), torch.randn(size)
    sigma = LayerSpectralNorm(conv=conv)(layer, x)["weight"]
    assert sigma.item() == pytest.approx(jacobian_norm(layer, x), rel=2e-3)


@pytest.mark.parametrize("name", ["weight", "theta"])
@pytest.mark.parametrize(("shape", "use", "size", "conv"), LAYERS)
def test_a_layer_is_untouched_until_its_first_call_which_is_already_constrained(shape, use, size, conv, name):
    layer, x = Custom(shape, use, name), torch.randn(size)
    before = getattr(layer, name).clone()
    with SpectralNormalization(0.7, conv=conv).attach(layer):
        assert torch.equal(getattr(layer, name), before)
        first = layer(x)
        assert torch.equal(first, layer(x))
        assert jacobian_norm(layer, x) == pytest.approx(0.7, rel=2e-3)
        train(layer, x)
    assert jacobian_norm(layer, x) == pytest.approx(0.7, rel=0.02)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_subclass_with_its_own_forward_is_watched_as_an_operator(name):
    layer, size = CONVOLUTIONS[name][0](), CONVOLUTIONS[name][1]
    base = type(layer)
    layer.__class__ = type("Own", (base,), {"forward": lambda self, x: base.forward(self, x)})
    x = torch.randn(1, *size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same'")
        sigma = LayerSpectralNorm(conv="operator")(layer, x)["weight"]
        assert sigma.item() == pytest.approx(jacobian_norm(layer, x), rel=5e-3)


def test_each_member_of_a_stack_trains_as_a_layer_of_its_own():
    stack = Custom((3, 6, 5), lambda x, w: x @ w.mT).double()
    apart = nn.ModuleList(nn.Linear(5, 6, bias=False).double() for _ in range(3))
    for layer, member in zip(apart, stack.weight.detach(), strict=True):
        layer.weight.data = member.clone()
    apart.forward = lambda x: torch.stack([layer(x) for layer in apart])
    x = torch.randn(8, 5).double()
    for model in (stack, apart):
        with SpectralNormalization(exact=True).attach(model):
            train(model, x, steps=10)
    torch.testing.assert_close(stack.weight, torch.stack([layer.weight for layer in apart]), rtol=0, atol=1e-9)
    assert norms(stack.weight) == pytest.approx([1] * 3)


def test_orthogonal_experts_read_one():
    layer = Custom((8, 16, 16), torch.matmul)
    layer.weight.data = torch.linalg.qr(layer.weight.detach()).Q
    assert LayerSpectralNorm()(layer, torch.randn(2, 16))["weight"].item() == pytest.approx(1, rel=1e-4)


def test_a_second_name_for_a_weight_does_not_hide_its_layer():
    model = nn.Module()
    model.net = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
    model.last = model.net[1].weight
    with SpectralNormalization(include="net", exact=True).attach(model):
        assert norms(model.last) == pytest.approx([1], rel=1e-5)


def own_spectral_norm(x, w):
    u = F.normalize(w.detach() @ torch.ones(w.shape[1]), dim=0)
    return F.linear(x, w / (u @ w).norm())


UNFOLLOWED = {
    "its own normalization": own_spectral_norm,
    "a number read from it": lambda x, w: F.linear(x, w / w.norm().item()),
    "modulated": lambda x, w: F.linear(x, w * x.mean(0)),
    "standardized": lambda x, w: F.linear(x, (w - w.mean()) / w.std()),
    "squashed": lambda x, w: F.linear(x, w.tanh()),
    "masked": lambda x, w: F.linear(x, w * torch.ones(6, 5).tril()),
    "rearranged": lambda x, w: x @ w.view(5, 6),
    "its Gram matrix": lambda x, w: x @ (w.T @ w),
}


@pytest.mark.parametrize("use", UNFOLLOWED)
def test_a_use_that_cannot_be_followed_gets_one_warning_that_names_the_layer(use):
    model, x = nn.Sequential(nn.Linear(5, 5), Custom((6, 5), UNFOLLOWED[use])), torch.randn(4, 5)
    message = r"'1\.weight' .*cannot follow its layer, Custom.*`register_layer`"
    with pytest.warns(UserWarning, match=message) as caught, SpectralNormalization().attach(model):  # noqa: PT031
        train(model, x)
        LayerSpectralNorm()(model)
    assert len(caught) == 1
    assert norms(model[1].weight) == pytest.approx([1], rel=0.02)


@pytest.mark.parametrize("is_training", [True, False])
def test_a_noisy_layers_sigma_is_left_out_and_named(is_training):
    layer, x = Noisy().train(is_training), torch.randn(3, 6)
    with SpectralNormalization().attach(layer), pytest.warns(UserWarning, match="'weight_sigma'.* is left out"):  # noqa: PT031
        layer(x)
        layer.train()(x)
    assert norms(layer.weight_mu) == pytest.approx([1], rel=1e-3)
    assert (layer.weight_sigma == 0.017).all()


def equalized_by_hook(layer):
    layer.weight_orig = nn.Parameter(layer.weight.detach() * 9)
    del layer.weight
    layer.register_forward_pre_hook(lambda layer, _: setattr(layer, "weight", layer.weight_orig / 4))
    return layer


def equalized_by_property(layer):
    layer.weight_mu = nn.Parameter(layer.weight.detach() * 9)
    del layer.weight
    layer.__class__ = type("Own", (type(layer),), {"weight": property(lambda self: self.weight_mu / 4)})
    return layer


@pytest.mark.parametrize("equalize", [equalized_by_hook, equalized_by_property])
@pytest.mark.parametrize(("make", "size"), [(lambda: nn.Linear(5, 6), (5,)), CONVOLUTIONS["2d"]])
def test_a_known_layer_whose_weight_is_made_elsewhere_is_watched(equalize, make, size):
    layer, x = equalize(make()), torch.randn(1, *size)
    with SpectralNormalization(conv="operator").attach(layer):
        assert torch.equal(layer(x), layer(x))
        train(layer, x)
    assert jacobian_norm(layer, x) == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("width", [(1, 5), (6, 1), (1, 1), (3, 3)])
def test_a_first_call_that_takes_a_corner_constrains_the_whole(width):
    layer = Custom((6, 5), lambda x, w: F.linear(x[:, : width[1]], w[: width[0], : width[1]]))
    with SpectralNormalization().attach(layer):
        layer(torch.randn(2, 5))
    assert norms(layer.weight) == pytest.approx([1], rel=1e-3)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no TorchScript")
def test_torchscript_gets_the_guess_with_a_warning_unless_the_layer_is_torchs():
    x = torch.randn(2, 5)
    model = nn.Sequential(*(torch.jit.trace(layer, x) for layer in (nn.Linear(5, 5), Equalized(5, 5))))
    with pytest.warns(UserWarning, match=r"^'1\.weight' is in a TorchScript module"):
        SpectralNormalization().attach(model)
    assert [norms(layer.weight)[0] for layer in model] == pytest.approx([1, 1], rel=1e-3)


def test_a_tie_between_unknown_layers_is_named():
    model = nn.Sequential(Equalized(5, 5), Equalized(5, 5))
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="shared by several layers of unknown types"):
        LayerSpectralNorm()(model, torch.randn(1, 5))


def test_a_table_that_is_only_added_is_left_out_in_silence():
    layer = nn.Sequential(Custom((4, 5), torch.add, "positions"), nn.Linear(5, 2))
    table = layer[0].positions.clone()
    with SpectralNormalization().attach(layer):
        layer(torch.randn(4, 5))
        assert list(LayerSpectralNorm()(layer)) == ["1.weight"]
    assert torch.equal(layer[0].positions, table)


class TestRegistered:
    @pytest.fixture
    def cls(self):
        class Modulated(Custom):
            def __init__(self):
                super().__init__((3, 5, 6), lambda x, w: x @ (w * 0.1 * x.sum().sign()))
                self.gate_weight = nn.Parameter(torch.randn(4, 4))

        return Modulated

    def test_it_is_constrained_at_once_and_never_watched(self, cls):
        register_layer(cls, lambda layer: {"weight": WeightMap(outputs=-1, stack=0, gain=0.1), "gate_weight": None})
        layer = type("Subclass", (cls,), {})()
        gate = layer.gate_weight.clone()
        with SpectralNormalization().attach(layer):
            assert norms(layer.weight * 0.1) == pytest.approx([1] * 3, rel=1e-4)
            assert not layer._forward_pre_hooks
        assert torch.equal(layer.gate_weight, gate)

    def test_a_described_convolution_is_an_operator(self):
        class Down(Custom):
            pass

        register_layer(Down, lambda layer: {"weight": WeightMap(gain=0.5, stride=2, padding=1)})
        layer, x = Down((3, 2, 3, 3), lambda x, w: F.conv2d(x, w, None, 2, 1) / 2), torch.randn(1, 2, 6, 6)
        sigma = LayerSpectralNorm(conv="operator")(layer, x)["weight"]
        assert sigma.item() == pytest.approx(jacobian_norm(layer, x), rel=2e-3)

    @pytest.mark.parametrize(
        ("description", "message"),
        [
            (WeightMap(), "must be a dict"),
            ({"wieght": WeightMap()}, "'wieght', which the layer does not have"),
            ({"weight": WeightMap(outputs=3)}, r"axis 3, but its shape is \(3, 5, 6\)"),
            ({"weight": WeightMap(stack=0)}, "both `outputs` and `stack`"),
            ({"weight": WeightMap(gain=0)}, "`gain` must be"),
            ({"weight": WeightMap(blocks=2)}, "do not make 2 equal blocks"),
            ({"weight": WeightMap(stride=(1, 1))}, "for 1 spatial axes"),
        ],
    )
    def test_a_wrong_description_is_refused(self, cls, description, message):
        register_layer(cls, lambda layer: description)
        with pytest.raises(ValueError, match=message):
            SpectralNormalization().attach(cls())

    def test_wrong_arguments_are_refused(self, cls):
        with pytest.raises(ValueError, match="must be a subclass"):
            register_layer(cls(), dict)
        with pytest.raises(ValueError, match="must be a function"):
            register_layer(cls, {"weight": WeightMap()})
