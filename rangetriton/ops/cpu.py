"""One tail on the CPU, through Inductor. Campaigns call it chain by chain.

Only the healthy path is compiled, for any shape and for all rules at once, so a network needs few kernels.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from rangetriton import reference
from rangetriton.kernels.operands import Norm, Tail
from rangetriton.ops import portable
from rangetriton.ops.compiler import compile_apart
from rangetriton.rules import NON_FINITE, OUT_OF_BOUNDS

# Below this many elements a compiled call saves nothing.
_WORTH_COMPILING = 2**17


def run_tail(x: Tensor, tail: Tail) -> Tensor:
    site, channels_last = tail.site, x.movedim(1, -1)
    if site is None or torch.compiler.is_compiling() or not _is_worth_compiling(channels_last, tail):
        return portable.run_tail(x, tail)
    x = portable.run_flips(x, tail.flips)
    operands = (
        _as_rows(x),
        None if tail.norm is None else affine_of(tail.norm),
        None if tail.scale is None else tail.scale.detach(),
        None if tail.residual is None else _as_rows(tail.residual),
        site.limits.expand(2, x.shape[1]).clone(memory_format=torch.contiguous_format),
    )
    kind = (x.dtype, *(part is None for part in operands))
    y, *counts = _compiled(kind, tail.activation, tail.slope, tail.site_on_input)(*operands)
    y = y.view(channels_last.shape).movedim(-1, 1)
    outside, non_finite = (count.view(len(x), -1).sum(1) > 0 for count in counts)
    site.flags.bitwise_or_(OUT_OF_BOUNDS * outside + NON_FINITE * non_finite)
    for row in outside.nonzero().flatten().tolist() if site.rule != "monitor" else ():
        one = slice(row, row + 1)
        if tail.site_on_input:
            residual = None if tail.residual is None else tail.residual[one]
            again = tail._replace(flips=None, residual=residual, site=site._replace(flags=site.flags[one]))
            y[one] = portable.run_tail(x[one], again)
        else:
            y[one] = reference.restrict(y[one], site.limits, site.rule)
    return y


def _is_worth_compiling(channels_last: Tensor, tail: Tail) -> bool:
    is_bare = tail.norm is None and tail.residual is None and tail.activation == "identity"
    is_large = channels_last.numel() >= _WORTH_COMPILING and channels_last.shape[-1] > 1
    return is_large and not is_bare and channels_last.is_contiguous() and channels_last.dtype != torch.float64


def _as_rows(x: Tensor) -> Tensor:
    """[positions of all samples, channels]. Not a view, whose base the compiler would specialise on."""
    return x.movedim(1, -1).contiguous().view(-1, x.shape[1]).detach()


def affine_of(norm: Norm) -> Tensor:
    """The gain and shift of each channel, so that the kernel takes no root for each element."""
    gain = (norm.variance.to(torch.promote_types(norm.variance.dtype, torch.float32)) + norm.eps).rsqrt()
    gain = gain if norm.weight is None else gain * norm.weight
    return torch.stack([gain, (0 if norm.bias is None else norm.bias) - norm.mean * gain])


@functools.cache
def _compiled(
    kind: tuple[object, ...], activation: str, slope: float, site_on_input: bool
) -> Callable[..., tuple[Tensor, ...]]:
    def watched(
        x: Tensor, affine: Tensor | None, scale: Tensor | None, residual: Tensor | None, limits: Tensor
    ) -> tuple[Tensor, ...]:
        """The result, and each row's number of values out of bounds and not finite: sums vectorise best."""
        x = x if affine is None else (x * affine[0] + affine[1]).to(x.dtype)
        entered = portable.run_tail(x, Tail(scale=scale, residual=residual))
        y = portable.run_tail(entered, Tail(activation=activation, slope=slope))
        checked = (entered if site_on_input else y).float()
        inside = (checked >= limits[0]) & (checked <= limits[1])
        finite = (entered.float().abs() < torch.inf) & (checked.abs() < torch.inf)
        return y, torch.where(inside, 0.0, 1.0).sum(1), torch.where(finite, 0.0, 1.0).sum(1)

    return compile_apart(watched, dynamic=True)
