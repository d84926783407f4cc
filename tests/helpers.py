"""Small models and Trainers, and the independent answers that tests compare with."""

import math

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader, TensorDataset

TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def svd_sigma(weight, output_axis=0):
    matrix = weight.detach().double().transpose(0, output_axis).flatten(1)
    return torch.linalg.svdvals(matrix)[0].item()


def svd_sigmas(module):
    """σ₁ of each parameter with two or more axes."""
    return {
        name: svd_sigma(weight, int(isinstance(module.get_submodule(name.rpartition(".")[0]), TRANSPOSED)))
        for name, weight in module.named_parameters()
        if weight.ndim > 1
    }


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


def make_trainer(*callbacks, trainer_class=L.Trainer, **options):
    defaults = {
        "accelerator": "auto",
        "devices": 1,
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "limit_val_batches": 0,
    }
    return trainer_class(callbacks=list(callbacks), **{**defaults, **options})


def make_loader(inputs=(20,), outputs=(3,), batches=5, batch_size=8, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    x, y = (torch.randn(batches * batch_size, *shape, generator=generator).to(dtype) for shape in (inputs, outputs))
    return DataLoader(TensorDataset(x, y), batch_size=batch_size)


def mlp(*widths, seed=0):
    """By default wide enough that two layers need power iteration."""
    widths = widths or (20, 40, 32, 3)
    torch.manual_seed(seed)
    pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
    return nn.Sequential(*[layer for pair in pairs for layer in (nn.Linear(*pair), nn.Tanh())][:-1])


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


class Regressor(L.LightningModule):
    def __init__(self, net=None, optimizer=adam):
        super().__init__()
        self.net = mlp() if net is None else net
        self.make_optimizer = optimizer

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class ManualRegressor(Regressor):
    def __init__(self, net=None, optimizer=adam, use_pl_optimizer=True):
        super().__init__(net, optimizer)
        self.automatic_optimization = False
        self.use_pl_optimizer = use_pl_optimizer

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=self.use_pl_optimizer)
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


class GAN(L.LightningModule):
    """Five critic steps a batch. The generator's graph is built first, and stays alive across them."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = mlp(3, 24, 20, seed=1), mlp(20, 40, 32, 1, seed=2)

    def critic_loss(self, real, fake):
        return self.critic(fake).mean() - self.critic(real).mean()

    def training_step(self, batch, batch_idx):
        real, noise = batch
        generator_optimizer, critic_optimizer = self.optimizers()
        fake = self.generator(noise)
        for _ in range(5):
            critic_optimizer.zero_grad()
            self.manual_backward(self.critic_loss(real, fake.detach()))
            critic_optimizer.step()
        generator_optimizer.zero_grad()
        self.manual_backward(-self.critic(fake).mean())
        generator_optimizer.step()

    def configure_optimizers(self):
        return adam(self.generator.parameters()), adam(self.critic.parameters())


def watch_forwards(module, reading):
    """A list that gains `reading(layer)` at each forward pass of the module, or of a copy of it."""
    seen = []
    module.register_forward_pre_hook(lambda layer, _: seen.append(reading(layer)))
    return seen


def largest_entry(module):
    return max(parameter.abs().max().item() for parameter in module.parameters())


def largest_sigma(module):
    return max(svd_sigmas(module).values())


class AtBatch(L.Callback):
    """Calls `action(trainer, module)` before the given batch, counted over all epochs."""

    def __init__(self, index, action):
        self.index, self.action = index, action

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.fit_loop.total_batch_idx == self.index:
            self.action(trainer, module)


# Each with the shape of one input.
CONVOLUTIONS = {
    "1d": (lambda: nn.Conv1d(3, 4, 5, stride=2, padding=3, dilation=2), (3, 21)),
    "2d": (lambda: nn.Conv2d(3, 5, 3, padding=1), (3, 8, 9)),
    "strided": (lambda: nn.Conv2d(3, 5, (4, 3), stride=(2, 3), padding=(1, 0)), (3, 10, 10)),
    "same": (lambda: nn.Conv2d(2, 3, (2, 4), padding="same"), (2, 6, 7)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2, padding="valid"), (4, 7, 7)),
    "circular": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"), (2, 7, 8)),
    "wrapped twice": (lambda: nn.Conv1d(2, 3, 3, padding=4, stride=2, padding_mode="circular"), (2, 7)),
    "reflect": (lambda: nn.Conv2d(2, 3, 3, padding=2, padding_mode="reflect"), (2, 6, 5)),
    "replicate": (lambda: nn.Conv2d(2, 3, 3, padding=(2, 1), stride=2, padding_mode="replicate"), (2, 6, 6)),
    "3d": (lambda: nn.Conv3d(2, 2, 3, padding=1, stride=(1, 2, 1)), (2, 4, 5, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1, groups=2), (4, 4, 5)),
    "transposed 1d": (lambda: nn.ConvTranspose1d(2, 3, 3, dilation=3, output_padding=2), (2, 9)),
    "transposed 3d": (lambda: nn.ConvTranspose3d(2, 1, 2, 2), (2, 2, 3, 2)),
}


def dense_matrix(layer, shape, weight=None):
    """The matrix of an affine layer on inputs of this shape, by torch's own forward pass."""
    weight = (layer.weight if weight is None else weight).cpu()
    basis = torch.eye(math.prod(shape), dtype=weight.dtype).view(-1, *shape)
    return torch.func.functional_call(layer, {"weight": weight, "bias": None}, basis).flatten(1).T


def dense_norm(layer, shape, weight=None, p=2):
    with torch.no_grad():
        return torch.linalg.matrix_norm(dense_matrix(layer, shape, weight).double(), p).item()


class Normalized(nn.Module):
    """Under `register_parametrization`, what spectral normalization must equal."""

    def forward(self, weight):
        return weight / torch.linalg.matrix_norm(weight, 2)


def parametrized(net):
    for layer in net[::2]:
        parametrize.register_parametrization(layer, "weight", Normalized())
    return net


def assert_same_layers(net, reference, tolerance=1e-8):
    for ours, theirs in zip(net[::2], reference[::2], strict=True):
        torch.testing.assert_close((ours.weight, ours.bias), (theirs.weight, theirs.bias), rtol=0, atol=tolerance)


def doubles(batches=5):
    return make_loader(batches=batches, dtype=torch.float64)


def backward(net, batch):
    F.mse_loss(net(batch[0]), batch[1]).backward()


def train_plainly(net, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        backward(net, batch)
        optimizer.step()
