"""Follow a single neuron flip through crops of the feature maps, for as long as it stays small.

Outside a box around the flip, a trial's tensor is the fault-free one. Each segment runs on a crop that holds
the next box's whole receptive field. A crop's own edges are wrong, and can at worst raise an alarm. Any alarm
sends the trial back to run in full, so every finding comes from whole maps.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rangetriton.campaigns.injection import Hits, Note
from rangetriton.campaigns.locality import Field
from rangetriton.campaigns.outcomes import Trials
from rangetriton.campaigns.patching import on_device
from rangetriton.campaigns.staging import Cached, Stages

_LARGEST_SHARE = 0.7  # of a map, for a crop to be worth its gathering


class Boxes(NamedTuple):
    """For each of some trials, the part of a tensor that may differ from the fault-free one."""

    trials: np.ndarray
    origins: np.ndarray  # [trial, y and x]
    values: Tensor  # [trial, height, width, channel]

    def part(self, chosen: slice) -> "Boxes":
        return Boxes(self.trials[chosen], self.origins[chosen], self.values[chosen])

    def paste_(self, maps: Tensor, corners: np.ndarray | int = 0) -> None:
        """Into the first rows of `maps`, whose own origins are `corners`."""
        index = _box(maps, np.arange(len(self.trials)), self.origins - corners, self.values.shape[1:3])
        maps.movedim(1, -1)[index] = self.values


def _box(like: Tensor, rows: np.ndarray, origins: np.ndarray, size: Iterable[int]) -> tuple[Tensor, ...]:
    """Indexes a box in each of `rows` of a [sample, y, x, channel] tensor."""
    row, top, left = on_device(np.vstack([rows, origins.T]), like)[:, :, None, None]
    ys, xs = (torch.arange(extent, device=like.device) for extent in size)
    return row, top + ys[:, None], left + xs


def _cut(maps: Tensor, rows: np.ndarray, origins: np.ndarray, size: Iterable[int]) -> Tensor:
    return maps.movedim(1, -1)[_box(maps, rows, origins, size)]


class _Crops(NamedTuple):
    corners: np.ndarray  # in the segment's input
    size: np.ndarray
    origins: np.ndarray  # of the next boxes, in its output
    box_size: np.ndarray


def _crops_for(
    first: np.ndarray, extent: np.ndarray, field: Field, sizes: Sequence[np.ndarray]
) -> _Crops | None:
    """For changed outputs whose centres lie from `first` over `extent` positions of the input."""
    (stride, radius), (whole, result) = field, sizes
    box_size = np.minimum((extent - 1) // stride + 1, result)
    origins = np.clip(-(-first // stride), 0, result - box_size)
    low = np.maximum(np.minimum(origins * stride, first) - radius, 0) // stride * stride
    high = np.minimum(np.maximum((origins + box_size - 1) * stride, first + extent - 1) + radius + 1, whole)
    # A crop starts on the stride's grid and has the map's remainder, so that its windows are the map's.
    size = np.minimum(np.maximum((high - low).max(0), 2 * radius + 1), whole)
    size += (whole - size) % stride
    is_worth = size.prod() <= _LARGEST_SHARE * whole.prod()
    return _Crops(np.minimum(low, whole - size), size, origins, box_size) if is_worth else None


class Cones:
    def __init__(
        self, stages: Stages, baseline: Cached, trials: Trials, masks: np.ndarray, fixed: list[Tensor]
    ) -> None:
        self.stages, self.baseline, self.trials, self.masks, self.fixed = (
            stages,
            baseline,
            trials,
            masks,
            fixed,
        )
        self.flip_of = trials.starts()[:-1]
        self.notes: list[Note] = []
        self.followed = np.zeros(len(trials.row), bool)  # vanished, or in `grown`
        self.grown: list[tuple[int, Boxes]] = []  # with the segment that they enter whole

    def follow(self, chosen: np.ndarray) -> None:
        """`chosen` trials have one flip each, of a neuron, on a sample that never alarms when healthy."""
        boxes: list[Boxes] = []
        places = self.trials.place[self.flip_of[chosen]]
        entry = np.array([reach.first for reach in self.stages.reach])[places]
        for segment, fields in enumerate(self.stages.fields):
            arriving, boxes = _by_size(boxes), []
            for group in arriving:
                crops = None
                if fields is not None:
                    extent = np.array(group.values.shape[1:3]) + 2 * fields.result.radius
                    crops = self._crops(segment, group.origins - fields.result.radius, extent)
                if crops is None:
                    self.grown.append((segment, group))
                else:
                    boxes += self._run(segment, group.trials, crops, group)
            if fields is not None:
                boxes += self._start(segment, chosen[entry == segment])

    def _maps(self, segment: int) -> Tensor:
        return self.stages.layouts[segment][0].unpack(self.baseline.tensors[segment][0])

    def _field_of(self, segment: int, place: int | None = None) -> Field:
        """Of a place's layer, or else of the segment's result."""
        fields = self.stages.fields[segment]
        assert fields is not None
        return fields.result if place is None else fields.layers[self.stages.reach[place].rows[0]]

    def _crops(self, segment: int, first: np.ndarray, extent: np.ndarray) -> _Crops | None:
        sizes = [np.array(self._maps(each).shape[2:]) for each in (segment, segment + 1)]
        return _crops_for(first, extent, self._field_of(segment), sizes)

    def _start(self, segment: int, chosen: np.ndarray) -> list[Boxes]:
        flips = self.flip_of[chosen]
        centres, spreads = np.zeros((2, len(chosen), 2), np.int64)
        for place in np.unique(self.trials.place[flips]):
            own, field = self.trials.place[flips] == place, self._field_of(segment, place)
            _, *position = np.unravel_index(self.trials.element[flips[own]], self.stages.places[place].shape)
            centres[own] = np.transpose(position) * field.stride
            spreads[own] = self._field_of(segment).radius - field.radius
        boxes = []
        for spread in np.unique(spreads, axis=0):
            own = (spreads == spread).all(1)
            if crops := self._crops(segment, centres[own] - spread, 2 * spread + 1):
                boxes += self._run(segment, chosen[own], crops, None)
        return boxes

    def _run(self, segment: int, trials: np.ndarray, crops: _Crops, boxes: Boxes | None) -> list[Boxes]:
        """Without `boxes`, the trials take their flips here."""
        stages, maps, survivors = self.stages, self._maps(segment), []
        # A new flip runs beside a twin without it: only equal shapes are sure to round alike.
        copies = 2 if boxes is None else 1
        step = stages.crop_capacity(segment, maps[0, 0].numel() / crops.size.prod() / copies)
        for start in range(0, len(trials), step):
            part = slice(start, start + step)
            own, corners, origins = trials[part], crops.corners[part], crops.origins[part]
            order = np.resize(np.arange(len(own)), stages.padded_crops(copies * len(own)))
            given = _cut(maps, self.trials.row[own][order], corners[order], crops.size).movedim(-1, 1)
            if boxes is not None:
                boxes.part(part).paste_(given, corners)
            hits = {} if boxes is not None else self._hits(segment, own, corners, crops.size)
            (result,), found = stages.forward(
                segment, "monitor", self.fixed, [given], hits, self.notes, apart=True
            )
            rows, within = np.arange(copies * len(own)), origins - corners // self._field_of(segment).stride
            values, *twins = _cut(result, rows, np.tile(within, (copies, 1)), crops.box_size).chunk(copies)
            if not twins:
                twins = [_cut(self._maps(segment + 1), self.trials.row[own], origins, crops.box_size)]
            differs = (values != twins[0]).flatten(1).any(1)
            non_finite, first_site, differs = torch.cat([found[:, : len(own)], differs[None]]).cpu().numpy()
            self.followed[own] = quiet = (non_finite == 0) & (first_site < 0)
            if len(kept := np.flatnonzero(quiet & (differs > 0))):
                survivors.append(Boxes(own[kept], origins[kept], values[on_device(kept, values)]))
        return survivors

    def _hits(
        self, segment: int, trials: np.ndarray, corners: np.ndarray, size: np.ndarray
    ) -> dict[tuple[str, int], Hits]:
        """The flips, moved to their places in the crops."""
        flips, hits, lost = self.flip_of[trials], {}, np.array(self._maps(segment).shape[2:]) - size
        for place in np.unique(self.trials.place[flips]):
            rows = np.flatnonzero(self.trials.place[flips] == place)
            shape, stride = self.stages.places[place].shape, self._field_of(segment, place).stride
            channel, *position = np.unravel_index(self.trials.element[flips[rows]], shape)
            index = (channel, *(position - (corners[rows] // stride).T))
            element = np.ravel_multi_index(index, (shape[0], *(shape[1:] - lost // stride)))
            hits["neuron", self.stages.reach[place].rows[0]] = Hits(
                flips[rows], rows, element, self.masks[flips[rows]]
            )
        return hits


def _by_size(boxes: list[Boxes]) -> list[Boxes]:
    groups = defaultdict(list)
    for each in boxes:
        groups[each.values.shape[1:]].append(each)
    columns = (zip(*group, strict=True) for group in groups.values())
    return [Boxes(np.concatenate(t), np.concatenate(o), torch.cat(v)) for t, o, v in columns]
