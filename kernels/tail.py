"""The tail that every kernel ends in: flip, normalise, scale, add, activate, detect, restrict.

It works on a tile of any rank and layout, which a `Tile` places in the [sample, channel, position] tensor.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rangetriton.kernels.activations import activate
from rangetriton.kernels.arguments import pointer
from rangetriton.kernels.rounding import is_finite, narrow, widen
from rangetriton.kernels.rules import is_inside, replacement

OUT_OF_BOUNDS = tl.constexpr(1)
NON_FINITE = tl.constexpr(2)


class Tile(NamedTuple):
    """Where a tile's elements are. The first four fields broadcast against the tile."""

    sample: tl.tensor
    channel: tl.tensor
    position: tl.tensor  # flat, in the logical order of the positions
    valid: tl.tensor  # false where the tile overhangs the tensor
    channel_valid: tl.tensor  # shaped like `channel`
    first_sample: tl.tensor  # scalars: every valid element's sample is in this inclusive range,
    last_sample: tl.tensor  # and every sample in it exists


@triton.jit
def per_channel(vector, tile):
    return widen(tl.load(vector + tile.channel, tile.channel_valid))


@triton.jit
def load_bounds(site, channel, channel_valid):
    if site.per_channel:
        low = tl.load(pointer(site.low) + channel, channel_valid)
        high = tl.load(pointer(site.high) + channel, channel_valid)
    else:
        low = tl.load(pointer(site.low))
        high = tl.load(pointer(site.high))
    return low, high


@triton.jit
def anywhere(condition):
    """A scalar that is the same in every thread, so a branch on it is uniform."""
    return tl.max(condition.to(tl.int32)) != 0


@triton.jit
def _flip(x, tile, flips):
    index = tl.load(pointer(flips.starts) + tile.first_sample)
    end = tl.load(pointer(flips.starts) + tile.last_sample + 1)
    while index < end:
        entry = pointer(flips.entries) + 4 * index
        hit = tile.sample == tl.load(entry).to(tile.sample.dtype)
        hit = hit & (tile.position == tl.load(entry + 2).to(tile.position.dtype))
        hit = hit & (tile.channel == tl.load(entry + 1).to(tile.channel.dtype))
        bits = x.to(tl.int32 if x.dtype == tl.float32 else tl.int16, bitcast=True)
        x = tl.where(hit, bits ^ tl.load(entry + 3).to(bits.dtype), bits).to(x.dtype, bitcast=True)
        index += 1
    return x


@triton.jit
def _between_steps(value, dtype: tl.constexpr):
    """Eager PyTorch rounds after every step. That matters only in float16, where it can overflow."""
    if dtype == tl.float16:
        value = widen(narrow(value, dtype))
    return value


@triton.jit
def _normalise(value, tile, norm):
    factor = tl.rsqrt(per_channel(norm.variance, tile) + norm.eps)
    if norm.weight is not None:
        factor *= per_channel(norm.weight, tile)
    shift = -per_channel(norm.mean, tile) * factor
    if norm.bias is not None:
        shift += per_channel(norm.bias, tile)
    return value * factor + shift


@triton.jit
def _activated(x, tail):
    if tail.activation != "identity":
        x = narrow(activate(widen(x), tail.activation, tail.slope), x.dtype)
    return x


@triton.jit
def before_site(x, residual, tile, tail):
    """The tile that the site checks, and where a NaN or Inf entered the operation that made it."""
    if tail.flips is not None:
        x = _flip(x, tile, tail.flips)
    # With nothing to compute, `x` is never converted, so NaN payloads pass too.
    if tail.norm is not None or tail.scale is not None or residual is not None:
        value = widen(x)
        if tail.norm is not None:
            value = _between_steps(_normalise(value, tile, tail.norm), x.dtype)
        if tail.scale is not None:
            value = _between_steps(value * per_channel(tail.scale, tile), x.dtype)
        if residual is not None:
            value += widen(residual)
        x = narrow(value, x.dtype)
    if tail.site_on_input or tail.activation == "identity":
        poisoned = tl.full(x.shape, 0, tl.int1)
    else:
        poisoned = ~is_finite(widen(x))
        x = _activated(x, tail)
    return x, poisoned


@triton.jit
def after_site(x, tail):
    if tail.site_on_input:
        x = _activated(x, tail)
    return x


@triton.jit
def suspects(x, poisoned, tile, site):
    """The elements that raise a flag. Bounds are finite, so whatever is within them is too."""
    low, high = load_bounds(site, tile.channel, tile.channel_valid)
    return tile.valid & (poisoned | ~is_inside(widen(x), low, high))


@triton.jit
def flag_and_restrict(x, poisoned, tile, site):
    """The slow path of a site. It changes nothing in a healthy tile."""
    low, high = load_bounds(site, tile.channel, tile.channel_valid)
    value = widen(x)
    outside = ~is_inside(value, low, high)
    non_finite = poisoned | ~is_finite(value)
    # One atomic per sample: one per element would serialise on a tensor full of NaN.
    sample = tile.first_sample
    while sample <= tile.last_sample:
        own = tile.valid & (tile.sample == sample)
        flags = tl.where(anywhere(own & outside), OUT_OF_BOUNDS, 0)
        flags |= tl.where(anywhere(own & non_finite), NON_FINITE, 0)
        tl.atomic_or(pointer(site.flags) + sample, flags, flags != 0, sem="relaxed")
        sample += 1
    if site.rule != "monitor":
        x = tl.where(outside, narrow(replacement(value, low, high, site.rule, x.dtype), x.dtype), x)
    return x


@triton.jit
def guard(x, poisoned, tile, site):
    """A site, or nothing if `site` is None. A healthy tile costs the same under every rule."""
    if site is not None:  # noqa: SIM102 (the first test is made at compile time)
        if anywhere(suspects(x, poisoned, tile, site)):
            x = flag_and_restrict(x, poisoned, tile, site)
    return x


@triton.jit
def apply_tail(x, residual, tile, tail):
    """From a layer's output to the tile to store, both in the stored dtype. `residual` is a tile or None."""
    x, poisoned = before_site(x, residual, tile, tail)
    return after_site(guard(x, poisoned, tile, tail.site), tail)
