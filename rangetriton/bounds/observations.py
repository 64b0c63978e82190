"""What calibration remembers of a stream of samples: enough to merge, and for leave-one-out."""

from typing import NamedTuple

import torch
from torch import Tensor


class Peak(NamedTuple):
    """Per channel of a site: the largest value, the sample that had it, and the next sample's largest."""

    value: Tensor
    sample: Tensor
    runner_up: Tensor

    @staticmethod
    def of(per_sample: Tensor) -> "Peak":
        """From [samples, channels] maxima. A runner-up is never below 0, which bounds always include."""
        value, sample = per_sample.max(0)
        others = per_sample.scatter(0, sample[None], 0.0)
        return Peak(value, sample, others.amax(0))

    def followed_by(self, later: "Peak", offset: int) -> "Peak":
        """The peak of both streams. `offset` is the number of samples in this one."""
        overtaken = later.value > self.value
        loser = torch.minimum(self.value, later.value)
        return Peak(
            torch.maximum(self.value, later.value),
            torch.where(overtaken, later.sample + offset, self.sample),
            torch.maximum(loser, torch.maximum(self.runner_up, later.runner_up)),
        )

    def outliers(self, margin: float) -> set[int]:
        """The samples that would alarm, had calibration left them out."""
        return set(self.sample[self.value > margin * self.runner_up].tolist())


class Observed(NamedTuple):
    """The peaks of a site's values, and of their negatives."""

    upward: Peak
    downward: Peak

    def followed_by(self, later: "Observed", offset: int) -> "Observed":
        return Observed(*(a.followed_by(b, offset) for a, b in zip(self, later, strict=True)))

    def limits(self, margin: float) -> Tensor:
        """float32 [2, channels]: the lower and the upper bounds."""
        reach = torch.stack([self.downward.value, self.upward.value]).double().clamp(min=0) * margin
        low, high = reach.clamp(max=torch.finfo(torch.float32).max).float()
        return torch.stack([0 - low, high])
