"""The path length penalty and a shared pass, trained in ways that must all give the same weights."""

from unittest.mock import patch

import torch
from torch import nn

from lightning_lip import LipschitzMixin, PathLengthPenalty
from lightning_lip.functional import gradient_penalty_from
from tests.distributed.models import Model, network, trainer

# Each sample gets the same noise, whichever rank it lies on.
same_noise = patch("torch.randn_like", lambda images: (50 * images.detach()).cos())


def penalty(module):
    return PathLengthPenalty(module=module, decay=0.3, every_n_steps=2)


def outcome(model):
    return model.net.state_dict(), model.get_penalty("path_length").running_mean


class Generator(Model):
    def training_step(self, x, batch_idx):
        return self.loss(x) + self.lipschitz_penalty(x) + self.lipschitz_penalty(2 * x)


@same_noise
def in_a_trainer(ranks):
    trainer(ranks).fit(model := Generator([penalty("net")], batches=5))
    return outcome(model)


class Plain(LipschitzMixin, nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.net = network()
        self.wrapped = wrap(self.net)

    def configure_penalties(self):
        return [penalty("net")]


@same_noise
def in_a_plain_loop(data, wrap=lambda net: net):
    model = Plain(wrap)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for x in data:
        optimizer.zero_grad()
        x = x.clone().requires_grad_()
        (gradient_penalty_from(model.wrapped(x), x) + model.lipschitz_penalty(x)).backward()
        optimizer.step()
    return outcome(model)
