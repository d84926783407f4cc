"""Weights handled together, so that an iteration's many small operations are not repeated for each layer."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from lightning_lip.functional.convolution import ConvolutionMap
from lightning_lip.functional.layout import Layout
from lightning_lip.functional.matrices import Matrices
from lightning_lip.functional.numerics import full_precision_no_grad, widest, working_dtype
from lightning_lip.functional.power_iteration import Estimate
from lightning_lip.functional.sketch import sketch_probe
from lightning_lip.weights.pieces import Piece, Shard, Stack
from lightning_lip.weights.sharding import is_sharded, local
from lightning_lip.weights.views import Views, memory_of
from lightning_lip.weights.weight import Weight

# Equal weights of up to this many entries are stacked. A GPU copies fast, and pays for each call.
_MAX_STACKED_ON_CPU = 2**11
_MAX_STACKED_ELSEWHERE = 2**20
# Padding of this many entries in each vector costs about as much as another batch.
_MAX_PADDING = 2**14
# Limits the temporary copies that stacks, 16-bit weights and strided ones need.
_MAX_BATCH_ENTRIES = 2**26
# Sharded weights share a batch if their sides are up to this, or within one factor of four above it.
_SMALLEST_SIZE_CLASS = 2**11


class WeightBatch:
    """L weights of one type and device. It refers to the model's tensors, and copies none."""

    def __init__(self, pieces: Sequence[Piece], dtype: torch.dtype, device: torch.device) -> None:
        self.weights = [weight for piece in pieces for weight in piece.weights]
        self.names = tuple(weight.name for weight in self.weights)
        self.layout = Layout(
            [piece.slot for piece in pieces], working_dtype(dtype), device, isinstance(pieces[0], Shard)
        )
        self._pieces = pieces
        self._spans = [slice(*ends) for ends in pairwise(accumulate((p.slot.size for p in pieces), initial=0))]
        self._parameters = None if any(weight.compute for weight in self.weights) else self._read()
        self._may_keep_views = False
        self._kept: Views | None = None

    def keep_views(self) -> None:
        """For a batch that is used at each step. Stacks of small weights already take few calls."""
        layout = self.layout
        is_plain = all(type(piece) is Piece for piece in self._pieces) and layout.is_on_cpu
        unfit = (w.compute or w.output_axis or w.input_sizes or w.tensor.dtype != layout.dtype for w in self.weights)
        self._may_keep_views = is_plain and not any(unfit)

    def _read(self) -> list[Tensor]:
        return [weight.tensor for weight in self.weights]

    def tensors(self) -> list[Tensor]:
        return self._parameters or self._read()

    def _by_piece(self, tensors: list[Tensor]) -> Iterator[list[Tensor]]:
        return map(tensors.__getitem__, self._spans)

    def _views(self, gradients: Sequence[Tensor] = ()) -> Views | None:
        if not self._may_keep_views or not all(gradient.is_contiguous() for gradient in gradients):
            return None
        tensors = self.tensors()
        if self._kept is None or self._kept.memory != memory_of(tensors):
            self._kept = None
            if all(tensor.is_contiguous() for tensor in tensors):
                self._kept = Views(tensors, self._matrices([each.detach() for each in tensors]), self.probe[0, 0])
        return self._kept

    def matrices(self) -> Matrices:
        views = self._views()
        return views.matrices if views else self._matrices(self.tensors())

    def _matrices(self, tensors: list[Tensor]) -> Matrices:
        parts = zip(self._pieces, self._by_piece(tensors), strict=True)
        return Matrices([piece.linear_map(tensors) for piece, tensors in parts], self.layout)

    @cached_property
    def probe(self) -> Tensor:
        """The mix of rows that makes a sketch, (L, 1, M)."""
        layout = self.layout
        return sketch_probe(layout.rows, layout.dtype, layout.device).expand(len(self.names), 1, -1)

    def sketches(self) -> Tensor:
        """Of the weights as they are now, (L, N). The next call may overwrite them."""
        views = self._views()
        return views.sketches() if views else self.matrices().left(self.probe)[:, 0]

    def multiply_(self, factors: Tensor, *, unseen: bool = False) -> None:
        """Scale each weight by its own factor, (L,). With `unseen`, autograd does not learn of the change."""
        targets = [local(tensor).data for tensor in self.tensors()] if unseen else self.tensors()
        parts = zip(self._pieces, self._by_piece(targets), self.layout.by_slot(factors), strict=True)
        for piece, tensors, factor in parts:
            piece.multiply_(tensors, factor)

    def inner_products(self, others: list[Tensor]) -> Tensor:
        """⟨other, W⟩ for each weight, (L,)."""
        if views := self._views(others):
            return views.inner_products(others)
        layout = self.layout
        products = torch.zeros(len(others), dtype=layout.dtype, device=layout.device)
        operands = self._by_piece(self.tensors()), self._by_piece(others), layout.by_slot(products)
        for piece, tensors, other, out in zip(self._pieces, *operands, strict=True):
            piece.inner_products(tensors, other, out)
        return layout.total_(products)

    def sigma_gradient(self, estimate: Estimate) -> Sequence[Tensor]:
        """The gradient of each σ₁, in a compact form from which elementwise operations make the rest."""
        return estimate.u, estimate.v

    def add_sigma_gradient_(
        self, others: list[Tensor], parts: Sequence[Tensor], amounts: Tensor, factors: Tensor, *, elementwise: bool
    ) -> None:
        """other ← (other + amount · uvᵀ) · factor, for each weight. `elementwise` rounds alike under every BLAS."""
        layout, (u, v) = self.layout, parts
        if not elementwise and (views := self._views(others)):
            return views.add_outer_(others, u, v, amounts, factors)
        operands = (
            layout.by_rows(u[:, None] * amounts.view(-1, 1, 1)),
            layout.by_columns(v[:, None]),
            layout.by_slot(factors),
        )
        for piece, other, rows, columns, factor in zip(self._pieces, self._by_piece(others), *operands, strict=True):
            piece.add_outer_(other, rows, columns, factor)


