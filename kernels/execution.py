"""Run a layer, its tail and its pooling by a given plan."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
    elif pool is not None and not plan.pooled:
        size = (len(x), *sweep_of(x, layer)[:3])
        unpooled = torch.empty(size, dtype=out.dtype, device=out.device, memory_format=torch.channels_last)
        run_plan(plan, x, layer, tail, None, unpooled)
        run_pool(unpooled, Tail(), pool, out)
    elif plan.family == "depthwise":
        launch_and_repair(lambda fused: launch_depthwise(x, layer, fused, out, plan), tail, out)
    else:
        launch_and_repair(lambda fused: launch_gemm(x, layer, fused, pool, out, plan), tail, out)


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
