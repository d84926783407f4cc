"""The time that each component adds to a training step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_lip import GradientPenalty, LipschitzMixin, LipschitzMonitor
from lightning_lip.engine.stepping import Stepping
from lightning_lip.functional.matrices import Matrices
from lightning_lip.spectrum.normalizer import Normalizer
from lightning_lip.weights.batch import WeightBatch
from recipes.benchmarks.contenders import PLAIN, Contender, ours, torchs
from recipes.benchmarks.models import Workload
from recipes.benchmarks.timing import Entrant, Regression, Samples, clock, race
from recipes.tables import spread

Workloads = Mapping[str, Workload]


def added_times(workload: Workload, contenders: Mapping[str, Contender], seconds: float) -> dict[str, Samples]:
    """Milliseconds over the plain step of the same round. Under "plain" is that step itself."""
    times = race({name: Entrant(workload, each) for name, each in {"plain": PLAIN, **contenders}.items()}, seconds)
    return {name: 1e3 * (samples - (name != "plain") * times["plain"]) for name, samples in times.items()}


def beside_torch(workloads: Workloads, contenders: Mapping[str, Contender], seconds: float) -> Iterator[list[str]]:
    yield ["Model", "Plain step, ms", "torch adds, ms", *contenders]
    medians = []
    for name, workload in workloads.items():
        times = added_times(workload, {"torch": torchs(), **contenders}, seconds)
        ratios = [times[contender] / times["torch"] for contender in contenders]
        medians.append(np.median(ratios, axis=1))
        yield [name, spread(times["plain"], 1), spread(times["torch"], 1), *map(spread, ratios)]
    means = [
        f"{geometric_mean(column):.2f}" if min(column) > 0 else "lost in noise" for column in np.transpose(medians)
    ]
    yield ["Geometric mean", "", "", *means]


def stacked(pairs: Mapping[str, tuple[Workload, Workload]], seconds: float) -> Iterator[list[str]]:
    yield ["Model", "Added apart, ms", "Added in one tensor, over that"]
    for name, (joined, apart) in pairs.items():
        entrants = {"joined": Entrant(joined, ours()), "apart": Entrant(apart, ours())}
        times = race(
            {**entrants, "plain joined": Entrant(joined, PLAIN), "plain apart": Entrant(apart, PLAIN)}, seconds
        )
        added = {key: times[key] - times[f"plain {key}"] for key in entrants}
        yield [name, spread(1e3 * added["apart"], 1), spread(added["joined"] / added["apart"])]


class ByHand(Regression):
    @override
    def training_step(self, batch: Tensor) -> Tensor:
        points = batch.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(self(points).sum(), points, create_graph=True)
        penalty: Tensor = 10 * (gradient.flatten(1).norm(dim=1) - 1).square().mean()
        self.log("penalty", penalty)
        return self.loss(batch) + penalty


class WithMixin(LipschitzMixin, Regression):
    @override
    def configure_penalties(self) -> list[GradientPenalty]:
        return [GradientPenalty(10.0, reduce="sum")]


def gradient_penalty(workloads: Workloads, seconds: float) -> Iterator[list[str]]:
    yield ["Model", "Hand-written step, ms", "Ours over that"]
    for name, workload in workloads.items():
        times = race({"hand": Entrant(workload, PLAIN, ByHand), "ours": Entrant(workload, PLAIN, WithMixin)}, seconds)
        yield [name, spread(1e3 * times["hand"], 1), spread(times["ours"] / times["hand"])]


def _call_times(entrant: Entrant, methods: Mapping[str, tuple[type, str]], steps: int) -> dict[str, list[float]]:
    """Fit, and give the milliseconds of each call of each method. Under "fit" is the whole."""
    times: dict[str, list[float]] = defaultdict(list)
    running: list[str] = []

    def timed(label: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            running.append(label)
            start = clock()
            result = method(*args, **kwargs)
            elapsed = 1e3 * (clock() - start)
            running.pop()
            if "measuring" not in running:  # Its products belong to it alone.
                times[label].append(elapsed)
            return result

        return call

    with ExitStack() as patches:
        for label, (owner, name) in methods.items():
            patches.enter_context(patch.object(owner, name, timed(label, getattr(owner, name))))
        timed("fit", entrant.fit)(max_steps=steps)
    return times


def monitor(workloads: Workloads, steps: int) -> Iterator[list[str]]:
    yield ["Model", "Batch", "Step, ms", "Reading, ms", "Share of the fit"]
    for name, workload in workloads.items():
        entrant = Entrant(workload, Contender(callbacks=lambda: [LipschitzMonitor()]))
        methods = {"hook": (LipschitzMonitor, "on_train_batch_end"), "reading": (LipschitzMonitor, "_log")}
        times = _call_times(entrant, methods, steps)
        watching, whole = sum(times["hook"]), times["fit"][0]
        shape = " × ".join(map(str, workload.batch_shape))
        yield [name, shape, f"{(whole - watching) / steps:.0f}", spread(times["reading"], 0), f"{watching / whole:.1%}"]


_PASSES = {
    "⟨G, W⟩": (WeightBatch, "inner_products"),
    "G += uvᵀ, G /= s": (WeightBatch, "add_sigma_gradient_"),
    "W·s, W/s": (WeightBatch, "multiply_"),
    "uᵀW": (Matrices, "left"),
    "Wv": (Matrices, "right"),
}
_STAGES = {name: (Normalizer, name) for name in ("correct_gradients", "restore_raw", "normalize")}


def profile(workloads: Workloads, steps: int) -> Iterator[list[str]]:
    yield ["Model", "Vectors", *_PASSES, "Small operations", "Measuring, on top"]
    for name, workload in workloads.items():
        for vectors in (8, 1):
            # The start of a fit iterates until settled. A fit of one step has that alone, and is subtracted.
            run = partial(_call_times, methods={**_PASSES, **_STAGES, "measuring": (Stepping, "start_batch")})
            short, long = (run(Entrant(workload, ours(n_vectors=vectors)), steps=n) for n in (1, steps + 1))
            totals = {label: sum(times[len(short[label]) :]) for label, times in long.items()}
            *shares, on_top = (totals[label] / sum(totals[s] for s in _STAGES) for label in (*_PASSES, "measuring"))
            yield [name, str(vectors), *(f"{share:.0%}" for share in (*shares, 1 - sum(shares), on_top))]
