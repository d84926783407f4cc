"""Operations that move, copy or add values, with weights that do not depend on them."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lightning_lip.bounds.graph.step import CPU, Step
from lightning_lip.bounds.signal import Call, NoBoundError, Rule, Signal, combined


def origins(step: Step) -> Tensor:
    """For each result of a selection, its place among all the sources' entries, from 1. A constant has 0."""
    sizes = [source.size for source in step.sources]
    places = torch.arange(1, sum(sizes) + 1, dtype=torch.float64, device=CPU).split(sizes)
    codes = [each.view(source.shape) for each, source in zip(places, step.sources, strict=True)]
    is_moved = step.run_in_float64(*map(torch.zeros_like, codes)) == 0
    return step.run_in_float64(*codes).where(is_moved, 0).long()


def _selection(call: Call) -> Signal:
    """Each result is one input or a constant. An input that is copied k times counts k^(1/p)."""
    if call.arguments.get("accumulate"):
        raise NoBoundError("no rule is known for it with `accumulate`")
    sizes = [source.size for source in call.step.sources]
    counts = origins(call.step).flatten().bincount(minlength=sum(sizes) + 1)[1:].split(sizes)
    copies = [float(count.max()) if count.numel() else 0.0 for count in counts]
    return combined((s.times(k and k ** (1 / call.p)) for s, k in zip(call.signals, copies, strict=True)), call.p)


def _padding(call: Call) -> Signal:
    return replace(_selection(call), unpadded=(call.input, tuple(call["pad"]), call.arguments.get("mode", "constant")))


def _total(call: Call, terms: float, weight: float = 1.0) -> Signal:
    """Each result adds up to this many inputs, and no input counts twice."""
    return call.input.times(weight * terms ** (1 - 1 / call.p) if terms else 0.0)


def terms_of(step: Step) -> float:
    """Of each result of a reduction."""
    return step.sources[0].size / max(step.size, 1)


def _overlap_add(call: Call) -> Signal:
    ones = torch.ones(call.input.shape, dtype=torch.float64, device=CPU)
    return _total(call, float(call.step.run_in_float64(ones).max()))


def _running_sum(call: Call) -> Signal:
    length = call.shape[call["dim"]] if call.shape else 1
    return call.input.times(0.5 / math.sin(math.pi / (4 * length + 2)) if call.p == 2 else length)


def _reshape(call: Call) -> Signal:
    if call.step.name == "aten.view" and call.step.dtype != call.step.sources[0].dtype:
        raise NoBoundError("it reads the same bits as another type")
    return call.input.times(1.0, call.input.ellipsoid if call.input.shape[-1:] == call.shape[-1:] else None)


def each_axis_count(*names: str) -> str:
    return " ".join(name.format(axes) for name in names for axes in (1, 2, 3))


RESHAPES = "view _unsafe_view squeeze unsqueeze clone _to_copy"
REORDERINGS = "permute transpose t flip roll pixel_shuffle pixel_unshuffle channel_shuffle"
PIECES = "split split_with_sizes unbind"
PARTS = f"{PIECES} slice select diagonal tril triu"
PADDINGS = "pad constant_pad_nd"
COPIES = (
    "expand repeat copy index index_select masked_select gather unfold im2col cat stack where masked_fill "
    f"slice_scatter select_scatter index_put {each_axis_count('reflection_pad{}d', 'replication_pad{}d')}"
)
SELECTIONS = " ".join((RESHAPES, REORDERINGS, PARTS, PADDINGS, COPIES))
SUMS = "sum mean cumsum col2im"

RULES: dict[str, Rule] = {
    RESHAPES: _reshape,
    f"{REORDERINGS} {PARTS}": lambda call: call.input.times(1.0),
    COPIES: _selection,
    PADDINGS: _padding,
    "sum": lambda call: _total(call, terms_of(call.step)),
    "mean": lambda call: _total(call, terms_of(call.step), 1 / max(terms_of(call.step), 1)),
    "cumsum": _running_sum,
    "col2im": _overlap_add,
}
