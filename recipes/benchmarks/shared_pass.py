"""R1 from the forward pass that the loss has made, beside the same written by hand."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_lip.functional import gradient_penalty, gradient_penalty_from
from recipes.benchmarks.contenders import PLAIN
from recipes.benchmarks.speed import Workloads
from recipes.benchmarks.timing import Entrant, Regression, race
from recipes.tables import spread


class ByHand(Regression):
    def r1(self, scores: Tensor, real: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        return gradient.square().flatten(1).sum(dim=1).mean()

    @override
    def training_step(self, batch: Tensor) -> Tensor:
        real = batch.detach().requires_grad_()
        scores = self(real)
        return nn.functional.softplus(-scores).mean() + 5 * self.r1(scores, real)


class SharedPass(ByHand):
    @override
    def r1(self, scores: Tensor, real: Tensor) -> Tensor:
        return gradient_penalty_from(scores, real, form="zero_centered", reduce="sum")


class OwnPass(ByHand):
    @override
    def r1(self, scores: Tensor, real: Tensor) -> Tensor:
        return gradient_penalty(self.network, real, form="zero_centered", reduce="sum")


def rows(workloads: Workloads, seconds: float) -> Iterator[list[str]]:
    ours = {"gradient_penalty_from": SharedPass, "gradient_penalty": OwnPass}
    yield ["Model", "Hand-written step, ms", *ours]
    for name, workload in workloads.items():
        times = race({key: Entrant(workload, PLAIN, each) for key, each in {"hand": ByHand, **ours}.items()}, seconds)
        yield [name, spread(1e3 * times["hand"], 1), *(spread(times[key] / times["hand"]) for key in ours)]
