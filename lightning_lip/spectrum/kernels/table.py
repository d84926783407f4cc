"""The table that has a row for each matrix, and what every kernel reads from it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from lightning_lip.spectrum.normalizer import scale_range


class Row(NamedTuple):
    """A matrix is a dense stretch of memory, (outer, rows, inner). Its columns are counted in that order.

    The host writes whole numbers, and a kernel reads them as scalars and pointers.
    """

    owner: Any  # Its tensor, in a list of addresses.
    start: Any  # In that tensor, in entries.
    rows: Any
    columns: Any
    inner: Any
    parts: Any  # The programs that share a pass over its entries.
    vectors: Any
    padded_rows: Any  # From one vector to the next, in `block`, `momentum` and `noise`.
    # The rest are addresses.
    places: Any  # For each column, its place in `v` and `sketch`, which go by the tensor's shape.
    noise: Any
    sigma: Any
    u: Any
    v: Any
    block: Any
    momentum: Any
    sketch: Any
    alignments: Any  # Each part's share of ⟨G, W⟩.
    new_sketch: Any
    inputs: Any  # block · W, (vectors, columns)
    peaks: Any  # The largest entry of each strip of those.
    outputs: Any  # inputs · Wᵀ / the largest peak², (vectors, rows)


WARPS = 8

# A kernel may read a global only as a constant of this kind.
_WIDTH = tl.constexpr(len(Row._fields))
MAX_VECTORS = tl.constexpr(16)
MAX_PARTS = tl.constexpr(512)
TILE = tl.constexpr(64)
STRETCH = tl.constexpr(64 * 64)
INF = tl.constexpr(float("inf"))
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_LOWEST_SCALE, _HIGHEST_SCALE = map(tl.constexpr, scale_range(torch.float32))


@triton.jit
def assigned(work: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's matrix, and its part or strip of it."""
    pair = work + 2 * tl.program_id(0).to(tl.int64)
    return tl.load(pair), tl.load(pair + 1)


@triton.jit
def _floats(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.pointer_type(tl.float32))


@triton.jit
def read_row(table: tl.tensor, matrix: tl.tensor) -> Row:
    """The compiler drops the loads that a kernel does not use."""
    at = table + matrix * _WIDTH
    return Row(
        tl.load(at + 0),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6),
        tl.load(at + 7),
        tl.load(at + 8).to(tl.pointer_type(tl.int32)),
        _floats(at + 9),
        _floats(at + 10),
        _floats(at + 11),
        _floats(at + 12),
        _floats(at + 13),
        _floats(at + 14),
        _floats(at + 15),
        _floats(at + 16),
        _floats(at + 17),
        _floats(at + 18),
        _floats(at + 19),
        _floats(at + 20),
    )


@triton.jit
def entries_of(row: Row, addresses: tl.tensor) -> tl.tensor:
    return _floats(addresses + row.owner) + row.start


@triton.jit
def stretch_at(row: Row, start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Offsets from `start`, and which of them lie in the matrix. They are kept to 32 bits, to spare registers."""
    at = tl.arange(0, STRETCH)
    return at, at < tl.minimum(row.rows * row.columns - start, STRETCH).to(tl.int32)


@triton.jit
def places_of(row: Row, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(row.places + columns, mask, 0)


@triton.jit
def offsets_of(rows: tl.tensor, columns: tl.tensor, height: tl.tensor, inner: tl.tensor) -> tl.tensor:
    return (rows * inner)[:, None] + (columns // inner * (height * inner) + columns % inner)[None, :]


@triton.jit
def finite(values: tl.tensor) -> tl.tensor:
    """With 0 for NaN and infinities."""
    return tl.where(tl.abs(values) < INF, values, 0.0)


@triton.jit
def at_least(values: tl.tensor, lowest: float) -> tl.tensor:
    """NaN stays NaN."""
    return tl.where(values < lowest, lowest, values)


@triton.jit
def factors(sigma: tl.tensor, limit: tl.tensor, is_cap: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The fields of `Factors`."""
    ratio = tl.div_rn(finite(sigma), limit)  # σ₁ over itself must be exactly 1.
    is_scaled = ratio > (1.0 if is_cap else TINY)
    divisor = tl.where(is_scaled, ratio, 1.0)
    scale = tl.minimum(tl.maximum(divisor, _LOWEST_SCALE), _HIGHEST_SCALE)
    return divisor, scale, finite(sigma) / divisor, tl.where(is_scaled, -1.0 / limit, 0.0)
