"""A call's arguments, and the parts of it that run on their own."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import nn

from rangetriton import samples
from rangetriton.faults import Flip


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    batch: int
    listed: bool

    @staticmethod
    def of(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> "Call":
        return Call(
            tuple(args),
            kwargs,
            samples.count(model, args, kwargs),
            samples.listed_images(model, args, kwargs),
        )

    def only(self, rows: Sequence[int], side_inputs: Collection[int] = ()) -> "Call":
        """With only the samples at `rows`. `side_inputs` numbers the tensors that hold no samples."""
        args, kwargs = samples.select((self.args, self.kwargs), rows, self.batch, self.listed, side_inputs)
        return Call(args, kwargs, len(rows), self.listed)

    def padded(self, rows: Sequence[int]) -> list[int]:
        """A lone sample of a larger batch runs twice, because a batch of one has a graph of its own."""
        return [*rows, *rows] if len(rows) == 1 < self.batch else list(rows)


def split_flips(flips: Sequence[Flip], batch: int) -> list[tuple[list[int], list[Flip]]]:
    """The executions that a call needs, as the samples to run again and their flips.

    The whole batch comes first. Samples with weight flips of their own then run again, under those weights.
    """
    shared: list[Flip] = []
    private: dict[int, list[Flip]] = {}
    for flip in flips:
        if flip.target == "weight" and flip.sample is not None and batch > 1:
            private.setdefault(flip.sample, []).append(dataclasses.replace(flip, sample=None))
        else:
            shared.append(flip)
    groups: dict[tuple[Flip, ...], list[int]] = {}
    for sample, own in private.items():
        groups.setdefault(tuple(own), []).append(sample)
    executions: list[tuple[list[int], list[Flip]]] = [([], shared)]
    for weight_flips, rows in groups.items():
        moved = [
            flip if flip.sample is None else dataclasses.replace(flip, sample=rows.index(flip.sample))
            for flip in shared
            if flip.sample is None or flip.sample in rows
        ]
        executions.append((rows, [*moved, *weight_flips]))
    return executions
