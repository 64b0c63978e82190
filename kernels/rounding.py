"""Conversion between the stored dtype and float32, in which every kernel computes."""

import triton
import triton.language as tl

# Triton's interpreter truncates to bfloat16 and mangles its subnormals, so there the bits are moved by hand.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def widen(x):
    """`x` as float32."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        value = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = x.to(tl.float32)
    return value


@triton.jit
def narrow(value, dtype: tl.constexpr):
    """The float32 `value` rounded to the nearest `dtype`, ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.int32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        x = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        x = value.to(dtype)
    return x


@triton.jit
def is_finite(value):
    return tl.abs(value) < INFINITY
