"""In-place operators for work that is almost never needed, and that Inductor would do on every call."""

import torch
from torch import Tensor

from rangetriton import reference
from rangetriton.axes import Axes, to_maps
from rangetriton.rules import OUT_OF_BOUNDS


@torch.library.custom_op("rangetriton::flip_", mutates_args=("x",))
def flip_(
    x: Tensor, starts: Tensor, entries: Tensor, sample: int | None, channel: int | None, fold: str
) -> None:
    """Apply one layer call's neuron flips."""
    first, last = int(starts[0]), int(starts[-1])
    if first < last:
        reference.flip_neurons_(to_maps(x, Axes(sample, channel, fold), len(starts) - 1), entries[first:last])


@torch.library.custom_op("rangetriton::repair_", mutates_args=("x",))
def repair_(
    x: Tensor, limits: Tensor, flags: Tensor, rule: str, sample: int | None, channel: int | None, fold: str
) -> None:
    """Restrict the flagged samples only."""
    rows = (flags & OUT_OF_BOUNDS).nonzero().squeeze(1)
    if len(rows):
        maps = to_maps(x, Axes(sample, channel, fold), len(flags))
        maps[rows] = reference.restrict(maps[rows], limits, rule)
