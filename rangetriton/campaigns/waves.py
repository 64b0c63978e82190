"""Run many trials through the segments, computing only what their faults can change.

A trial joins at the segment of its first flip, with its sample's fault-free tensors. It runs under the first
rule alone until it raises an alarm, and then the other rules redo that segment and go on by themselves. After
its last flip it leaves as soon as its tensors are the fault-free ones again, or its outcome is certain.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rangetriton.campaigns.cones import Boxes, Cones
from rangetriton.campaigns.injection import Hits, Note, damaged_copy, masks_of, record
from rangetriton.campaigns.outcomes import Outcomes, Tick, Trials, ranges
from rangetriton.campaigns.patching import on_device
from rangetriton.campaigns.staging import Cached, Stages
from rangetriton.campaigns.whole_passes import hits_by_place
from rangetriton.rules import NON_FINITE, OUT_OF_BOUNDS

# A difference that has lasted this many segments has spread too far to vanish, so looking no longer pays.
_SEGMENTS_TO_VANISH = 2


class _Waiting(NamedTuple):
    """Trials whose tensors are the rows `picks` of `tensors`, but for what `boxes` holds."""

    trials: np.ndarray
    tensors: list[Tensor]
    picks: np.ndarray
    boxes: Boxes | None = None

    def split(self, count: int) -> tuple["_Waiting", "_Waiting"]:
        head, rest = (
            _Waiting(self.trials[s], self.tensors, self.picks[s], self.boxes and self.boxes.part(s))
            for s in (np.s_[:count], np.s_[count:])
        )
        return head, rest


class Waves(Stages):
    def run(self, baseline: Cached, trials: Trials, rules: Sequence[str], tick: Tick) -> Outcomes:
        wave = _Wave(self, baseline, trials, rules, tick)
        needs_copy = np.array([not reach.rows for reach in self.reach])[trials.place]
        alone = np.unique(trials.owner[needs_copy])
        together = np.setdiff1d(np.arange(len(trials.row)), alone)
        # Boxes wait until their segment's turn, each with up to half a tensor.
        largest = max(tensors[0][0].nbytes for tensors in baseline.tensors)
        parts = 1 + wave.has_cone[together].sum() * largest // (2 * self.budget.waiting)
        for part in np.array_split(together, parts):
            wave.run(part, {})
        for trial in alone:
            flips, damaged = np.flatnonzero(needs_copy & (trials.owner == trial)), {}
            for place, hits in hits_by_place(trials, wave.masks, flips, self.places).items():
                damaged[place.weight_key], note = damaged_copy(self.engine.weight(place.weight_key), hits)
                for notes in wave.notes:
                    notes.append(note)
            wave.run(np.array([trial]), damaged)
        return wave.finish()


class _Wave:
    def __init__(
        self, stages: Stages, baseline: Cached, trials: Trials, rules: Sequence[str], tick: Tick
    ) -> None:
        self.stages, self.baseline, self.trials, self.rules = stages, baseline, trials, rules
        self.outcomes = Outcomes.harmless(trials, len(rules), baseline.classes)
        self.masks, self.starts = masks_of(trials, stages.places), trials.starts()
        self.notes: list[list[Note]] = [[] for _ in rules]
        self.end = len(stages.segments)
        self.first_of_place, self.last_of_place = np.array([reach[:2] for reach in stages.reach]).T
        # A sample that alarms when healthy starts no later than its alarm, since the rules part ways there.
        self.entry, self.last = baseline.first_alarm[trials.row], np.full(len(trials.row), -1)
        self.may_vanish = self.entry == self.end
        np.minimum.at(self.entry, trials.owner, self.first_of_place[trials.place])
        np.maximum.at(self.last, trials.owner, self.last_of_place[trials.place])
        is_neuron = np.array([place.target == "neuron" for place in stages.places])[trials.place]
        self.has_cone = self.may_vanish & (np.diff(self.starts) == 1)
        self.has_cone[trials.owner[~is_neuron]] = False
        # For progress: the segments that trials have run, and those that trials not yet started may.
        self.tick, self.spent, self.unstarted = tick, 0, int((self.end - self.entry).sum())
        self.forked = np.zeros(len(trials.row), bool)
        self.waiting: defaultdict[tuple[int, int], list[_Waiting]] = defaultdict(list)  # by segment and rule

    def run(self, chosen: np.ndarray, damaged: dict[str, Tensor]) -> None:
        stages = self.stages
        self.fixed = stages.engine.fixed(stages.region, stages.analysis, damaged) + self.baseline.shared
        joining = self._joining(chosen)
        self.unstarted -= int((self.end - self.entry[chosen]).sum())
        while self.waiting or joining:
            key = self._most_pressing() or min([*self.waiting, *joining])
            parts, room = [], stages.capacity[key[0]]
            for queues in (self.waiting, joining):
                while room and key in queues:
                    head, rest = queues[key].pop(0).split(room)
                    parts.append(head)
                    room -= len(head.trials)
                    if len(rest.trials):
                        queues[key].insert(0, rest)
                    elif not queues[key]:
                        del queues[key]
            self._step(*key, parts)
            self.spent += stages.capacity[key[0]] - room
            queued = (*self.waiting.items(), *joining.items())
            ahead = sum((self.end - at) * len(part.trials) for (at, _), queue in queued for part in queue)
            self.tick(self.spent / (self.spent + ahead + self.unstarted))

    def finish(self) -> Outcomes:
        self.outcomes.share(np.flatnonzero(~self.forked))
        record(self.outcomes, 0, self.notes[0])
        self.outcomes.share_values(np.arange(len(self.masks)))
        for rule in range(1, len(self.rules)):
            record(self.outcomes, rule, self.notes[rule])
        return self.outcomes

    def _joining(self, chosen: np.ndarray) -> dict[tuple[int, int], list[_Waiting]]:
        """Trials that wait for their segment on their samples' cached tensors."""
        cones = Cones(self.stages, self.baseline, self.trials, self.masks, self.fixed)
        cones.follow(chosen[self.has_cone[chosen]])
        self.notes[0] += cones.notes
        chosen = chosen[~cones.followed[chosen]]
        groups: list[tuple[int, np.ndarray, Boxes | None]] = [(s, b.trials, b) for s, b in cones.grown]
        for segment in np.setdiff1d(self.entry[chosen], self.end).tolist():
            groups.append((segment, chosen[self.entry[chosen] == segment], None))
        joining = defaultdict(list)
        for segment, own, boxes in groups:
            joining[segment, 0].append(
                _Waiting(own, self.baseline.tensors[segment], self.trials.row[own], boxes)
            )
        return joining

    def _most_pressing(self) -> tuple[int, int] | None:
        """The deepest full batch; else, when memory runs short, the queue that holds the most."""
        rows = {key: sum(len(part.trials) for part in queue) for key, queue in self.waiting.items()}
        if full := [key for key in rows if rows[key] >= self.stages.capacity[key[0]]]:
            return max(full)
        held = {
            key: sum(x.nbytes for part in queue for x in part.tensors) for key, queue in self.waiting.items()
        }
        return max(held, key=held.__getitem__) if sum(held.values()) > self.stages.budget.waiting else None

    def _step(self, segment: int, rule: int, parts: list[_Waiting]) -> None:
        trials = np.concatenate([part.trials for part in parts])
        given = _gathered(parts, self.stages.padded(segment, len(trials)))
        for part, start in zip(parts, np.cumsum([0, *(len(part.trials) for part in parts)]), strict=False):
            if part.boxes is not None:
                part.boxes.paste_(self.stages.layouts[segment][0].unpack(given[0][start:]))
        hits = self._hits(segment, trials)
        results, found = self.stages.execute(
            segment, self.rules[rule], self.fixed, given, hits, self.notes[rule]
        )
        since = segment - self.last[trials]
        is_final = segment == self.end - 1
        recent = np.flatnonzero(self.may_vanish[trials] & (since >= 0) & (since < _SEGMENTS_TO_VANISH))
        recent = recent[:0] if is_final else recent
        healthy = self.baseline.tensors[segment + 1]
        unchanged = _equal_rows(results, recent, healthy, self.trials.row[trials[recent]])
        # The step's one wait for the device.
        news = torch.cat([found[:, : len(trials)].flatten(), unchanged]).cpu().numpy()
        non_finite, first_site, vanished = np.split(news, [len(trials), 2 * len(trials)])
        if len(self.rules) > 1:
            self._fork(segment, trials, given, np.flatnonzero((first_site >= 0) & ~self.forked[trials]))
        self.outcomes.add_findings(trials, rule, non_finite, first_site)
        flags = self.outcomes.flags[trials, rule]
        if is_final:
            self._judge(rule, trials, results, np.flatnonzero(flags & NON_FINITE == 0))
            return
        going_on = (flags != OUT_OF_BOUNDS | NON_FINITE) | (since < 0)
        going_on[recent[vanished > 0]] = False
        if going_on.any():
            self.waiting[segment + 1, rule].append(
                _Waiting(trials[going_on], results, np.flatnonzero(going_on))
            )

    def _hits(self, segment: int, trials: np.ndarray) -> dict[tuple[str, int], Hits]:
        counts = self.starts[trials + 1] - self.starts[trials]
        flips, rows = ranges(self.starts[trials], counts), np.repeat(np.arange(len(trials)), counts)
        # Campaigns that run together may know a tied weight by different names, so group by layer call.
        places, by_call = self.trials.place[flips], defaultdict(list)
        is_here = (self.first_of_place[places] <= segment) & (segment <= self.last_of_place[places])
        for place in np.unique(places[is_here]):
            for call in self.stages.reach[place].rows:
                by_call[self.stages.places[place].target, call].append(np.flatnonzero(places == place))
        found = {call: np.concatenate(parts) for call, parts in by_call.items()}
        return {
            call: Hits(flips[own], rows[own], self.trials.element[flips[own]], self.masks[flips[own]])
            for call, own in found.items()
        }

    def _fork(self, segment: int, trials: np.ndarray, given: list[Tensor], rows: np.ndarray) -> None:
        if len(rows):
            self.forked[trials[rows]] = True
            self.outcomes.share(trials[rows])
            again = _Waiting(trials[rows], _rows_of(given, rows), np.arange(len(rows)))
            for rule in range(1, len(self.rules)):
                self.waiting[segment, rule].append(again)

    def _judge(self, rule: int, trials: np.ndarray, results: list[Tensor], rows: np.ndarray) -> None:
        if len(rows):
            fault_free = _rows_of(self.baseline.tensors[-1], self.trials.row[trials[rows]])
            outputs = map(self.stages.output, (_rows_of(results, rows), fault_free))
            self.outcomes.judge(trials[rows], rule, self.stages.judge, *outputs)


