"""Activations on float32 values. All of them pass NaN on, as PyTorch's do.

Beyond about 30 instructions an element, arithmetic and not memory sets a kernel's pace. So these avoid
`tl.erf`, `tl.exp` and `/`, which spend most of theirs on ranges that don't matter here.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from rangetriton.kernels import rounding

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def maximum(a, b):
    """Unlike the default `tl.maximum`, this keeps NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _relu6(x):
    return tl.minimum(maximum(x, 0.0), 6.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _times_sigmoid(factor, x, slope: tl.constexpr = 1.0):
    """`factor * sigmoid(slope * x)`."""
    divisor = 1.0 + tl.exp2(x * (-slope * _LOG2_E))
    return factor / divisor if rounding.INTERPRETED else libdevice.fast_dividef(factor, divisor)


@triton.jit
def _gelu(x):
    # A minimax fit of log₂ Φ(-t) that falls for every t. In float32 it is as accurate as erf.
    t = tl.abs(x)
    fit = (((-1.2611564e-06 * t + 2.0928654e-05) * t - 1.0082091e-04) * t - 3.3620212e-04) * t + 7.3119877e-03
    beyond = tl.exp2((((fit * t - 5.2657057e-02) * t - 0.45916057) * t - 1.1511097) * t - 1.0)
    return x * tl.where(x > 0.0, 1.0 - beyond, beyond)


@triton.jit
def _tanh(x):
    # The exponential form cancels near zero, where the series is exact to float32.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1.0 - _times_sigmoid(2.0, x, -2.0))


@triton.jit
def activate(x, name: tl.constexpr, slope):
    if name == "relu":
        x = maximum(x, 0.0)
    elif name == "relu6":
        x = _relu6(x)
    elif name == "leaky_relu":
        x = tl.where(x > 0.0, x, x * slope)
    elif name == "silu":
        x = _times_sigmoid(x, x)
    elif name == "gelu":
        x = _gelu(x)
    elif name == "gelu_tanh":
        # (1 + tanh u) / 2 is sigmoid(2u).
        x = _times_sigmoid(x, x * (1.0 + 0.044715 * x * x), 1.5957691216057308)
    elif name == "hardswish":
        x = x * _relu6(x + 3.0) * (1 / 6)
    elif name == "hardsigmoid":
        x = _relu6(x + 3.0) * (1 / 6)
    elif name == "sigmoid":
        x = _times_sigmoid(1.0, x)
    elif name == "tanh":
        x = _tanh(x)
    else:
        tl.static_assert(name == "identity", "unknown activation")
    return x
