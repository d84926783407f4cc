"""Weights of which each rank holds a part: the DTensors of FSDP2 and tensor parallelism."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from lightning_lip.internals import of_torch


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def reshard(module: nn.Module) -> None:
    """Drop the gathered copies that FSDP2 keeps after a forward pass. They hide the parameters, and miss edits."""
    for layer in module.modules():
        if isinstance(layer, FSDPModule):
            layer.reshard()
        elif isinstance(layer, FullyShardedDataParallel):
            raise ValueError(
                "FullyShardedDataParallel (FSDP1) flattens the weights, so that none can be measured or "
                "constrained. Use FSDP2: `ModelParallelStrategy` with `fully_shard`."
            )


def held_spans(name: str, tensor: Tensor) -> Sequence[slice]:
    """Where this rank's part lies on the first two axes. It has the whole of the others."""
    assert isinstance(tensor, DTensor)
    part = tensor.to_local()
    if tensor.device_mesh.size() != dist.get_world_size():
        problem = "lives on only some of the ranks, as under pipeline parallelism"
    elif part.device.type != tensor.device_mesh.device_type:
        problem = "is offloaded to the CPU"
    elif any(placement.is_partial() or getattr(placement, "dim", 0) > 1 for placement in tensor.placements):
        problem = f"has the placements {tensor.placements}"
    else:
        offsets = of_torch.shard_offsets(tensor)
        return [slice(offset, offset + size) for offset, size in zip(offsets[:2], part.shape, strict=False)]
    raise ValueError(
        f"The sharded weight {name!r} {problem}. Shard it on axis 0 or 1 over all ranks, without offloading, "
        "or list it in `exclude`."
    )


def is_first_replica(tensor: Tensor) -> bool:
    """Whether this is the first of the ranks that hold the same part. A sum over ranks must count only that one."""
    assert isinstance(tensor, DTensor)
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return all(coordinate == 0 for placement, coordinate in places if placement.is_replicate())


@torch.no_grad()
def dense_gradient(parameter: Tensor) -> Tensor:
    """The gradient, laid out as the parameter is."""
    gradient = parameter.grad
    assert gradient is not None
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor) and gradient.placements != parameter.placements:
        gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
    return gradient.to_dense() if gradient.is_sparse else gradient
