"""What a runner is given and what it hands back, and how that becomes rows of the stored tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from rangetriton.campaigns import formats
from rangetriton.campaigns.judges import Judge, Top1, verdict_of
from rangetriton.campaigns.metrics import CORRECT, DUE, OUTCOMES, SDC
from rangetriton.campaigns.sampling import Draw, Place
from rangetriton.faults import Flip
from rangetriton.rules import NON_FINITE, OUT_OF_BOUNDS

Tick = Callable[[float], None]  # is told the share of the work that is done


@dataclass(frozen=True)
class Baseline:
    """The fault-free run of some samples."""

    samples: np.ndarray
    places: tuple[Place, ...]
    classes: np.ndarray  # -1 unless the judge is Top1
    finite: np.ndarray


class Trials(NamedTuple):
    """Trials on one baseline. `row` is each one's sample there; the rest has an entry per flip."""

    row: np.ndarray
    owner: np.ndarray  # the flip's trial, in rising order
    place: np.ndarray
    element: np.ndarray
    bit: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, draws: Sequence[Draw]) -> "Trials":
        """A trial on each of `rows` for each draw in turn."""
        shifted = [
            torch.stack(draw._replace(owner=draw.owner + i * len(rows))) for i, draw in enumerate(draws)
        ]
        return cls(np.tile(rows, len(draws)), *torch.cat(shifted, 1).cpu().numpy())

    @classmethod
    def fault_free(cls, samples: int) -> "Trials":
        return cls(np.arange(samples), *np.zeros((4, 0), np.int64))

    def starts(self) -> np.ndarray:
        """Trial `t` has the flips from `starts[t]` up to `starts[t + 1]`."""
        return np.searchsorted(self.owner, np.arange(len(self.row) + 1))

    def flips(self, chosen: Sequence[int], places: Sequence[Place]) -> list[Flip]:
        found = []
        for i in chosen:
            place = places[self.place[i]]
            index = np.unravel_index(self.element[i], place.shape)
            found.append(
                Flip(place.target, place.layer, tuple(map(int, index)), self.bit[i], call=place.call)
            )
        return found


@dataclass
class Outcomes:
    """Arrays of [trial, rule], but `old` and `new` are [flip, rule]."""

    flags: np.ndarray
    first_site: np.ndarray
    wrong: np.ndarray  # by the judge, against the fault-free output
    predicted: np.ndarray  # -1 unless the judge is Top1
    old: np.ndarray
    new: np.ndarray
    flags_after_retry: np.ndarray  # -1 where there was none
    changes: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def harmless(cls, trials: Trials, rules: int, fault_free_classes: np.ndarray) -> "Outcomes":
        shape, values = (len(trials.row), rules), (len(trials.owner), rules)
        return cls(
            flags=np.zeros(shape, np.int64),
            first_site=np.full(shape, -1),
            wrong=np.zeros(shape, bool),
            predicted=np.repeat(fault_free_classes[trials.row, None], rules, 1),
            old=np.full(values, np.nan),
            new=np.full(values, np.nan),
            flags_after_retry=np.full(shape, -1),
        )

    def judge(self, trials: np.ndarray, rule: int, judge: Judge, output: Any, fault_free: Any) -> None:
        """Record the verdict on the finite outputs of some trials."""
        verdict = verdict_of(judge, output, fault_free, len(trials))
        self.wrong[trials, rule] = verdict.wrong.cpu().numpy()
        self.predicted[trials, rule] = classes_of(judge, output, len(trials))
        for name, amounts in verdict.changes.items():
            self.changes.setdefault(name, np.zeros(self.wrong.shape))[trials, rule] = (
                amounts.double().cpu().numpy()
            )

    def share(self, trials: np.ndarray) -> None:
        """Give some trials under every rule what they have so far under the first."""
        for column in (self.flags, self.first_site, self.wrong, self.predicted, *self.changes.values()):
            column[trials] = column[trials, :1]

    def share_values(self, flips: np.ndarray) -> None:
        for column in (self.old, self.new):
            column[flips] = column[flips, :1]

    def add_findings(
        self, trials: np.ndarray, rule: int, non_finite: np.ndarray, first_site: np.ndarray
    ) -> None:
        self.flags[trials, rule] |= OUT_OF_BOUNDS * (first_site >= 0) + NON_FINITE * (non_finite > 0)
        earlier = self.first_site[trials, rule]
        is_first = (first_site >= 0) & ((earlier < 0) | (first_site < earlier))
        self.first_site[trials, rule] = np.where(is_first, first_site, earlier)


def classes_of(judge: Judge, output: Any, samples: int) -> np.ndarray:
    return judge.classes(output).cpu().numpy() if isinstance(judge, Top1) else np.full(samples, -1)


class Answers(NamedTuple):
    """For each sample: its fault-free class or -1, and whether trials may use it."""

    classes: np.ndarray
    eligible: np.ndarray


def _names(positions: np.ndarray, names: Sequence[str]) -> pa.Array:
    """Null where the position is -1."""
    flat = positions.ravel()
    return pa.array(names, pa.string()).take(pa.array(flat, mask=flat < 0))


def _per_rule(values: np.ndarray, rules: int, missing: np.ndarray | None = None) -> pa.Array:
    return pa.array(np.repeat(values, rules), mask=None if missing is None else np.repeat(missing, rules))


def _offsets(lengths: np.ndarray) -> pa.Array:
    return pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())


