"""What the user means by "sufficiently safe"."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rangetriton.errors import RangetritonError


@dataclass(frozen=True)
class Requirements:
    """The thresholds that the safety case is judged by. All are probabilities.

    `failure_probability` is the chance that a fault strikes one inference: one number for every kind of
    fault, or a number for each campaign's label, such as `{"1 weight fault": 1e-6}`.
    `max_risk` limits the chance of a critical silent corruption in one inference. `max_share_increase` is
    how far a rule may raise the critical share of the SDCs and still count as comparable.
    """

    min_recall: float = 0.99
    max_false_alarms: float = 0.05
    max_sdc: float = 0.01
    failure_probability: float | Mapping[str, float] | None = None
    max_risk: float | None = None
    max_share_increase: float = 0.1

    def __post_init__(self) -> None:
        values = dict(vars(self))
        if isinstance(self.failure_probability, Mapping):
            by_name = values.pop("failure_probability")
            values |= {f"failure_probability[{name!r}]": value for name, value in by_name.items()}
        for name, value in values.items():
            if value is not None and not 0 <= value <= 1:
                raise RangetritonError(f"{name} is a probability: give a number from 0 to 1, not {value}.")
        if self.max_risk is not None and self.failure_probability is None:
            raise RangetritonError("max_risk needs failure_probability, the chance of a fault per inference.")

    def failure_probabilities(self, campaigns: Sequence[str]) -> dict[str, float] | None:
        """The chance of each named campaign's fault. Leaving one out would understate the risk."""
        given = self.failure_probability
        if not isinstance(given, Mapping):
            return None if given is None else dict.fromkeys(campaigns, given)
        if mismatched := sorted(set(given) ^ set(campaigns)):
            raise RangetritonError(
                f"failure_probability has {'an unknown' if mismatched[0] in given else 'no number for the'} "
                f"fault {mismatched[0]!r}. Give one for each of: {', '.join(campaigns)}."
            )
        return dict(given)
