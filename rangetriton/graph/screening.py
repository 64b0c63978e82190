"""Make a guarded graph cheap on a CPU: large tensors are only read, unless a value is out of bounds.

Inline, Inductor stores a site's tensor twice and reads it twice. Tensors that are known to be small stay
inline all the same, because calling an operator would cost them more.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rangetriton.graph import vocabulary as ops
from rangetriton.graph.analysis import Analysis
from rangetriton.graph.guards import insert_guards
from rangetriton.kernels.operands import Norm
from rangetriton.ops.cpu import affine_of
from rangetriton.ops.spec import Slot
from rangetriton.rules import MAP_RULES

_LARGE = 2**15
# Their result is not finite wherever their input is not.
_HIDE_NOTHING = {"silu", "gelu", "hardswish", "leaky_relu"}


def insert_screens(analysis: Analysis, slots: Mapping[str, Slot], inject: bool, rule: str) -> GraphModule:
    """Like `insert_guards`, with `run.screen(x, entered, slot, axes, is_relu)` wherever that pays."""
    guarded = insert_guards(analysis, slots, inject)
    for node in guarded.graph.nodes:
        if site := node.meta.get("site"):
            name, elements = ops.op_name(site.node), ops.value(site.node).numel()
            is_large = not statically_known_true(elements < _LARGE) and slots[site.name].width == 1
            if name in _HIDE_NOTHING:
                node.update_arg(2, None)
            # The map rules' statistics would be computed on every call.
            # Inline, torch 2.11 may also skip the rounding to 16 bits that a value is judged after.
            if is_large or rule in MAP_RULES or ops.value(site.node).element_size() < 4:
                node.target, node.args = "screen", (*node.args, name == "relu")
        elif (
            node.target is torch.ops.aten.batch_norm.default
            and not (given := ops.arguments(node))["training"]
        ):
            names = ("input", "running_mean", "running_var", "weight", "bias", "eps")
            node.target, node.args, node.kwargs = _normalise, tuple(given[name] for name in names), {}
    guarded.recompile()
    return guarded


def _normalise(x: Tensor, *norm: Any) -> Tensor:
    """Inductor's own batch normalisation takes a square root for every element."""
    gain, shift = affine_of(Norm(*norm)).reshape(2, -1, *[1] * (x.ndim - 2))
    return (x * gain + shift).to(x.dtype)
