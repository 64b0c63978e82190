"""In-place operators for work that is almost never needed, and that Inductor would do on every call."""

import torch
from torch import Tensor

from rangetriton import reference
from rangetriton.axes import Axes, to_maps
from rangetriton.rules import NON_FINITE, OUT_OF_BOUNDS


@torch.library.custom_op("rangetriton::flip_", mutates_args=("x",))
def flip_(
    x: Tensor, starts: Tensor, entries: Tensor, sample: int | None, channel: int | None, fold: str
) -> None:
    """Apply one layer call's neuron flips."""
    first, last = int(starts[0]), int(starts[-1])
    if first < last:
        reference.flip_neurons_(to_maps(x, Axes(sample, channel, fold), len(starts) - 1), entries[first:last])


@torch.library.custom_op("rangetriton::screen_", mutates_args=("x", "flags"))
def screen_(
    x: Tensor,
    flags: Tensor,
    limits: Tensor,
    rule: str,
    is_marked: bool,
    sample: int | None,
    channel: int | None,
    fold: str,
) -> None:
    """Detect and restrict, after one look at the extremes of the whole tensor.

    If `is_marked`, `x` comes from ReLU and holds -Inf, in place of 0, where ReLU's input did.
    """
    if x.numel() == 0:
        return
    smallest, largest = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).aminmax()
    lows, highs = limits.tolist()
    if max(lows) <= smallest.item() and largest.item() <= min(highs):
        return
    maps = to_maps(x, Axes(sample, channel, fold), len(flags))
    if is_marked:
        flags |= reference.detect(maps, limits) & NON_FINITE
        maps.masked_fill_(maps == -torch.inf, 0)
    flags |= reference.detect(maps, limits)
    rows = (flags & OUT_OF_BOUNDS).nonzero().squeeze(1)
    maps[rows] = reference.restrict(maps[rows], limits, rule)
