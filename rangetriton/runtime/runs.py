"""The `run` argument of a rewritten graph: one batch's rule, limits, flips and flags."""

import torch
from torch import Tensor

from rangetriton import reference
from rangetriton.axes import Axes, from_maps, to_maps
from rangetriton.ops import portable, rare
from rangetriton.ops.limits import site_limits
from rangetriton.ops.spec import Slot
from rangetriton.rules import NON_FINITE


class Run:
    def __init__(
        self,
        rule: str,
        limits: Tensor,
        sites: int,
        batch: int,
        flip_starts: Tensor | None = None,
        flip_entries: Tensor | None = None,
    ) -> None:
        self.rule, self.limits, self.sites, self.batch = rule, limits, sites, batch
        self.flip_starts, self.flip_entries = flip_starts, flip_entries
        self.start()

    def non_finite(self, x: Tensor, axes: Axes) -> Tensor:
        """The NON_FINITE flag of each sample, also where a compiler has skipped an overflowing cast."""
        largest = torch.finfo(torch.float32 if x.dtype == torch.float64 else x.dtype).max
        finite = torch.stack([self.limits.new_full((1,), end) for end in (-largest, largest)])
        found = reference.detect(to_maps(x, axes, self.batch), finite)
        return found & NON_FINITE if x.dtype == torch.float64 else found.clamp(max=1) * NON_FINITE

    def start(self) -> None:
        raise NotImplementedError

    def collect(self) -> Tensor:
        """int32 [sites, samples]."""
        raise NotImplementedError


class KernelRun(Run):
    """For a fused graph, whose operators write into one table of flags."""

    def start(self) -> None:
        self.flags = self.limits.new_zeros((self.sites, self.batch), dtype=torch.int32)

    def watch(self, entered: Tensor, slot: Slot, axes: Axes) -> None:
        """Flag a NaN or Inf that enters a site's operation outside any kernel."""
        self.flags[slot.row].bitwise_or_(self.non_finite(entered, axes))

    def collect(self) -> Tensor:
        return self.flags


class ReferenceRun(Run):
    """For a graph with guards, in plain PyTorch."""

    def start(self) -> None:
        self.found: dict[int, Tensor] = {}

    def inject(self, x: Tensor, row: int, axes: Axes) -> Tensor:
        if self.flip_starts is not None:
            rare.flip_(x, self.flip_starts[row], self.flip_entries, *axes)
        return x

    def guard(self, x: Tensor, entered: Tensor | None, slot: Slot, axes: Axes) -> Tensor:
        maps = to_maps(x, axes, self.batch)
        limits = site_limits(self.limits, slot, maps)
        found = self.detect(maps, limits, None if entered is None else to_maps(entered, axes, self.batch))
        self.found[slot.row] = found.expand(self.batch)
        rule = axes.rule_in_effect(self.rule)
        return x if rule == "monitor" else self.restrict(x, limits, found, rule, axes)

    def detect(self, maps: Tensor, limits: Tensor, entered: Tensor | None) -> Tensor:
        return reference.detect(maps, limits, entered)

    def restrict(self, x: Tensor, limits: Tensor, found: Tensor, rule: str, axes: Axes) -> Tensor:
        if portable.is_known_healthy(found):
            return x
        return from_maps(reference.restrict(to_maps(x, axes, self.batch), limits, rule), axes)

    def collect(self) -> Tensor:
        silent = self.limits.new_zeros(self.batch, dtype=torch.int32)
        return torch.stack([self.found.get(row, silent) for row in range(self.sites)])


class InductorRun(ReferenceRun):
    """For a graph with screens, under Inductor on a CPU."""

    def screen(self, x: Tensor, entered: Tensor | None, slot: Slot, axes: Axes, is_relu: bool) -> Tensor:
        maps = to_maps(x, axes, self.batch)
        limits, rule = site_limits(self.limits, slot, maps), axes.rule_in_effect(self.rule)
        found = self.limits.new_zeros(maps.shape[0], dtype=torch.int32)
        is_marked = is_relu and entered is not None
        if entered is not None and is_marked:
            x = torch.where(entered < torch.finfo(entered.dtype).min, -torch.inf, x)
        elif entered is not None:
            found = found | self.non_finite(entered, axes)
        # The layout that Inductor gives convolutions. It would copy the tensor to any other.
        is_image = x.ndim == 4 and axes.channel == 1
        x = x.clone(memory_format=torch.channels_last if is_image else torch.preserve_format)
        rare.screen_(x, found, limits, rule, is_marked, *axes)
        self.found[slot.row] = found.expand(self.batch)
        return x
