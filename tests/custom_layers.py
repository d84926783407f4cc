"""Layers of types that the library does not know, and their true norms by dense Jacobians."""

import torch
import torch.nn.functional as F
from torch import nn


class Custom(nn.Module):
    """Applies `use(x, weight)`."""

    def __init__(self, shape, use, name="weight"):
        super().__init__()
        self.use, self.name = use, name
        self.register_parameter(name, nn.Parameter(torch.randn(shape)))

    def forward(self, x):
        return self.use(x, getattr(self, self.name))


class Equalized(nn.Module):
    """StyleGAN's layer."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(outputs, inputs)), nn.Parameter(torch.zeros(outputs))
        self.gain = inputs**-0.5

    def forward(self, x):
        return F.linear(x, self.weight * self.gain, self.bias)


class Ensemble(nn.Module):
    def __init__(self, members, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) / inputs**0.5)

    def forward(self, x):
        return (x @ self.weight).mean(0)


class Noisy(nn.Module):
    def __init__(self, inputs=6, outputs=5):
        super().__init__()
        self.weight_mu = nn.Parameter(torch.randn(outputs, inputs))
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), 0.017))
        self.register_buffer("weight_epsilon", torch.randn(outputs, inputs))

    def forward(self, x):
        return F.linear(
            x, self.weight_mu + self.weight_sigma * self.weight_epsilon if self.training else self.weight_mu
        )


def mixed_network(seed=0):
    """A gain, a stack and a plain layer, from 20 inputs to 3 outputs."""
    torch.manual_seed(seed)
    return nn.Sequential(Equalized(20, 16), nn.Tanh(), Ensemble(3, 16, 12), nn.Tanh(), nn.Linear(12, 3))


def norms(matrices):
    return torch.linalg.matrix_norm(matrices.detach().double(), 2).flatten().tolist()


def mixed_sigmas(net):
    return [*norms(net[0].weight * net[0].gain), *norms(net[2].weight), *norms(net[4].weight)]


def jacobian_norm(function, x):
    jacobian = torch.autograd.functional.jacobian(function, x, vectorize=True)
    return norms(jacobian.reshape(-1, x.numel()))[0]
