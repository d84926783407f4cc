"""Which regions of a graph get a shortcut. Each kind is tried from the outputs back, so the largest region wins."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import torch

from lightning_lip.bounds.graph.graph import Graph
from lightning_lip.bounds.graph.step import Step, kinds
from lightning_lip.bounds.regions.chains import Chains
from lightning_lip.bounds.regions.curves.curve import Curve, is_elementwise
from lightning_lip.bounds.regions.curves.slopes import proven_slopes
from lightning_lip.bounds.regions.groups import is_selection
from lightning_lip.bounds.regions.linearity import is_linear
from lightning_lip.bounds.regions.links import Link, Links
from lightning_lip.bounds.regions.powers import norm_shortcut
from lightning_lip.bounds.regions.switches import is_local, is_switch, switch_constant
from lightning_lip.bounds.regions.system import Port
from lightning_lip.bounds.rules import RULES
from lightning_lip.bounds.rules.activations import ACTIVATIONS, Slopes, with_slopes
from lightning_lip.bounds.signal import Shortcut, combined
from lightning_lip.internals import of_torch

_MAX_CURVE_LINKS, _MAX_CURVE_CONSTANTS = 16, 2**16


@contextmanager
def probing() -> Iterator[None]:
    """On the CPU, and without `vmap`'s warnings of slow operations."""
    with of_torch.quiet_vmap(), nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


def _scaling(sources: list[Step], constant: float, p: float) -> Shortcut:
    return Shortcut(sources, lambda signals, _: combined(signals, p).times(constant))


def _bends(link: Link) -> bool:
    return not all(map(is_linear, link.steps))


class _Plan:
    def __init__(self, graph: Graph, p: float) -> None:
        self._links, self._p = Links(graph), p
        self._proofs: dict[Hashable, Slopes | None] = {}
        self.curves: dict[Step, Port] = {}

    def curve(self, end: Step) -> Shortcut | None:
        if not (end.is_real and is_elementwise(end)):
            return None
        chain = self._links.chain(end, lambda link: all(map(is_elementwise, link.steps)), _MAX_CURVE_LINKS)
        while chain and not _bends(chain[0]):
            del chain[0]
        steps = [step for link in chain for step in link.steps]
        # Scaling before and after is left to the rules, and so is one activation that has a rule.
        if not (chain and _bends(chain[-1])) or (len(steps) == 1 and end.name in kinds(ACTIVATIONS)):
            return None
        curve = Curve(chain[0].source, steps)
        if len(curve.members) > _MAX_CURVE_CONSTANTS or curve.members.isnan().any():
            return None
        curve.merge_equal_members()
        if (key := curve.key()) not in self._proofs:
            self._proofs[key] = proven_slopes(curve)
        if (slopes := self._proofs[key]) is None:
            return None
        self.curves[end] = Port(chain[0].source, end, *slopes)
        return Shortcut([chain[0].source], lambda signals, _: with_slopes(signals[0], *slopes))

    def norm(self, end: Step) -> Shortcut | None:
        return norm_shortcut(end, self._p)

    def switch(self, end: Step) -> Shortcut | None:
        if len(end.sources) < 2 or not is_local(end) or not all(map(is_local, (link := self._links.of(end)).steps)):
            return None
        constant = switch_constant([link.source], link.steps, self._p)
        return None if constant is None else _scaling([link.source], constant, self._p)

    def sorted_pairs(self, end: Step) -> Shortcut | None:
        """Maxima and minima of two tensors that come from different layers."""
        if len(end.sources) < 2 or not (is_local(end) and is_selection(end)):
            return None
        inside, waiting = {end}, list(end.sources)
        while waiting:
            if (step := waiting.pop()) not in inside and is_local(step):
                if is_selection(step):
                    waiting += step.sources
                if is_selection(step) or (is_switch(step) and len(step.sources) == 2):
                    inside.add(step)
        steps = sorted(inside, key=lambda step: step.index)
        sources = list(dict.fromkeys(source for step in steps for source in step.sources if source not in inside))
        constant = switch_constant(sources, steps, self._p) if sum(map(is_switch, steps)) > 1 else None
        return None if constant is None else _scaling(sources, constant, self._p)


def _first_found(step: Step, *finders: Callable[[Step], Shortcut | None]) -> Shortcut | None:
    for finder in finders:
        # A step that does not run on probes keeps the bound of its rule.
        with suppress(RuntimeError):
            if shortcut := finder(step):
                return shortcut
    return None


def _while_probing(shortcut: Shortcut) -> Shortcut:
    return replace(shortcut, signal=probing()(shortcut.signal))


@torch.no_grad()
@probing()
def find_shortcuts(graph: Graph, p: float, tuning_seconds: float) -> dict[Step, list[Shortcut]]:
    plan, wanted = _Plan(graph, p), set(graph.outputs)
    found: dict[Step, list[Shortcut]] = defaultdict(list)
    for step in reversed(graph.steps):
        if step in wanted:
            shortcut = _first_found(step, plan.norm, plan.curve, plan.switch, plan.sorted_pairs)
            wanted.update((shortcut or step).sources)
            found[step] += [shortcut] if shortcut else []
    steps = [step for step in graph.steps if step in wanted]
    is_doomed = any(
        not (found[step] or step.name in RULES or step.layer is not None or is_linear(step)) for step in steps
    )
    chains = Chains(Links(graph), plan.curves, p, 0.0 if is_doomed else tuning_seconds)
    for end, shortcut in chains.shortcuts(steps, {step for step in steps if found[step]}):
        found[end].append(_while_probing(shortcut))
    return found
