"""Shortcuts along chains of linear steps and activations: one matrix for a linear stretch, and tuned multipliers."""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby

from lightning_lip.bounds.graph.graph import leading_to
from lightning_lip.bounds.graph.step import Step, kinds
from lightning_lip.bounds.regions.linearity import is_linear, is_ours
from lightning_lip.bounds.regions.links import Link, Links
from lightning_lip.bounds.regions.matrices import least_work, read_matrices
from lightning_lip.bounds.regions.multipliers import Tuner
from lightning_lip.bounds.regions.system import Port, System
from lightning_lip.bounds.rules import RULES
from lightning_lip.bounds.rules.activations import ACTIVATIONS, slopes_of
from lightning_lip.bounds.rules.movement import PADDINGS, REORDERINGS, RESHAPES
from lightning_lip.bounds.signal import NoBoundError, Shortcut, Signal

# Operations that one region may take for each second of the budget, and for how many seconds at least.
_WORK_A_SECOND, _LEAST_SECONDS = 2e9, 10
# Where a block uses a weight twice, the bound often falls to 1, which is worth more time.
_SHARED_WEIGHT_FACTOR = 16
_TRIFLE = 2e8
_ACTIVATIONS = kinds(ACTIVATIONS)
_EXACT = kinds(RESHAPES, REORDERINGS, PADDINGS, "neg")


def _matters(step: Step) -> bool:
    """Whether the product of its constant and another's can be loose."""
    constants = [value for value in step.arguments.values() if not isinstance(value, Step)]
    is_shift = step.kind in ("add", "sub", "rsub") and len(step.sources) == 1 and step.sources[0].size == step.size
    is_scaling = step.kind in ("mul", "div") and all(
        not hasattr(each, "numel") or each.numel() == 1 for each in constants
    )
    return not (step.name in _EXACT or is_shift or is_scaling)


def _by_image_size(chain: Sequence[Link]) -> Iterator[list[Link]]:
    """The parts of a chain within which the tensors keep their spatial axes."""
    for (before, after), links in groupby(chain, lambda link: (link.source.shape[2:], link.end.shape[2:])):
        if before == after:
            yield list(links)