class OperatorBatch(WeightBatch):
    """One convolution as an operator. Its vectors are whole images, so sharing a batch would save nothing."""

    def __init__(self, weight: Weight, tensor: Tensor) -> None:
        super().__init__([Piece([weight], tensor)], tensor.dtype, tensor.device)
        self._convolution = weight.convolution

    def matrices(self) -> Matrices:
        return Matrices([ConvolutionMap(self._convolution, self.tensors()[0].to(self.layout.dtype))], self.layout)

    def sigma_gradient(self, estimate: Estimate) -> Sequence[Tensor]:
        convolution = self._convolution
        images = estimate.v.unflatten(1, convolution.input_shape), estimate.u.unflatten(1, convolution.output_shape)
        return [convolution.kernel_gradient(*images)]

    def add_sigma_gradient_(
        self, others: list[Tensor], parts: Sequence[Tensor], amounts: Tensor, factors: Tensor, *, elementwise: bool
    ) -> None:
        others[0].addcmul_(parts[0], amounts).mul_(factors)


def _as_pieces(members: Sequence[tuple[Weight, Tensor]]) -> Iterator[Piece]:
    equals: dict[tuple[torch.Size, int], list[tuple[Weight, Tensor]]] = {}
    for weight, tensor in members:
        equals.setdefault((tensor.shape, weight.output_axis), []).append((weight, tensor))
    for group in equals.values():
        first = group[0][1]
        if len(group) > 2 and first.numel() <= (_MAX_STACKED_ON_CPU if first.is_cpu else _MAX_STACKED_ELSEWHERE):
            size = _MAX_BATCH_ENTRIES // first.numel()
            for start in range(0, len(group), size):
                yield Stack([weight for weight, _ in group[start : start + size]], first)
        else:
            yield from (Piece([weight], tensor) for weight, tensor in group)


def _packed(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Runs of pieces that are near enough in shape to share padded vectors."""
    run: list[Piece] = []
    count = rows = columns = used = entries = 0
    for piece in sorted(pieces, key=lambda piece: (max(piece.slot.shape), piece.slot.shape)):
        size, (m, n) = piece.slot.size, piece.slot.shape
        padding = (count + size) * (max(rows, m) + max(columns, n)) - used - size * (m + n)
        if run and (padding > _MAX_PADDING or entries + size * m * n > _MAX_BATCH_ENTRIES):
            yield run
            run, count, rows, columns, used, entries = [], 0, 0, 0, 0, 0
        run.append(piece)
        count, rows, columns = count + size, max(rows, m), max(columns, n)
        used, entries = used + size * (m + n), entries + size * m * n
    yield run


def _by_size_class(members: Sequence[tuple[Weight, Tensor]]) -> Iterable[list[Piece]]:
    """Each batch of shards costs collectives, so their number must not grow with the number of layers."""
    classes: dict[tuple[int, ...], list[Piece]] = {}
    for weight, tensor in members:
        size_class = tuple(max(side - 1, _SMALLEST_SIZE_CLASS - 1).bit_length() // 2 for side in weight.matrix_shape)
        classes.setdefault(size_class, []).append(Shard([weight], tensor))
    return classes.values()


@torch.no_grad()
def in_batches(weights: Iterable[Weight]) -> list[WeightBatch]:
    """Group the weights that are ready, in an order that is the same on every rank."""
    batches: list[WeightBatch] = []
    kinds: dict[tuple[torch.dtype, torch.device, bool], list[tuple[Weight, Tensor]]] = {}
    for weight in weights:
        if weight.is_ready:
            tensor = weight.tensor
            if weight.input_sizes is None:
                kinds.setdefault((tensor.dtype, tensor.device, is_sharded(tensor)), []).append((weight, tensor))
            else:
                batches.append(OperatorBatch(weight, tensor))
    for (dtype, device, are_shards), members in kinds.items():
        runs = _by_size_class(members) if are_shards else _packed(_as_pieces(members))
        batches += [WeightBatch(run, dtype, device) for run in runs]
    return batches


def in_lasting_batches(weights: Iterable[Weight]) -> list[WeightBatch]:
    batches = in_batches(weights)
    for batch in batches:
        batch.keep_views()
    return batches


def frobenius_norms(weights: Iterable[Weight]) -> dict[str, float]:
    norms: dict[str, float] = {}
    for batch in in_batches(weights):
        layout = batch.layout
        with full_precision_no_grad(layout.device):
            parts = torch.zeros(len(batch.names), dtype=layout.dtype, device=layout.device)
            for linear_map, out in zip(batch.matrices().maps, layout.by_slot(parts), strict=True):
                if linear_map is not None:
                    out.copy_(linear_map.frobenius_norms())
            norms.update(zip(batch.names, layout.total_(widest(parts).square()).sqrt().tolist(), strict=True))
    return norms
