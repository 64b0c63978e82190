"""From a tile of sums to memory: bias, the shared tail, pooling within the tile, and the store."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rangetriton.kernels import rounding
from rangetriton.kernels.activations import maximum
from rangetriton.kernels.arguments import (
    SiteArguments,
    TailArguments,
    dense_vector,
    site_arguments,
    tail_arguments,
)
from rangetriton.kernels.geometry import below, row_offsets, view_of
from rangetriton.kernels.operands import Layer, Pool, Tail
from rangetriton.kernels.rounding import is_finite, narrow, widen
from rangetriton.kernels.tail import Tile, apply_tail, guard, per_channel


class Epilogue(NamedTuple):
    out: Tensor
    bias: Tensor | None
    residual: Tensor | None
    tail: TailArguments
    pool_site: SiteArguments


def epilogue_arguments(
    layer: Layer, tail: Tail, pool: Pool | None, out: Tensor, size: tuple[int, ...]
) -> dict:
    """A kernel's `epilogue`, `OUT` and `RESIDUAL`. `size` is that of one sample before any pooling."""
    residual = None if tail.residual is None else tail.residual.expand(len(out), *size)
    pool_site = site_arguments(None if pool is None else pool.site)
    return {
        "epilogue": Epilogue(out, dense_vector(layer.bias), residual, tail_arguments(tail), pool_site),
        "OUT": view_of(out),
        "RESIDUAL": None if residual is None else view_of(residual),
    }


@triton.jit
def tile_of(rows, first_channel, CHANNELS: tl.constexpr, TOTAL: tl.constexpr):
    channel = first_channel + tl.arange(0, CHANNELS)[None, :]
    exists = below(channel, TOTAL, CHANNELS)
    valid = rows.valid & exists
    return Tile(rows.sample, channel, rows.position, valid, exists, rows.first_sample, rows.last_sample)


@triton.jit
def _addresses(tensor, rows, tile, VIEW: tl.constexpr):
    return tensor + row_offsets(rows, VIEW) + tile.channel * VIEW.channel_stride


@triton.jit
def load_residual(epilogue, rows, tile, RESIDUAL: tl.constexpr):
    """Called before the sums are made, so that it arrives meanwhile."""
    return tl.load(_addresses(epilogue.residual, rows, tile, RESIDUAL), tile.channel_valid)


@triton.jit
def finish(sums, residual, tile, epilogue):
    if epilogue.bias is not None:
        sums += per_channel(epilogue.bias, tile)
    if residual is not None and not rounding.INTERPRETED:
        # Triton changes the layout before this conversion, but after `widen`: twice the bytes.
        residual = residual.to(tl.float32)
    return apply_tail(sums, residual, tile, epilogue.tail, epilogue.out.dtype.element_ty)


@triton.jit
def pool_pairs(y, pooled_tile, epilogue, BOX: tl.constexpr, KIND: tl.constexpr):
    """2×2 pooling of a tile whose rows are a box, and the pool's own site."""
    CHANNELS: tl.constexpr = y.shape[1]
    windows = y.reshape(BOX.samples * BOX.height // 2, 2, BOX.width // 2, 2, CHANNELS).permute(0, 2, 4, 3, 1)
    upper, lower = windows.reshape(y.shape[0] // 4, CHANNELS, 2, 2).split()
    a, b = widen(upper).split()
    c, d = widen(lower).split()
    pooled = maximum(maximum(a, b), maximum(c, d)) if KIND == "max" else (a + b + c + d) * 0.25
    poisoned = ~(is_finite(a) & is_finite(b) & is_finite(c) & is_finite(d))
    return guard(narrow(pooled, y.dtype), poisoned, pooled_tile, epilogue.pool_site)


@triton.jit
def store(y, rows, tile, epilogue, OUT: tl.constexpr):
    tl.store(_addresses(epilogue.out, rows, tile, OUT), y, tile.valid)
