"""Run many trials through the segments, computing only what their faults can change.

A trial joins at the first segment that it needs whole, with its sample's fault-free tensors. One run stands
for all rules until it raises an alarm. Then the other rules redo that segment, and those that end it with
equal tensors go on together. After its last flip, a run ends as soon as its tensors are the fault-free ones
again, or its outcome is certain.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from rangetriton.campaigns import controls
from rangetriton.campaigns.cohort import Cohort
from rangetriton.campaigns.cones import Cones
from rangetriton.campaigns.injection import Note, damaged_weights, hits_by_place, record
from rangetriton.campaigns.outcomes import Cells, Outcomes, Tick, Trials
from rangetriton.campaigns.queues import Queues, Waiting
from rangetriton.campaigns.rows import Rows, gather
from rangetriton.campaigns.staging import Cached, Stages
from rangetriton.rules import NON_FINITE, OUT_OF_BOUNDS

# A difference that has lasted this many segments has spread too far to vanish, so looking no longer pays.
_SEGMENTS_TO_VANISH = 2


class Waves(Stages):
    def run(self, baseline: Cached, trials: Trials, rules: Sequence[str], tick: Tick) -> Outcomes:
        cohort = Cohort(self, baseline, trials)
        runner = _Runner(cohort, rules, tick)
        needs_copy = np.array([not reach.rows for reach in self.reach])[trials.place]
        alone = np.unique(trials.owner[needs_copy])
        together = np.setdiff1d(np.arange(len(trials.row)), alone)
        # Boxes wait until their segment's turn, each trial's with up to half a tensor.
        largest = max(tensors[0][0].nbytes for tensors in baseline.tensors)
        with_boxes = len(np.unique(trials.owner[self.starts_cone[trials.place]]))
        for wave in np.array_split(together, 1 + with_boxes * largest // (2 * self.budget.waiting)):
            runner.run(wave, {}, [])
        for wave in alone[:, None]:
            flips, _ = cohort.flips_of(wave)
            hits = hits_by_place(trials, cohort.masks, flips[needs_copy[flips]], self.places)
            runner.run(wave, *damaged_weights(self.engine.weight, hits))
        return runner.outcomes


class _Runner:
    def __init__(self, cohort: Cohort, rules: Sequence[str], tick: Tick) -> None:
        self.cohort, self.stages, self.baseline, self.rules = cohort, cohort.stages, cohort.baseline, rules
        self.outcomes = Outcomes.harmless(cohort.trials, len(rules), cohort.baseline.classes)
        self.queues = Queues(self.stages.capacity, self.stages.budget.waiting)
        self.each_rule = len(rules)  # in place of a rule in a queue's key: every rule runs by itself
        # For progress: the segments that trials have run, and those that later waves may.
        self.tick, self.spent, self.unstarted = tick, 0, int((cohort.end - cohort.first).sum())

    def run(self, trials: np.ndarray, damaged: dict[str, Tensor], notes: list[Note]) -> None:
        """One wave: trials that share their weights."""
        cohort, every_rule = self.cohort, np.ones((len(trials), len(self.rules)), bool)
        self.fixed, self.doubtful = self.stages.fixed(self.baseline.shared, damaged), list[Cells]()
        self.cones = Cones(cohort, self.fixed)
        entry = self.cones.follow(trials)
        record(self.outcomes, Cells(trials, every_rule), notes + self.cones.notes)
        healthy = [Rows(tensors, cohort.trials.row[trials]) for tensors in self.baseline.tensors]
        for segment in np.setdiff1d(entry, cohort.end).tolist():
            self.queues.join(
                (segment, 0), Waiting(trials, every_rule, healthy[segment]).part(entry == segment)
            )
        self.unstarted -= int((cohort.end - cohort.first[trials]).sum())
        while self.queues:
            (segment, rule), parts = self.queues.take()
            batch = self._batch(segment, rule, parts)
            runs = (
                self._run_each(segment, batch)
                if rule == self.each_rule
                else [self._run(segment, rule, batch)]
            )
            for run in runs:
                self._pass_on(segment + 1, run)
            self.spent += len(batch.trials)
            self.tick(self.spent / (self.spent + self.queues.segments_ahead + self.unstarted))
        if self.doubtful:
            doubtful = Cells(*map(np.concatenate, zip(*self.doubtful, strict=True)))
            controls.judge_again(cohort, doubtful, self.rules, self.fixed, self.outcomes)

    def _batch(self, segment: int, rule: int, parts: list[Waiting]) -> Waiting:
        trials = np.concatenate([part.trials for part in parts])
        boxes = self.cones.boxes_of(segment, trials) if rule == 0 else []
        given = gather([part.rows for part in parts], self.stages.padded(segment, len(trials)), bool(boxes))
        for each, rows in boxes:
            each.paste_(self.stages.layouts[segment][0].unpack(given[0]), rows)
        return Waiting(
            trials, np.concatenate([part.rules for part in parts]), Rows(given, np.arange(len(trials)))
        )

    def _run(self, segment: int, rule: int, batch: Waiting) -> Waiting:
        """Run a padded batch, and record what it finds. The result holds the rules that must go on."""
        cohort, (trials, rules, given) = self.cohort, batch
        step = self.stages.execute(
            segment, self.rules[rule], self.fixed, given.tensors, cohort.hits(segment, trials)
        )
        results, healthy = (
            Rows(step.tensors, given.picks),
            Rows(self.baseline.tensors[segment + 1], cohort.trials.row[trials]),
        )
        since, is_final = segment - cohort.last[trials], segment == cohort.end - 1
        recent = np.flatnonzero(
            cohort.is_quiet[trials] & (since >= 0) & (since < _SEGMENTS_TO_VANISH) & (not is_final)
        )
        unchanged = results.part(recent).equal(healthy.part(recent))
        # The step's one long wait for the device.
        news = torch.cat([step.found[:, : len(trials)].flatten(), unchanged]).cpu().numpy()
        non_finite, first_site, vanished = np.split(news, [len(trials), 2 * len(trials)])
        record(self.outcomes, Cells(trials, rules), step.notes)

        parting = rules & (first_site >= 0)[:, None] & (np.arange(len(self.rules)) != rule)
        if len(rows := np.flatnonzero(parting.any(1))):
            again = Rows(given.part(rows).read(), np.arange(len(rows)))
            self.queues.add((segment, self.each_rule), Waiting(trials[rows], parting[rows], again))
        rules = rules & ~parting
        self.outcomes.add_findings(Cells(trials, rules), non_finite, first_site)
        flags = self.outcomes.flags[trials]
        if is_final:
            self._judge(Waiting(trials, rules & (flags & NON_FINITE == 0), results), healthy)
        going_on = rules & ((flags != OUT_OF_BOUNDS | NON_FINITE) | (since < 0)[:, None]) & (not is_final)
        going_on[recent[vanished > 0]] = False
        return Waiting(trials, going_on, results)

    def _run_each(self, segment: int, batch: Waiting) -> list[Waiting]:
        runs = []
        for rule in np.flatnonzero(batch.rules.any(0)):
            own = batch.part(batch.rules[:, rule])
            given = Rows(
                gather([own.rows], self.stages.padded(segment, len(own.trials))), np.arange(len(own.trials))
            )
            runs.append(
                self._run(
                    segment,
                    rule,
                    Waiting(own.trials, own.rules & (np.arange(len(self.rules)) == rule), given),
                )
            )
        _merge_equal_(runs)
        return runs

    def _pass_on(self, segment: int, run: Waiting) -> None:
        leader = np.where(run.rules.any(1), run.rules.argmax(1), -1)
        for rule in set(leader.tolist()) - {-1}:
            self.queues.add((segment, rule), run.part(leader == rule))

    def _judge(self, run: Waiting, healthy: Rows) -> None:
        if len(rows := np.flatnonzero(run.rules.any(1))):
            cells, outputs = (
                Cells(run.trials[rows], run.rules[rows]),
                (run.rows.part(rows), healthy.part(rows)),
            )
            wrong = self.outcomes.judge(
                cells, self.stages.judge, *(self.stages.output(x.read()) for x in outputs)
            )
            if wrong.any():
                is_near = controls.within_rounding(self.stages, *(x.part(wrong).read() for x in outputs))
                self.doubtful.append(cells.part(wrong).part(is_near))


def _merge_equal_(runs: list[Waiting]) -> None:
    """Where two runs of a trial have equal tensors, the earlier takes over the rules of the later."""
    if len(runs) < 2:
        return
    sums = [run.rows.tensors[0].sum(1).double().cpu().numpy() for run in runs]  # rule out most pairs cheaply
    for (first, first_sums), (second, second_sums) in combinations(zip(runs, sums, strict=True), 2):
        _, a, b = np.intersect1d(first.trials, second.trials, return_indices=True)
        is_likely = (first_sums[a] == second_sums[b]) & first.rules[a].any(1) & second.rules[b].any(1)
        a, b = a[is_likely], b[is_likely]
        equal = first.rows.part(a).equal(second.rows.part(b)).cpu().numpy()
        first.rules[a[equal]] |= second.rules[b[equal]]
        second.rules[b[equal]] = False
