"""The tail as a pass of its own, over a layer output that a library computed."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from rangetriton.kernels.arguments import has_map_rule, tail_arguments
from rangetriton.kernels.layout import as_layout, needs_wide_offsets, output_layout, vector_width
from rangetriton.kernels.operands import Tail
from rangetriton.kernels.repair import run_repair
from rangetriton.kernels.tail import Tile, apply_tail

_TILE_BYTES = 8192
# Triton loads a per-channel vector shorter than the thread count straight into the tile's layout.
# A longer one would go through shared memory.
_MOST_CHANNELS = 64


@triton.jit(do_not_specialize=["rows", "vectors", "channels", "positions"])
def _tail_kernel(
    x,
    residual,
    out,
    tail,
    rows,
    vectors,
    channels,
    positions,
    ROW: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """The tensor is a dense matrix, in which a `ROW` is one sample, one position or one map."""
    index: tl.constexpr = tl.int64 if WIDE else tl.int32
    # Written as a product, the length tells Triton how rows are aligned.
    columns = vectors.to(index) * VECTOR
    across = (columns + COLUMNS - 1) // COLUMNS
    first_row = tl.program_id(0).to(index) // across * ROWS
    row = first_row + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0).to(index) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    valid = (row < rows) & (column < columns)
    offset = row * columns + column
    values = tl.load(x + offset, valid)
    added = tl.load(residual + offset, valid) if residual is not None else None

    last_row = tl.minimum(first_row + ROWS, rows) - 1
    if ROW == "position":
        first, last = first_row // positions, last_row // positions
        tile = Tile(row // positions, column, row % positions, valid, column < columns, first, last)
    elif ROW == "map":
        first, last = first_row // channels, last_row // channels
        tile = Tile(row // channels, row % channels, column, valid, row < rows, first, last)
    elif CHANNELS_LAST:
        tile = Tile(row, column % channels, column // channels, valid, column < columns, first_row, last_row)
    else:
        tile = Tile(
            row, column // positions, column % positions, valid, column < columns, first_row, last_row
        )
    tl.store(out + offset, apply_tail(values, added, tile, tail), valid)


def _tile_width(columns: int, narrowest: int, widest: int) -> int:
    """The widest power of two that leaves at most an eighth of the lanes idle, or else the least wasteful."""
    width = min(triton.next_power_of_2(columns), widest)
    while width > narrowest and -columns % width > columns // 8:
        width //= 2
    return width


def _launch(x: Tensor, tail: Tail, out: Tensor) -> None:
    channels_last = output_layout(out)
    samples, channels = out.shape[:2]
    positions = out.shape[2:].numel()
    size = _TILE_BYTES // out.element_size()
    per_channel_bounds = tail.site is not None and tail.site.limits.shape[1] > 1
    if tail.norm is None and tail.scale is None and not per_channel_bounds:
        row, columns, widest = "sample", channels * positions, size
    elif channels_last:
        row, columns, widest = "position", channels, _MOST_CHANNELS
    else:
        row, columns, widest = "map", positions, size
    rows = out.numel() // columns
    width = _tile_width(columns, _MOST_CHANNELS, widest)
    height = size // width
    vector = vector_width(columns, out)
    _tail_kernel[(triton.cdiv(rows, height) * triton.cdiv(columns, width),)](
        as_layout(x, channels_last),
        None if tail.residual is None else as_layout(tail.residual.expand_as(out), channels_last),
        out,
        tail_arguments(tail),
        rows,
        columns // vector,
        channels,
        positions,
        ROW=row,
        CHANNELS_LAST=channels_last,
        VECTOR=vector,
        ROWS=height,
        COLUMNS=width,
        WIDE=needs_wide_offsets(out.numel()),
    )


def launch_and_repair(launch: Callable[[Tail], None], tail: Tail, out: Tensor) -> None:
    """Do the whole of `tail`, given a `launch` that fills `out` through `apply_tail`.

    A map rule needs the whole map, so the repair follows the kernel, and an activation after it comes last.
    """
    if tail.site is None or not has_map_rule(tail.site):
        launch(tail)
        return
    postponed = tail.site_on_input and tail.activation != "identity"
    launch(tail._replace(activation="identity") if postponed else tail)
    run_repair(out, tail.site)
    if postponed:
        _launch(out, Tail(activation=tail.activation, slope=tail.slope), out)


def run_tail(x: Tensor, tail: Tail, out: Tensor) -> None:
    """Write the tail of `x` to `out`, which is contiguous or channels-last, and may be `x` itself."""
    if out.numel():
        launch_and_repair(lambda fused: _launch(x, fused, out), tail, out)
