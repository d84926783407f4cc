"""A model, data and components that give the same training on any number of ranks."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_lip import GradientPenalty, LipschitzMixin, SpectralNormalization, SpectralPenalty, WeightClipping
from tests.distributed.launch import assert_identical
from tests.helpers import make_trainer, svd_sigma, watch_forwards

BATCH = 12


def network(seed=0):
    """Its sides divide by neither 2 nor 3, and the last layer leaves some ranks an empty shard."""
    torch.manual_seed(seed)
    images = [nn.Conv1d(2, 7, 3, padding=1), nn.Tanh(), nn.ConvTranspose1d(7, 5, 2), nn.Flatten()]
    return nn.Sequential(*images, nn.Linear(35, 23), nn.Tanh(), nn.Linear(23, 1)).double()


class Model(LipschitzMixin, L.LightningModule):
    """Each rank takes its own part of the same batches."""

    def __init__(self, penalties=(), manual=False, net=None, batches=10, shape=(2, 6), penalty_only=False):
        super().__init__()
        self.net = network() if net is None else net
        self.automatic_optimization = not manual
        self.penalties, self.batches, self.shape, self.penalty_only = list(penalties), batches, shape, penalty_only

    def configure_penalties(self):
        return self.penalties

    def forward(self, x):
        return self.net(x)

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(1)
        dtype = next(self.parameters()).dtype
        x = torch.randn(self.batches, BATCH, *self.shape, generator=generator, dtype=dtype)
        return DataLoader([batch.chunk(self.data_ranks()[1])[self.data_ranks()[0]] for batch in x], None)

    val_dataloader = train_dataloader

    def data_ranks(self):
        return self.global_rank, self.trainer.world_size

    def loss(self, x):
        return F.mse_loss(self(x)[:, 0], x.flatten(1)[:, :5].sum(1))

    def training_step(self, x, batch_idx):
        loss = 0 if self.penalty_only else self.loss(x)
        if self.penalties:
            loss = loss + self.lipschitz_penalty(x, x.flip(-1))
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def validation_step(self, x, batch_idx):
        self.log("val_loss", self.loss(x), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


def trainer(ranks, *callbacks, **options):
    defaults = {"strategy": "ddp" if ranks > 1 else "auto", "max_epochs": 1, "use_distributed_sampler": False}
    return make_trainer(*callbacks, accelerator="cpu", devices=ranks, **{**defaults, **options})


CONSTRAINTS = {"clipping": lambda: WeightClipping(0.1), "normalize": SpectralNormalization}


def assert_holds(name, weight):
    """Each test's weight would exceed the limit by itself, so it must lie at the limit."""
    if name == "clipping":
        assert weight.abs().max().item() == 0.1
    else:
        assert svd_sigma(weight) == pytest.approx(1, rel=1e-3)


# The callbacks, and the model's arguments.
SET_UPS = {
    "clipping": lambda: ([WeightClipping(0.1)], {}),
    "normalize": lambda: ([SpectralNormalization()], {}),
    "cap": lambda: ([SpectralNormalization(0.8, mode="cap", n_vectors=1)], {"manual": True}),
    "spectral": lambda: ([], {"penalties": [SpectralPenalty(0.1)]}),
    "exact": lambda: ([SpectralNormalization(exact=True)], {}),
    "operator": lambda: ([SpectralNormalization(conv="operator")], {}),
    "spectral_operator": lambda: ([], {"penalties": [SpectralPenalty(0.1, conv="operator")]}),
    "gradient": lambda: ([], {"penalties": [GradientPenalty(0.3)]}),
    "gradient_manual": lambda: ([], {"penalties": [GradientPenalty(0.3, at="real")], "manual": True}),
    "penalty_only": lambda: ([], {"penalties": [GradientPenalty(0.3)], "penalty_only": True}),
}


def train(name, ranks=1, *others, model_class=Model, ckpt_path=None, **options):
    callbacks, arguments = SET_UPS[name]()
    model, fitter = model_class(**arguments), trainer(ranks, *callbacks, *others, **options)
    fitter.fit(model, ckpt_path=ckpt_path)
    return model, fitter


class Editor(L.Callback):
    """Multiplies a weight by 5: after a batch, before one, and just before a checkpoint."""

    def __init__(self, path):
        self.path = path

    @torch.no_grad()
    def on_train_batch_start(self, fitter, model, batch, index):
        if index == 4:
            model.net[4].weight.mul_(5)

    @torch.no_grad()
    def on_train_batch_end(self, fitter, model, outputs, batch, index):
        if index in (1, 6):
            model.net[4].weight.mul_(5)
        if index == 6:
            fitter.save_checkpoint(self.path)


def train_with_edits(name, ranks=1, model_class=Model, **options):
    """The edited weight as each forward pass saw it, and the checkpoint's weights."""
    model, path = model_class(), f"edited_{name}.ckpt"
    seen = watch_forwards(model.net[4], lambda layer: layer.weight.detach().clone())
    trainer(ranks, CONSTRAINTS[name](), Editor(path), **options).fit(model)
    return seen, torch.load(path)["state_dict"]


def assert_edits_were_undone(name, results):
    assert_identical(results)
    seen, saved = results[0]
    assert len(seen) == 10
    for weight in (*seen, saved["net.4.weight"]):
        assert_holds(name, weight)
    torch.testing.assert_close(results[0], train_with_edits(name), rtol=0, atol=1e-9)
