"""Run a layer, its tail and its pooling by a given plan."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import JITFunction

from rangetriton.kernels import convolution, depthwise, elementwise, packing, pooling, repair
from rangetriton.kernels.convolution import launch_gemm
from rangetriton.kernels.depthwise import launch_depthwise
from rangetriton.kernels.elementwise import launch_and_repair, run_tail
from rangetriton.kernels.geometry import sweep_of
from rangetriton.kernels.operands import Layer, Pool, Tail
from rangetriton.kernels.plans import Plan
from rangetriton.kernels.pooling import run_pool


def run_plan(plan: Plan, x: Tensor, layer: Layer, tail: Tail, pool: Pool | None, out: Tensor) -> None:
    if plan.family == "library":
        _run_library(x, layer, tail, pool, out)
        return
    target = _target(plan, x, layer, pool, out, out.device)
    launch_and_repair(lambda fused: _launch(plan, x, layer, fused, pool, target, warmup=False), tail, target)
    if pool is not None and not plan.pooled:
        run_pool(target, Tail(), pool, out)


def compile_plan(plan: Plan, x: Tensor, layer: Layer, tail: Tail, pool: Pool | None, out: Tensor) -> None:
    """Compile the kernels of one of our own plans, and launch nothing."""
    _launch(plan, x, layer, tail, pool, _target(plan, x, layer, pool, out, torch.device("meta")), warmup=True)


@cache
def settle_cache_keys() -> list[str]:
    """Hash every kernel, in one fixed order.

    In Triton 3.6 a kernel's key depends on which were hashed before it. A search compiles in another order
    than a run that recalls its choice, which would then find nothing in the disk cache.
    """
    modules = (packing, convolution, depthwise, elementwise, pooling, repair)
    found = (value for module in modules for value in vars(module).values())
    return [function.cache_key for function in found if isinstance(function, JITFunction)]


def _target(
    plan: Plan, x: Tensor, layer: Layer, pool: Pool | None, out: Tensor, device: torch.device
) -> Tensor:
    """What the layer's own kernel writes: `out`, or the input of a separate pooling."""
    if pool is None or plan.pooled:
        return out
    size = (len(x), *sweep_of(x, layer)[:3])
    return torch.empty(size, dtype=out.dtype, device=device, memory_format=torch.channels_last)


def _launch(
    plan: Plan, x: Tensor, layer: Layer, tail: Tail, pool: Pool | None, out: Tensor, warmup: bool
) -> None:
    if plan.family == "depthwise":
        launch_depthwise(x, layer, tail, out, plan, warmup)
    else:
        launch_gemm(x, layer, tail, pool if plan.pooled else None, out, plan, warmup)


def _run_library(x: Tensor, layer: Layer, tail: Tail, pool: Pool | None, out: Tensor) -> None:
    if layer.linear:
        y, bias = F.linear(x.movedim(1, -1), layer.weight[:, :, 0, 0], layer.bias).movedim(-1, 1), None
    else:
        # On a GPU, conv2d would add the bias in a pass of its own.
        y = F.conv2d(x, layer.weight, None, layer.stride, layer.padding, layer.dilation, layer.groups)
        bias = layer.bias
    if pool is None:
        run_tail(y, tail, out, bias)
    else:
        run_pool(y, tail, pool, out, bias)
