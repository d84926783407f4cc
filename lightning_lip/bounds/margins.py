"""How fast the lead of one class over another can change, for each pair of classes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from lightning_lip.bounds.graph import name_of
from lightning_lip.bounds.rules.movement import REORDERINGS, RESHAPES
from lightning_lip.bounds.rules.normalization import BATCH_NORM
from lightning_lip.bounds.upper import Walk
from lightning_lip.functional.norms import dual

# Each is affine where only one argument varies, provided that its rule has found a bound.
_AFFINE = {
    "getitem",
    *(f"aten.{name}" for name in f"{RESHAPES} {REORDERINGS} {BATCH_NORM}".split() if name != "_to_copy"),
    *(f"aten.{name}" for name in ("linear", "addmm", "mm", "mv", "matmul", "convolution", "add", "sub", "rsub", "mul")),
    *(f"aten.{name}" for name in ("div", "neg", "sum", "mean", "slice", "select", "avg_pool2d", "adaptive_avg_pool2d")),
}
_MAX_ENTRIES = 2**24
# Of an entry of an ellipsoid, whose largest is about 1.
_ELLIPSOID_ROUNDING = 1e-12


def _affine_tail(walk: Walk, output: Node, classes: int) -> list[Node]:
    """A tensor, and the affine steps from it to the output. It is the earliest whose matrix is of modest size."""
    tail = [output]
    while name_of(tail[0]) in _AFFINE and len(sources := walk.graph.sources(tail[0])) == 1:
        tail.insert(0, sources[0])
    for start, node in enumerate(tail):
        # A folded layer's bound is that of the normalization after it.
        is_plain = node not in walk.folded and isinstance(node.meta.get("val"), Tensor)
        if is_plain and math.prod(walk.signals[node].shape) * classes <= _MAX_ENTRIES:
            return tail[start:]
    return []


@torch.enable_grad()
def _matrix(walk: Walk, tail: Sequence[Node]) -> Tensor:
    """(classes, entries of the first tensor)."""
    start = value = torch.zeros(walk.signals[tail[0]].shape, dtype=torch.float64, device="cpu", requires_grad=True)
    for node in tail[1:]:
        value = walk.run_in_float64(node, value)
    rows = [torch.autograd.grad(each, start, retain_graph=True)[0].flatten() for each in value.flatten()]
    return torch.stack(rows)


def _with_a_second_class(rows: Tensor) -> Tensor:
    """One logit is that of class 1, and class 0 has the constant 0."""
    return torch.cat([torch.zeros_like(rows), rows]) if len(rows) == 1 else rows


def lead_constants(walk: Walk, leaders: Tensor, logits: int) -> Tensor:
    """Lipschitz constants of f[leader] − f[j], (leaders, classes), from a finite walk over one sample."""
    graph, q = walk.graph, dual(walk.p)
    if not graph.outputs:
        return torch.zeros(len(leaders), max(logits, 2), dtype=torch.float64, device="cpu")
    (output,) = graph.outputs
    signal = walk.signals[output]
    found = torch.tensor(signal.bound * (2 ** (1 / q) if logits > 1 else 1), dtype=torch.float64, device="cpu")
    found = found.expand(len(leaders), max(logits, 2))
    if signal.ellipsoid is not None and len(signal.ellipsoid) == logits > 1:
        squares = signal.ellipsoid.diagonal()
        spans = squares[leaders, None] + squares - 2 * signal.ellipsoid[leaders]
        found = found.minimum(signal.bound * (spans.clamp_min(0) + _ELLIPSOID_ROUNDING).sqrt())
    if len(tail := _affine_tail(walk, output, logits)) > 1:
        rows = _with_a_second_class(_matrix(walk, tail))
        distances = torch.cdist(rows[leaders], rows, q, compute_mode="donot_use_mm_for_euclid_dist")
        found = found.minimum(walk.signals[tail[0]].bound * distances)
    return found
