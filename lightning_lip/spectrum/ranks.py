"""Keeping replicas' state identical, and refusing strategies under which that cannot be done."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lip.internals import of_lightning, of_torch
from lightning_lip.lineage import nearest_class

_REFUSED_STRATEGIES = {
    "FSDPStrategy": "FSDP1 flattens the weights into shards that are no matrices",
    "DeepSpeedStrategy": "DeepSpeed updates flat copies of the weights, outside the optimizer that Lightning holds",
    "XLAStrategy": "its ranks do not talk through `torch.distributed`",
}


def check_strategy(trainer: Trainer, owner: str) -> None:
    strategy = trainer.strategy
    refused = nearest_class(strategy, _REFUSED_STRATEGIES)
    reasons = [_REFUSED_STRATEGIES[refused]] if refused else []
    if trainer.world_size > 1 and not dist.is_initialized():
        reasons.append(_REFUSED_STRATEGIES["XLAStrategy"])
    if of_lightning.uses_local_sgd(strategy):
        reasons.append("post-local SGD lets each rank's weights go their own way")
    if reasons:
        raise ValueError(
            f"{owner} cannot run under {type(strategy).__name__}: {reasons[0]}. Use plain `strategy='ddp'`, "
            "or for a large model FSDP2: `ModelParallelStrategy` with `fully_shard`."
        )


class Ranks(NamedTuple):
    """The processes that must agree. Each method is one collective, and none if there is one process."""

    are_many: bool = False
    group: Any = None

    @classmethod
    def of(cls, trainer: Trainer) -> "Ranks":
        # Not the world of `torch.distributed`, which outlives a fit: rank 0 may go on to test alone.
        return cls(trainer.world_size > 1)

    @torch.no_grad()
    def broadcast_(self, tensors: Sequence[Tensor], numbers: Sequence[float] = ()) -> Sequence[float]:
        """Overwrite the tensors with the first rank's, and return each number's largest value on any rank."""
        if not (self.are_many and tensors):
            return numbers
        flat = torch.cat([tensor.flatten().to(tensors[0].device) for tensor in tensors])
        if numbers:
            if dist.get_rank(self.group) > 0:
                flat.fill_(-math.inf)
            flat, largest = self.maximum_(torch.cat([flat, flat.new_tensor(numbers)])).split([len(flat), len(numbers)])
            numbers = largest.tolist()
        else:
            dist.broadcast(flat, group=self.group, group_src=0)
        pieces = flat.split([tensor.numel() for tensor in tensors])
        of_torch.copy_all_(tensors, [piece.view(t.shape) for piece, t in zip(pieces, tensors, strict=True)])
        return numbers

    def maximum_(self, values: Tensor) -> Tensor:
        if self.are_many:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return values

    def largest(self, numbers: Sequence[float], device: torch.device) -> Sequence[float]:
        """Each number's largest value on any rank. NCCL needs the weights' device."""
        if not (self.are_many and numbers):
            return numbers
        return self.maximum_(torch.tensor(numbers, dtype=torch.float64, device=device)).tolist()