def trial_rows(
    numbers: np.ndarray,
    samples: np.ndarray,
    truth: np.ndarray,
    trials: Trials,
    outcomes: Outcomes,
    places: Sequence[Place],
    rules: Sequence[str],
    sites: Sequence[str],
) -> pa.Table:
    """`numbers`, `samples` and `truth` have an entry per trial."""
    count, unclassified = len(rules), truth < 0
    retried = outcomes.flags_after_retry >= 0
    flags = np.where(retried, outcomes.flags_after_retry, outcomes.flags)
    due = flags & NON_FINITE > 0
    wrong = np.where(unclassified[:, None], outcomes.wrong, outcomes.predicted != truth[:, None])
    top_exponent = np.array([8 * place.dtype.itemsize - 2 for place in places])
    msb = np.bincount(trials.owner[trials.bit == top_exponent[trials.place]], minlength=len(numbers)) > 0
    columns = {
        "trial": _per_rule(numbers, count),
        "rule": _names(np.tile(np.arange(count), len(numbers)), rules),
        "sample": _per_rule(samples, count),
        "outcome": _names(np.where(due, DUE, np.where(wrong, SDC, CORRECT)), OUTCOMES),
        "oob": outcomes.flags.ravel() & OUT_OF_BOUNDS > 0,
        "predicted": pa.array(
            np.where(due, -1, outcomes.predicted).ravel(), mask=np.repeat(unclassified, count)
        ),
        "flips": _flip_lists(trials, outcomes, places, count),
        "truth": _per_rule(truth, count, unclassified),
        "msb": _per_rule(msb, count),
        "first_site": _names(outcomes.first_site, sites),
        "retried": retried.ravel(),
        "flagged": flags.ravel() > 0,
        "changes": _change_maps(outcomes.changes, due),
    }
    return pa.table(columns, formats.TRIAL_SCHEMA)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges of `lengths` numbers from `starts`, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def _flip_lists(trials: Trials, outcomes: Outcomes, places: Sequence[Place], rules: int) -> pa.Array:
    starts = trials.starts()
    lengths = np.repeat(np.diff(starts), rules)
    flip = ranges(np.repeat(starts[:-1], rules), lengths)
    rule = np.repeat(np.tile(np.arange(rules), len(trials.row)), lengths)
    place = trials.place[flip]
    ranks = np.array([len(each.shape) for each in places])
    shapes = np.array([[*each.shape, *[1] * (ranks.max() - len(each.shape))] for each in places]).clip(min=1)
    strides = shapes.prod(1, keepdims=True) // shapes.cumprod(1)
    index = trials.element[flip, None] // strides[place] % shapes[place]
    fields = [
        _names(place, [each.target for each in places]),
        _names(place, [each.layer for each in places]),
        pa.array(np.array([each.call for each in places], np.int32)[place]),
        pa.ListArray.from_arrays(
            _offsets(ranks[place]),
            index[np.arange(ranks.max()) < ranks[place, None]],
            formats.FLIP.field("index").type,
        ),
        pa.array(trials.bit[flip].astype(np.int8)),
        *(pa.array(values[flip, rule], from_pandas=True) for values in (outcomes.old, outcomes.new)),
    ]
    flips = pa.StructArray.from_arrays(fields, fields=list(formats.FLIP))
    return pa.ListArray.from_arrays(_offsets(lengths), flips, formats.TRIAL_SCHEMA.field("flips").type)


def _change_maps(changes: dict[str, np.ndarray], due: np.ndarray) -> pa.Array:
    names = sorted(changes)
    amounts = np.array([changes[name].ravel() for name in names]).reshape(len(names), due.size).T
    kept = (amounts != 0) & np.isfinite(amounts) & ~due.reshape(-1, 1)
    keys, nothing = _names(kept.nonzero()[1], names), pa.array(~kept.any(1))
    return pa.MapArray.from_arrays(_offsets(kept.sum(1)), keys, pa.array(amounts[kept]), mask=nothing)


def healthy_rows(
    samples: np.ndarray,
    digests: np.ndarray,
    labels: np.ndarray | None,
    answers: Answers,
    outcomes: Outcomes,
    rules: Sequence[str],
    sites: Sequence[str],
) -> pa.Table:
    count, unclassified = len(rules), answers.classes < 0
    non_finite = outcomes.flags & NON_FINITE > 0
    columns = {
        "sample": _per_rule(samples, count),
        "rule": _names(np.tile(np.arange(count), len(samples)), rules),
        "digest": _per_rule(digests, count),
        "label": pa.nulls(len(samples) * count, pa.int64()) if labels is None else _per_rule(labels, count),
        "fault_free": _per_rule(answers.classes, count, unclassified),
        "eligible": _per_rule(answers.eligible, count),
        "predicted": pa.array(
            np.where(non_finite, -1, outcomes.predicted).ravel(), mask=np.repeat(unclassified, count)
        ),
        "changed": np.where(non_finite, np.array(rules) != "monitor", outcomes.wrong).ravel(),
        "oob": outcomes.flags.ravel() & OUT_OF_BOUNDS > 0,
        "non_finite": non_finite.ravel(),
        "first_site": _names(outcomes.first_site, sites),
    }
    return pa.table(columns, formats.HEALTHY_SCHEMA)


def answers_in(healthy: pa.Table, samples: int) -> Answers:
    """Back from the healthy table. A sample that it lacks is not eligible."""
    answers = Answers(np.full(samples, -1), np.zeros(samples, bool))
    known = healthy["sample"].to_numpy()
    answers.classes[known] = healthy["fault_free"].fill_null(-1).to_numpy()
    answers.eligible[known] = healthy["eligible"].to_numpy()
    return answers