def _rows_of(tensors: Sequence[Tensor], rows: np.ndarray) -> list[Tensor]:
    index = on_device(rows, tensors[0])
    return [x.index_select(0, index) for x in tensors]


def _gathered(parts: list[_Waiting], size: int) -> list[Tensor]:
    """One batch of `size` rows. The last trial's tensors fill what is spare."""
    first, last = parts[0], parts[-1]
    if (
        len(parts) == 1
        and first.boxes is None
        and len(first.picks) == size
        and (np.diff(first.picks) == 1).all()
    ):
        return [x[first.picks[0] :][:size] for x in first.tensors]
    spare = size - sum(len(part.picks) for part in parts)
    parts = [*parts[:-1], last._replace(picks=np.pad(last.picks, (0, spare), mode="edge"))]
    sizes = [len(part.picks) for part in parts]
    indices = on_device(np.concatenate([part.picks for part in parts]), first.tensors[0]).split(sizes)
    batch = [x.new_empty(size, x.shape[1]) for x in first.tensors]
    for position, whole in enumerate(batch):
        for part, index, out in zip(parts, indices, whole.split(sizes), strict=True):
            torch.index_select(part.tensors[position], 0, index, out=out)
    return batch


def _equal_rows(ours: list[Tensor], rows: np.ndarray, theirs: list[Tensor], their_rows: np.ndarray) -> Tensor:
    """Whether each pair of rows is the same in every tensor, bit for bit."""
    equal = torch.ones(len(rows), dtype=torch.bool, device=ours[0].device)
    if len(rows):
        for a, b in zip(_rows_of(ours, rows), _rows_of(theirs, their_rows), strict=True):
            word = torch.int64 if a[0].nbytes % 8 == 0 else torch.uint8
            equal &= (a.view(word) == b.view(word)).all(1)
    return equal
