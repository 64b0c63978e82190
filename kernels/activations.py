"""Activations on float32 values. All of them pass NaN on, as PyTorch's do."""

import triton
import triton.language as tl


@triton.jit
def maximum(a, b):
    """Unlike the default `tl.maximum`, this keeps NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _relu6(x):
    return tl.minimum(maximum(x, 0.0), 6.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _tanh(x):
    # The exponential form cancels near zero, where the series is exact to float32.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def activate(x, name: tl.constexpr, slope):
    if name == "relu":
        x = maximum(x, 0.0)
    elif name == "relu6":
        x = _relu6(x)
    elif name == "leaky_relu":
        x = tl.where(x > 0.0, x, x * slope)
    elif name == "silu":
        x = x / (1.0 + tl.exp(-x))
    elif name == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif name == "gelu_tanh":
        # (1 + tanh u) / 2 is sigmoid(2u).
        x = x / (1.0 + tl.exp(-1.5957691216057308 * x * (1.0 + 0.044715 * x * x)))
    elif name == "hardswish":
        x = x * _relu6(x + 3.0) * (1 / 6)
    elif name == "hardsigmoid":
        x = _relu6(x + 3.0) * (1 / 6)
    elif name == "sigmoid":
        x = 1.0 / (1.0 + tl.exp(-x))
    elif name == "tanh":
        x = _tanh(x)
    else:
        tl.static_assert(name == "identity", "unknown activation")
    return x
