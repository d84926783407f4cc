"""`GroupSort`."""

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_lip import arguments


class GroupSort(nn.Module):
    """Sort each group of neighbours, in ascending order (Anil et al., 2019).

    It only reorders, so its Lipschitz constant is 1 in every p-norm, and unlike ReLU it keeps the gradient's norm.

    Args:
        group_size: The size of a group. It must divide the size of the axis.
        dim: The axis of the features or channels.

    Examples:
        >>> GroupSort()(torch.tensor([[2.0, 1.0, 3.0, 4.0]]))
        tensor([[1., 2., 3., 4.]])
    """

    def __init__(self, group_size: arguments.Count = 2, dim: arguments.Count = 1) -> None:
        super().__init__()
        self.group_size, self.dim = arguments.count("group_size", group_size), arguments.whole_number("dim", dim)

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        if not -inputs.ndim <= self.dim < inputs.ndim or inputs.shape[self.dim] % self.group_size:
            raise ValueError(
                f"GroupSort cannot make groups of {self.group_size} on axis {self.dim} of shape {tuple(inputs.shape)}. "
                f"Give that axis a multiple of {self.group_size} entries, or change `group_size` or `dim`."
            )
        dim = self.dim % inputs.ndim
        groups = torch.unflatten(inputs, dim, (inputs.shape[dim] // self.group_size, self.group_size))
        if self.group_size != 2:
            return groups.sort(dim + 1).values.flatten(dim, dim + 1)
        # Faster than a sort. `minimum` and `maximum` would halve the gradient at a tie, as on an image's background.
        is_swapped = torch.gt(*groups.detach().unbind(dim + 1))
        return groups.gather(dim + 1, torch.stack([is_swapped, ~is_swapped], dim + 1).long()).flatten(dim, dim + 1)

    @override
    def extra_repr(self) -> str:
        return f"group_size={self.group_size}, dim={self.dim}"
