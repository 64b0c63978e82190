"""Follow the sample and channel axes through a graph."""

import difflib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rangetriton.axes import Axes
from rangetriton.graph import vocabulary as ops
from rangetriton.graph.capture import Captured

UNKNOWN = Axes(None, None)


def trace_axes(captured: Captured, batched: Sequence[bool]) -> dict[Node, Axes]:
    """The axes of every tensor. `batched` says which inputs have the samples on their first axis."""
    first_sizes = [ops.value(x).shape[0] for x, yes in zip(captured.inputs, batched, strict=True) if yes]
    batch = [size for size in first_sizes if _symbols(size)]
    axes: dict[Node, Axes] = {}
    for node in captured.graph.nodes:
        if ops.is_tensor(node):
            sources = [x for x in ops.operation(node).all_input_nodes if x in axes]
            sample, fold = _sample_axis(node, sources, axes, batch)
            channel = _channel_axis(node, sources, axes)
            if channel is None and sample is not None and not fold and ops.value(node).ndim == 2:
                channel = 1 - sample
            axes[node] = Axes(sample, None if channel == sample else channel, fold)
    return axes


def borrow_axes(captured: Captured, donor: dict[Node, Axes]) -> dict[Node, Axes]:
    """Axes for a batch of one, where no size gives the sample axis away, from a larger batch's graph."""
    axes = trace_axes(captured, [False] * len(captured.inputs))
    ours, theirs = list(axes), list(donor)
    keys = [[(str(node.target), ops.value(node).ndim) for node in nodes] for nodes in (ours, theirs)]
    if keys[0] == keys[1]:
        return dict(zip(ours, donor.values(), strict=True))
    for start, donor_start, length in difflib.SequenceMatcher(
        None, keys[0], keys[1], autojunk=False
    ).get_matching_blocks():
        axes |= {ours[start + i]: donor[theirs[donor_start + i]] for i in range(length)}
    return axes


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal for every input, without adding a guard."""
    return statically_known_true(a == b)


def _symbols(size: Any) -> set[Any]:
    return size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()


def _sample_axis(
    node: Node, sources: list[Node], axes: dict[Node, Axes], batch: list[Any]
) -> tuple[int | None, str]:
    shape = ops.value(node).shape
    symbols = set().union(*map(_symbols, batch))
    holders = [axis for axis, size in enumerate(shape) if _symbols(size) & symbols]
    if len(holders) != 1:
        return None, ""
    axis = holders[0]
    traced = [(ops.value(x).shape, axes[x]) for x in sources if axes[x].sample is not None]
    if ops.op_name(node) in ops.RESHAPES and axes.get(ops.first_input(node), UNKNOWN).sample is not None:
        # A reshape keeps the number of elements that come before the sample index.
        old, (old_axis, _, old_fold) = traced[0]
        before = math.prod(old[:old_axis]) * (old[old_axis] // batch[0] if old_fold == "inner" else 1)  # type: ignore[index]
        if same(math.prod(shape[:axis]), before):
            return axis, "" if any(same(shape[axis], size) for size in batch) else "outer"
        return (axis, "inner") if same(math.prod(shape[: axis + 1]), before * batch[0]) else (None, "")
    if any(same(shape[axis], size) for size in batch):
        return axis, ""
    folds = {old_axes.fold for old, old_axes in traced if same(old[old_axes.sample], shape[axis])}  # type: ignore[index]
    return (axis, folds.pop()) if len(folds) == 1 else (None, "")


def _channel_axis(node: Node, sources: list[Node], axes: dict[Node, Axes]) -> int | None:
    name, shape = ops.op_name(node), ops.value(node).shape
    if name in ops.CONVOLUTIONS:
        # One less where the convolution has no batch axis.
        return len(shape) - ops.value(ops.arguments(node)["weight"]).ndim + 1
    if name in ("linear", "embedding") or (name in ops.PRODUCTS - {"einsum"} and shape):
        return len(shape) - 1
    if name == "batch_norm":
        return 1
    for source in sources:
        channel, old = axes[source].channel, ops.value(source).shape
        if channel is None:
            continue
        if name in ops.PERMUTATIONS:
            return ops.permutation(node).index(channel)
        if len(old) == len(shape) and name not in ops.RESHAPES and name != "einsum":
            return channel
        matches = [axis for axis, size in enumerate(shape) if same(size, old[channel])]
        if name in ops.RESHAPES:
            matches = [axis for axis in matches if same(math.prod(shape[:axis]), math.prod(old[:channel]))]
            if not matches and channel == len(old) - 1 and len(shape) > 1:
                return len(shape) - 1  # attention heads split the features, or are merged into them
        if len(matches) == 1:
            return matches[0]
    return None
