"""Operations that move, copy or average values, with weights that do not depend on them.

Such an operation is a matrix of entries ≥ 0, whose row and column sums autograd gives without building it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_lip.bounds.signal import Call, NoBoundError, Rule, Signal, combined
from lightning_lip.functional.norms import matrix_bound


@torch.enable_grad()
def _at_ones(call: Call) -> tuple[Sequence[Tensor], Tensor]:
    inputs = [
        torch.ones(signal.shape, dtype=torch.float64, device="cpu", requires_grad=True) for signal in call.signals
    ]
    return inputs, call.run(*inputs)


def _selection(call: Call) -> Signal:
    """Each result is one input or a constant. An input that is copied k times counts k^(1/p)."""
    if call.arguments.get("accumulate"):
        raise NoBoundError("no rule is known for it with `accumulate`")
    inputs, output = _at_ones(call)
    counts = torch.autograd.grad(output, inputs, torch.ones_like(output), materialize_grads=True)
    copies = [float(count.max()) if count.numel() else 0.0 for count in counts]
    return combined((s.times(k and k ** (1 / call.p)) for s, k in zip(call.signals, copies, strict=True)), call.p)


def _padding(call: Call) -> Signal:
    return replace(_selection(call), unpadded=(call.input, tuple(call["pad"]), call.arguments.get("mode", "constant")))


def _average(call: Call) -> Signal:
    """The largest column sum for p = 1 and row sum for p = ∞. For p = 2, σ₁² ≤ the largest row sum of AᵀA."""
    signal, (inputs, rows) = call.input, _at_ones(call)
    if call.p == math.inf:
        return signal.times(float(rows.detach().abs().max()))
    (columns,) = torch.autograd.grad(rows, inputs, rows.detach() if call.p == 2 else torch.ones_like(rows))
    return signal.times(float(columns.abs().max()) ** (1 / call.p))


def _bicubic(call: Call) -> Signal:
    """It has negative weights, but it acts on each axis in turn and keeps a constant as it is."""
    height, width = call.input.shape[-2:]
    rows, columns = (torch.eye(side, dtype=torch.float64, device="cpu") for side in (height, width))
    vertical = [call.run(row.view(1, 1, -1, 1).expand(1, 1, -1, width))[0, 0, :, 0].clone() for row in rows]
    horizontal = [call.run(column.expand(1, 1, height, -1))[0, 0, 0].clone() for column in columns]
    return call.input.times(math.prod(matrix_bound(torch.stack(each, 1), call.p) for each in (vertical, horizontal)))


def _reshape(call: Call) -> Signal:
    if call.arguments.get("dtype") and "device" not in call.arguments:
        raise NoBoundError("it reads the same bits as another type")
    return call.input.times(1.0, call.input.ellipsoid if call.input.shape[-1:] == call.shape[-1:] else None)


def _copy(call: Call) -> Signal:
    return call.broadcast(call["src"]) if isinstance(call["src"], Signal) else Signal(0.0, 0.0)


def _each_axis_count(*names: str) -> str:
    return " ".join(name.format(axes) for name in names for axes in (1, 2, 3))


RESHAPES = "view _unsafe_view squeeze unsqueeze alias detach clone _to_copy"
REORDERINGS = "permute transpose t flip roll pixel_shuffle pixel_unshuffle channel_shuffle"

RULES: dict[str, Rule] = {
    RESHAPES: _reshape,
    REORDERINGS: lambda call: call.input.times(1.0),
    # Each result is a part of the input. One Signal stands for all of them.
    "slice select diagonal split split_with_sizes unbind tril triu": lambda call: call.input.times(1.0),
    "expand repeat index index_select gather unfold im2col cat stack where masked_fill": _selection,
    "slice_scatter select_scatter index_put": _selection,
    _each_axis_count("upsample_nearest{}d", "_upsample_nearest_exact{}d"): _selection,
    _each_axis_count("reflection_pad{}d", "replication_pad{}d"): _selection,
    "pad constant_pad_nd": _padding,
    "copy": _copy,
    "sum mean cumsum col2im": _average,
    _each_axis_count("avg_pool{}d", "adaptive_avg_pool{}d"): _average,
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d _upsample_bilinear2d_aa": _average,
    "upsample_bicubic2d _upsample_bicubic2d_aa": _bicubic,
}
