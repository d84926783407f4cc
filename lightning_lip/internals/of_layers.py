"""Private names of torch's layers."""

from torch import Tensor, nn


def buffer_table(layer: nn.Module) -> dict[str, Tensor | None]:
    """The container in which a layer keeps its own buffers, those that are None too."""
    return layer._buffers
