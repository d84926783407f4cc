"""The groups of entries that some steps combine with each other, and with no others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_lip.bounds.graph.step import Step, kinds
from lightning_lip.bounds.rules.movement import SELECTIONS, origins

_MAX_GROUP = 4
PAIRS = kinds("max min amax amin")
_SELECTIONS = kinds(SELECTIONS)


def is_selection(step: Step) -> bool:
    return (
        step.name in _SELECTIONS
        and all(each.is_real for each in (step, *step.sources))
        and not step.arguments.get("accumulate")
    )


@dataclass(frozen=True)
class Groups:
    """The sources' entries are numbered from 1, and 0 stands for a constant.

    Attributes:
        size: Of the largest group.
        labels: For each entry of each tensor, one of the sources' entries that it depends on.
        numbers: For each of the sources' entries, its group.
        ranks: And its place within that group, from 1.
    """

    size: int
    labels: dict[Step, Tensor]
    numbers: Tensor
    ranks: Tensor

    @property
    def count(self) -> int:
        return int(self.numbers.max()) + 1

    def of(self, step: Step) -> Tensor:
        return self.numbers[self.labels[step].flatten()]

    def probes(self, source: Step) -> Tensor:
        """Zeros, and then for each place the entries that have it."""
        ranks = self.ranks[self.labels[source]]
        return torch.stack([ranks == rank for rank in range(self.size + 1)]).double()


def _labelled(step: Step, given: Sequence[Tensor], links: list[Tensor]) -> Tensor:
    if is_selection(step):
        return torch.cat([given[0].new_zeros(1), *(each.flatten() for each in given)])[origins(step)]
    if step.name in PAIRS and "other" not in step.arguments:
        given = [each.reshape(step.shape) for each in given[0].unbind(int(torch.tensor(step.arguments["dim"])))]
    stacked = torch.stack([each.expand(step.shape) for each in given])
    label = stacked.amax(dim=0)
    links += [torch.stack([each, label])[:, (each > 0) & (each != label)] for each in stacked]
    return label


def find_groups(sources: Sequence[Step], steps: Sequence[Step]) -> Groups | None:
    """None if any has more than a few entries."""
    sizes = [source.size for source in sources]
    leaders = torch.arange(sum(sizes) + 1)
    labels = {source: each.view(source.shape) for source, each in zip(sources, leaders[1:].split(sizes), strict=True)}
    found = [leaders.new_zeros(2, 0)]
    for step in steps:
        labels[step] = _labelled(step, [labels[source] for source in step.sources], found)
    links = torch.cat(found, dim=1)
    for _ in range(_MAX_GROUP):
        ends = leaders[links]
        if torch.equal(ends[0], ends[1]):
            break
        leaders = leaders.scatter_reduce(0, links.flatten(), ends.amin(dim=0).repeat(2), "amin")
    else:
        return None
    _, numbers, counts = leaders.unique(return_inverse=True, return_counts=True)
    order = numbers.argsort(stable=True)
    ranks = (
        torch.empty_like(order).scatter_(0, order, torch.arange(len(order))) - (counts.cumsum(0) - counts)[numbers] + 1
    )
    return Groups(int(counts.max()), labels, numbers, ranks) if counts.max() <= _MAX_GROUP else None
