"""Decide where values are checked, and name those places."""

from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.fx import Node

from rangetriton.axes import Axes
from rangetriton.bounds import Selection
from rangetriton.graph import vocabulary as ops
from rangetriton.graph.capture import Captured
from rangetriton.graph.layers import depending_on, join

# Export drops these where they change nothing, which depends on sizes and dtypes. Sites must not.
_WITHIN_TAILS = ops.REARRANGEMENTS | {"to", "slice", "roll"}
_ORDINARY_POINTWISE = {
    *ops.ARITHMETIC,
    "clone",
    "masked_fill",
    "where",
    "neg",
    "rsub",
    "rsqrt",
    "sqrt",
    "pow",
}


@dataclass(frozen=True, eq=False)
class Site:
    name: str
    kind: (
        str  # "activation", "activation input", "pooling", "concatenation", "reshape", "layer tail", "named"
    )
    node: Node  # whose result is checked
    axes: Axes
    covered: bool  # holds only values that earlier sites have restricted, so it needs no pass of its own
    entered: Node | None  # an unchecked input whose NaN or Inf the site's operation could hide


@dataclass(frozen=True)
class Survey:
    sites: list[Site]  # in execution order
    gaps: list[str]  # what is unprotected, and why
    matched: set[str]  # the selection's patterns that named something here


def find_sites(
    captured: Captured, module: nn.Module, path: str, axes: dict[Node, Axes], selection: Selection
) -> Survey:
    """`module` is the captured one, and `path` its place in the whole model."""
    flow = _Flow(captured, inputs_are_activations=bool(path))
    leaves = {
        name for name, part in module.named_modules(remove_duplicate=False) if not list(part.children())
    }
    places = _places(flow, selection.sites == "paper")
    matched, named = set(), set()
    for node, inner in _module_results(flow):
        patterns = {pattern for pattern in selection.include if _matches(join(path, inner), pattern)}
        if patterns:
            matched |= patterns
            named.add(node)
            places.setdefault(node, ("named", node))
    sites: list[Site] = []
    gaps = [*_unknown_activations(flow, places, path), *_unreachable_weights(flow, captured, path)]
    uses: Counter[str] = Counter()
    restricted: set[Node] = set()
    for node in captured.graph.nodes:
        covered = _holds_only(node, restricted)
        if covered:
            restricted.add(node)
        if node not in places:
            continue
        kind, namesake = places[node]
        owner = join(path, ops.module_path(namesake))
        operation = "reshape" if kind == "reshape" else ops.op_name(namesake)
        is_whole_module = owner and ops.module_path(namesake) in leaves
        base = owner if is_whole_module else f"{owner}:{operation}".removeprefix(":")
        uses[base] += 1
        name = base if uses[base] == 1 else f"{base}#{uses[base]}"
        excluded_by = {p for p in selection.exclude if _matches(name, p) or _is_within(owner, p)}
        matched |= excluded_by
        if excluded_by and node not in named:
            gaps.append(f"{name}: excluded by {min(excluded_by)!r}")
        else:
            source = ops.first_input(ops.operation(node))
            keeps_everything = ops.op_name(node).startswith(("mean", "adaptive_avg"))
            is_unchecked = source not in restricted and not ops.is_masked(source)
            may_hide = kind in ("activation", "pooling") and not keeps_everything and is_unchecked
            sites.append(Site(name, kind, node, axes[node], covered, source if may_hide else None))
            restricted.add(node)
    return Survey(sites, gaps, matched)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _is_within(module: str, pattern: str) -> bool:
    return _matches(module, pattern) or fnmatchcase(module, f"{pattern}.*")


