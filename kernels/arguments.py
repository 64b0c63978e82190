"""Operands as kernels take them: nested tuples, in which `None` and `constexpr` fields select the code."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rangetriton.kernels.operands import Norm, Site, Tail

MAP_RULES = ("fmap_rescale", "fmap_avg")


class Row(NamedTuple):
    """A pointer into a shared table, for which a kernel is compiled once wherever it points.

    Triton specialises on the alignment of every pointer in a tuple, and on integers that are 1 or
    multiples of 16, whatever `do_not_specialize` says. The storage is aligned, and the code is neither.
    """

    storage: Tensor
    code: int


def _row(tensor: Tensor, skip: int = 0) -> Row:
    return Row(tensor.as_strided((1,), (1,), 0), 2 * (int(tensor.storage_offset()) + skip) + 3)


@triton.jit
def pointer(row):
    return row.storage + ((row.code >> 1) - 1)


class SiteArguments(NamedTuple):
    low: Row
    high: Row
    flags: Row
    per_channel: tl.constexpr
    rule: tl.constexpr


class FlipArguments(NamedTuple):
    starts: Row
    entries: Row


class TailArguments(NamedTuple):
    flips: FlipArguments | None
    norm: Norm | None
    scale: Tensor | None
    activation: tl.constexpr
    slope: float
    site: SiteArguments | None
    site_on_input: tl.constexpr


def has_map_rule(site: Site | None) -> bool:
    return site is not None and site.rule in MAP_RULES


def site_arguments(site: Site | None) -> SiteArguments | None:
    """Under a map rule the site only detects: `run_repair` does the rest."""
    if site is None:
        return None
    per_channel = site.limits.shape[1] > 1
    limits = site.limits.contiguous() if per_channel and site.limits.stride(1) != 1 else site.limits
    if not site.flags.is_contiguous():
        raise ValueError("A site's flags must be contiguous.")
    rule = "monitor" if has_map_rule(site) else site.rule
    return SiteArguments(
        _row(limits),
        _row(limits, limits.stride(0)),
        _row(site.flags),
        tl.constexpr(per_channel),
        tl.constexpr(rule),
    )


def _vector(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def tail_arguments(tail: Tail) -> TailArguments:
    """Everything `apply_tail` needs but the residual, which each kernel loads in its own way."""
    flips, norm = None, tail.norm
    if tail.flips is not None and tail.flips.entries.numel():
        flips = FlipArguments(*(_row(table.contiguous()) for table in tail.flips))
    if norm is not None:
        mean, variance = norm.mean.contiguous(), norm.variance.contiguous()
        norm = Norm(mean, variance, _vector(norm.weight), _vector(norm.bias), float(norm.eps))
    return TailArguments(
        flips,
        norm,
        _vector(tail.scale),
        tl.constexpr(tail.activation),
        float(tail.slope),
        site_arguments(tail.site),
        tl.constexpr(tail.site_on_input and tail.site is not None and tail.activation != "identity"),
    )
