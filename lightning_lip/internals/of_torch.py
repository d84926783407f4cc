"""Private names of torch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def split_factors(tensor: DTensor) -> list[int]:
    """For each axis of the mesh, the number of groups of which a rank holds a part each: 1, or `_StridedShard`'s."""
    return [int(getattr(placement, "split_factor", 1)) for placement in tensor.placements]


def hooked_weights(layer: nn.Module) -> dict[str, Callable[[], Tensor]]:
    """Tensors that torch's older hooks compute before each forward, with a way to compute each now."""
    found: dict[str, Callable[[], Tensor]] = {}
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            found[hook.name] = partial(hook.compute_weight, layer, do_power_iteration=False)
        elif isinstance(hook, WeightNorm):
            found[hook.name] = partial(hook.compute_weight, layer)
        elif isinstance(hook, BasePruningMethod):
            found[hook._tensor_name] = partial(hook.apply_mask, layer)
    return found


def edit_count(tensors: Sequence[Tensor]) -> int:
    """A number that grows whenever one of the tensors is changed in place."""
    return sum(tensor._version for tensor in tensors)


def copy_all_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def clamp_all_(tensors: list[Tensor], limit: float) -> None:
    torch._foreach_clamp_min_(tensors, -limit)
    torch._foreach_clamp_max_(tensors, limit)
