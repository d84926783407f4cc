import torch
from torch import nn

from lightning_lip.functional.nesting import tensors_in


class Function(nn.Module):
    """`function(x, *layers)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def jacobian_norm(model, x, p):
    def flat(x):
        return torch.cat([output.flatten() for output in tensors_in(model(x.clone()))])

    return torch.linalg.matrix_norm(torch.autograd.functional.jacobian(flat, x).flatten(1).double(), p).item()


def steepest_seen(model, shape, p):
    """The largest dense Jacobian at points of several sizes."""
    points = [torch.randn(1, *shape, dtype=torch.float64) * scale for scale in (1e-4, 0.3, 1.0, 3.0)]
    return max(jacobian_norm(model.eval(), x, p) for x in points)