class Chains:
    def __init__(self, links: Links, curves: Mapping[Step, Port], p: float, seconds: float) -> None:
        self._links, self._curves, self._p, self._seconds = links, curves, p, seconds
        self._allowance = _WORK_A_SECOND * max(seconds, _LEAST_SECONDS)
        self._seconds_left, self._ports_left = seconds, 0
        self._in_curves = {step for port in curves.values() for step in leading_to([port.step], port.feed)}

    def _port(self, step: Step) -> Port | None:
        if step in self._curves:
            return self._curves[step]
        if (
            step.name in _ACTIVATIONS
            and is_ours(step)
            and not is_linear(step)
            and step.sources == [step.arguments["input"]]
        ):
            with suppress(NoBoundError):
                return Port(step.sources[0], step, *slopes_of(step.name, step.arguments))
        return None

    def _system(self, chain: Sequence[Link]) -> System | None:
        source, end = chain[0].source, chain[-1].end
        cuts = {link.end for link in chain[:-1] if link.branches and not all(map(is_linear, link.steps))}
        needed, steps, ports = {end}, [], []
        for step in reversed(leading_to([end], source)):
            if step not in needed:
                continue
            if (port := self._port(step)) and port.feed.index >= source.index:
                ports.append(port)
                needed.add(port.feed)
            elif is_linear(step):
                steps.append(step)
                ports += [Port(step, step)] if step in cuts else []
                needed.update(step.sources)
            else:
                return None
        return System(source, steps[::-1], ports[::-1], end)

    def _fits(self, link: Link) -> bool:
        """A curve may be several links, and its first ones have no bound of their own."""
        return link.end in self._in_curves or self._system([link]) is not None

    def _linear(self, chain: Sequence[Link], *, may_split: bool = True) -> Iterator[tuple[Step, Shortcut]]:
        system = self._system(chain)
        assert system is not None
        lacks_a_rule = any(step.name not in RULES or not step.is_real for step in system.steps)
        if not (lacks_a_rule or sum(map(_matters, system.steps)) > 1 or any(link.branches for link in chain)):
            return
        matrices = None
        with suppress(RuntimeError):  # A step that does not run on probes keeps the bound of its rule.
            matrices = read_matrices(system, self._allowance * (_SHARED_WEIGHT_FACTOR if lacks_a_rule else 1))
        if matrices:
            constant = matrices.norm(self._p)
            yield system.end, Shortcut([system.source], lambda signals, _: signals[0].times(constant), len(chain) == 1)
        elif may_split:
            for part in _by_image_size(chain):
                if 1 < len(part) < len(chain):
                    yield from self._linear(part, may_split=False)

    def _tuned(self, system: System, allowance: float, *, is_one_layer: bool = False) -> Shortcut:
        """A block that is tiny, or that may be 1-Lipschitz by construction, is bounded whatever time is left."""
        is_due = is_one_layer and (system.shares_a_weight or least_work(system) <= _TRIFLE)
        self._ports_left += len(system.ports)

        def signal(sources: list[Signal], best: float) -> Signal:
            start, constant = time.monotonic(), math.inf
            share = max(self._seconds_left, 0) * len(system.ports) / self._ports_left
            with suppress(RuntimeError):  # A step that does not run on probes keeps the bound of its rule.
                is_wanted = sources[0].bound and (is_due or share or math.isinf(best))
                if is_wanted and (matrices := read_matrices(system, allowance)):
                    constant = Tuner(system, matrices).constant(
                        best / sources[0].bound, start + share - time.monotonic()
                    )
            self._seconds_left -= min(time.monotonic() - start, share if is_due else math.inf)
            self._ports_left -= len(system.ports)
            return sources[0].times(constant)

        return Shortcut([system.source], signal, is_one_layer)

    def _stacks(self, chain: Sequence[Link]) -> Iterator[tuple[Step, Shortcut]]:
        """Whole if it is small, and otherwise in parts."""
        allowance = _WORK_A_SECOND * self._seconds
        whole = self._trimmed(chain)
        if whole and least_work(whole) <= allowance:
            yield whole.end, self._tuned(whole, allowance)
            return
        for part in _by_image_size(chain):
            if len(part) < len(chain) and (system := self._trimmed(part)) and least_work(system) <= allowance:
                yield system.end, self._tuned(system, allowance)

    def _trimmed(self, chain: Sequence[Link]) -> System | None:
        """From the first link to the last that is more than an activation. None unless there is one between."""
        places = [i for i, link in enumerate(chain) if (s := self._system([link])) and any(map(_matters, s.steps))]
        system = self._system(chain[places[0] : places[-1] + 1]) if len(places) > 1 else None
        return system if system and system.ports else None

    def shortcuts(self, steps: Sequence[Step], solved: Collection[Step]) -> Iterator[tuple[Step, Shortcut]]:
        """For these steps, of which some have an exact shortcut over their own link already."""
        in_stretches: set[Step] = set()
        in_stacks: set[Step] = set()
        for end in reversed(steps):
            if not (end.is_real and is_linear(end)):
                continue
            link = self._links.of(end)
            is_flat = all(map(is_linear, link.steps))
            if is_flat and end not in solved and (link.branches or len(link.steps) > 1 or end.name not in RULES):
                yield from self._linear([link])
            if is_flat and end not in in_stretches:
                chain = self._links.chain(end, lambda link: all(map(is_linear, link.steps)))
                in_stretches.update(each.end for each in chain)
                if sum(any(map(_matters, each.steps)) for each in chain) > 1:
                    yield from self._linear(chain)
            if self._p != 2:
                continue
            if not is_flat and end not in solved and (block := self._system([link])):
                allowance = self._allowance * (_SHARED_WEIGHT_FACTOR if block.shares_a_weight else 1)
                if least_work(block) <= allowance:
                    in_stacks.update(link.steps[:-1])
                    in_stretches.update(link.steps if block.shares_a_weight else ())
                    yield end, self._tuned(block, allowance, is_one_layer=True)
            if self._seconds and end not in in_stacks:
                chain = self._links.chain(end, self._fits)
                in_stacks.update(each.end for each in chain)
                yield from self._stacks(chain)