class _Flow:
    """Which tensors may have a site: floats that a weight layer computed from the input."""

    def __init__(self, captured: Captured, inputs_are_activations: bool) -> None:
        self.nodes = list(captured.graph.nodes)
        self.from_input = depending_on(captured, set(captured.inputs))
        from_weights = depending_on(captured, {*captured.weights, *captured.constants}) - self.from_input
        mixing = [n for n in self.nodes if n in self.from_input and from_weights & set(n.all_input_nodes)]
        with_tails = ops.LAYERS | ops.PRODUCTS | ops.OTHER_LAYERS
        self.layers = [node for node in mixing if ops.op_name(node) in with_tails]
        self.recurrent = [node for node in mixing if ops.op_name(node) in ops.RECURRENT]
        sources = {
            *self.layers,
            *self.recurrent,
            *(node for node in mixing if ops.op_name(node) in ops.LOOKUPS | {"batch_norm"}),
        }
        if inputs_are_activations:
            sources |= {n for n in self.from_input if ops.op_name(n) in ops.ACTIVATIONS or ops.is_pool(n)}
        self.eligible = {node for node in depending_on(captured, sources) if ops.is_float(node)}
        self.eligible -= self._masked_scores()

    def _masked_scores(self) -> set[Node]:
        """The tensors on the way into a softmax or attention that may hold a mask's -Inf."""
        pending = [ops.first_input(node) for node in self.nodes if ops.op_name(node) in ops.SOFTMAXES]
        attention = [node for node in self.nodes if ops.op_name(node) == "scaled_dot_product_attention"]
        pending += filter(None, (ops.arguments(node)["attn_mask"] for node in attention))
        passes_on = (
            ops.REARRANGEMENTS | ops.SELECTIONS | ops.ARITHMETIC | {"masked_fill", "where", "cat", "to"}
        )
        scores = set()
        while pending:
            node = pending.pop()
            if node not in scores and ops.op_name(node) in passes_on:
                scores.add(node)
                # A sum of two activations is a residual stream, which no mask is behind.
                if not (
                    ops.op_name(node) == "add" and sum(map(self._ends_in_layer, node.all_input_nodes)) > 1
                ):
                    pending += node.all_input_nodes
        return scores

    def _ends_in_layer(self, node: Node) -> bool:
        return node in self.layers or ops.op_name(node) in ops.ACTIVATIONS | {"batch_norm"}

    def tail_end(self, layer: Node) -> Node | None:
        """The last normalisation, scaling or residual add after a layer; None if an activation follows.

        Layer and group normalisation end a tail: they divide by the fault's own size, which hides it.
        """
        end = node = layer
        while len(readers := ops.readers(node)) == 1 and readers[0] in self.eligible:
            name, others = ops.op_name(readers[0]), set(readers[0].all_input_nodes) - {node}
            if name in ops.ACTIVATIONS:
                return None
            node = readers[0]
            if name in ("batch_norm", "add") or (name in ops.ARITHMETIC and not others & self.from_input):
                end = node
            elif name not in _WITHIN_TAILS:
                break
        return end if end in self.eligible else None


def _places(flow: _Flow, paper: bool) -> dict[Node, tuple[str, Node]]:
    """For each node to check: the kind of site, and the node that it is named after."""
    places: dict[Node, tuple[str, Node]] = {}
    for node in flow.nodes:
        name = ops.op_name(node)
        if node not in flow.eligible:
            continue
        if name in ops.SATURATING and not paper and ops.first_input(node) in flow.eligible:
            places.setdefault(ops.first_input(node), ("activation input", node))
        elif name in ops.ACTIVATIONS:
            places[node] = "activation", node
        elif ops.is_pool(node):
            places[node] = "pooling", node
        elif name == "cat" or name in ops.RESHAPES:
            places[node] = "concatenation" if name == "cat" else "reshape", node
    for end in () if paper else filter(None, map(flow.tail_end, flow.layers)):
        places.setdefault(end, ("layer tail", end))
    return places


def _holds_only(node: Node, restricted: set[Node]) -> bool:
    name = ops.op_name(node)
    if name == "cat":
        return all(part in restricted for part in node.all_input_nodes)
    return name in ops.REARRANGEMENTS | ops.SELECTIONS and ops.first_input(node) in restricted


def _module_results(flow: _Flow) -> list[tuple[Node, str]]:
    """Each tensor that leaves a module's call, with the module's path."""
    return [
        (node, call[0])
        for node in flow.nodes
        if node in flow.from_input and ops.is_float(node)
        for call in node.meta["calls"]
        if any(call not in user.meta["calls"] for user in ops.readers(node))
    ]


def _unreachable_weights(flow: _Flow, captured: Captured, path: str) -> list[str]:
    gaps = [
        (node, f"no site is inside its {ops.op_name(node)}, so faults there can pass")
        for node in flow.recurrent
    ]
    gaps += [
        (node, "a layer's weight is no parameter or buffer, so flips and scrub() cannot reach it")
        for node in flow.layers
        if ops.op_name(node) in ops.LAYERS and ops.arguments(node)["weight"] in captured.constants
    ]
    return list({f"{join(path, ops.module_path(node)) or 'the model'}: {gap}": None for node, gap in gaps})


def _unknown_activations(flow: _Flow, places: dict[Node, tuple[str, Node]], path: str) -> list[str]:
    guarded_calls = {node.meta["calls"][-1] for node, (kind, _) in places.items() if kind == "named"}
    found: dict[str, dict[str, None]] = {}
    for node in flow.nodes:
        name = ops.op_name(node)
        if node not in flow.eligible or not isinstance(node.target, torch._ops.OpOverload):
            continue
        is_odd = torch.Tag.pointwise in node.target.tags and name not in _ORDINARY_POINTWISE | ops.ACTIVATIONS
        is_power = name == "pow" and not any(ops.op_name(user) == "mean" for user in node.users)
        if (is_odd or is_power or node.target.namespace != "aten") and not guarded_calls & {
            *node.meta["calls"]
        }:
            found.setdefault(join(path, ops.module_path(node)), {})[name] = None
    return [
        f"{owner or 'the model'}: no site follows its unknown activation ({', '.join(names)})"
        + (f"; calibrate(include=[{owner!r}]) adds one" if owner else "; put it in a module to name it")
        for owner, names in found.items()
    ]
