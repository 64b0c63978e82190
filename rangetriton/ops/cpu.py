"""One tail on the CPU, through Inductor. Campaigns call it chain by chain.

Only the healthy path is compiled, for any shape and for all rules at once, so a network needs few kernels.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from rangetriton.kernels.operands import Site, Tail
from rangetriton.ops import portable
from rangetriton.ops.compiler import compile_apart
from rangetriton.rules import OUT_OF_BOUNDS

# Below this many elements a compiled call saves nothing.
_WORTH_COMPILING = 2**17


def run_tail(x: Tensor, tail: Tail) -> Tensor:
    site = tail.site
    if x.numel() < _WORTH_COMPILING or 1 in x.shape or torch.compiler.is_compiling():
        return portable.run_tail(x, tail)
    x = portable.run_flips(x, tail.flips)
    tail = tail._replace(flips=None)
    if tail.norm is None and tail.scale is None and tail.residual is None and tail.activation == "identity":
        return portable.run_tail(x, tail)
    found = torch.zeros(len(x), dtype=torch.int32)
    watched = tail._replace(site=site and Site(site.limits.clone(), found, "monitor"))
    y = _compiled(_kind(x, tail))(x, watched)
    if site is None:
        return y
    site.flags.bitwise_or_(found)
    rows = (found & OUT_OF_BOUNDS).nonzero().squeeze(1)
    if len(rows) and site.rule != "monitor":
        residual = None if tail.residual is None else tail.residual[rows]
        y[rows] = portable.run_tail(
            x[rows], tail._replace(residual=residual, site=site._replace(flags=found[rows]))
        )
    return y


def _kind(x: Tensor, tail: Tail) -> tuple[object, ...]:
    present = tuple(part is None for part in (tail.norm, tail.scale, tail.residual, tail.site))
    return x.ndim, x.dtype, x.stride(1) == 1, present, tail.activation, tail.site_on_input


@functools.cache
def _compiled(kind: tuple[object, ...]) -> Callable[[Tensor, Tail], Tensor]:
    return compile_apart(portable.run_tail, dynamic=True)
