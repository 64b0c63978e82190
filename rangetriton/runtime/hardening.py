"""Make a guarded graph mean the same in other runtimes as in PyTorch.

ONNX leaves open what minima, maxima and activations do with NaN, and optimisers fold normalisation into
weights, which moves the point where a damaged weight overflows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rangetriton.graph import vocabulary as ops
from rangetriton.rules import NON_FINITE, OUT_OF_BOUNDS
from rangetriton.runtime.runs import ReferenceRun

_POINTWISE = ops.ACTIVATIONS - {"glu"} | {"clamp", "clamp_min", "clamp_max", "clip"}
_MAX_POOLS = {name for name in ops.POOLS if "max" in name}


class HardenedRun(ReferenceRun):
    def depend_on(self, x: Tensor) -> None:
        self._never = x.flatten()[:1].float().abs().sum() < 0

    def unfoldable(self, x: Tensor) -> Tensor:
        """`x`, bit for bit, as a value that no optimiser can take for a constant."""
        return x - self._never.to(x)

    def detect(self, maps: Tensor, limits: Tensor, entered: Tensor | None) -> Tensor:
        found = super().detect(maps, limits, entered)
        if entered is not None:
            found = found | _holds_nan(entered).int() * NON_FINITE
        return torch.where(_holds_nan(maps), OUT_OF_BOUNDS | NON_FINITE, found)


def _holds_nan(maps: Tensor) -> Tensor:
    """Per sample. A sum keeps NaN everywhere, and one of magnitudes never makes it."""
    return maps.abs().sum(list(range(1, maps.ndim))).isnan()


def harden(guarded: GraphModule, rule: str) -> GraphModule:
    """Rewrite a graph from `insert_guards`, in place, for a `HardenedRun`."""
    graph = guarded.graph
    run = graph.find_nodes(op="placeholder")[0]
    for node in list(graph.nodes):
        name = ops.op_name(node)
        if name == "batch_norm":
            with graph.inserting_before(node):
                node.update_arg(3, graph.call_method("unfoldable", (run, node.args[3])))
        elif name in _POINTWISE | _MAX_POOLS and ops.is_float(node):
            operation = ops.operation(node)
            source, *options = operation.args
            is_restricted = isinstance(source, Node) and "site" in source.meta and rule != "monitor"
            if is_restricted:
                continue
            with graph.inserting_after(node):
                if name in _POINTWISE:
                    kept = graph.call_function(_keep_nan, (node, source))
                else:
                    pool: tuple[Any, ...] = (operation.target, tuple(options), operation.kwargs)
                    kept = graph.call_function(_keep_nan_in_windows, (node, source, *pool))
            node.replace_all_uses_with(kept, lambda user, kept=kept: user is not kept)  # type: ignore[misc]
    guarded.recompile()
    return guarded


def _keep_nan(result: Tensor, source: Tensor) -> Tensor:
    return result.masked_fill(source.isnan(), torch.nan)


def _keep_nan_in_windows(
    result: Tensor, source: Tensor, pool: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    marks = pool(source.isnan().to(source.dtype), *args, **kwargs)
    return result.masked_fill((marks if isinstance(marks, Tensor) else marks[0]) > 0, torch.nan)
