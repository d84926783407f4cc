"""W ← s·W, and W ← R / s."""

import triton
import triton.language as tl

from lightning_lip.spectrum.kernels.table import STRETCH, Row, assigned, entries_of, factors, read_row, stretch_at


@triton.jit
def multiply(row: Row, weights: tl.tensor, factor: tl.tensor, part: tl.tensor, parts: tl.tensor) -> None:
    if factor != 1.0:
        entries, size = entries_of(row, weights), row.rows * row.columns
        for start in range(part * STRETCH, size, parts * STRETCH):
            at, mask = stretch_at(row, start)
            tl.store(entries + start + at, tl.load(entries + start + at, mask) * factor, mask)


@triton.jit
def rescale(
    table: tl.tensor, work: tl.tensor, weights: tl.tensor, limits: tl.tensor, is_cap: tl.constexpr, to_raw: tl.constexpr
) -> None:
    matrix, part = assigned(work)
    row = read_row(table, matrix)
    divisor, scale, _, _ = factors(tl.load(row.sigma), tl.load(limits + matrix), is_cap)
    multiply(row, weights, scale if to_raw else tl.div_rn(1.0, divisor), part, row.parts)
