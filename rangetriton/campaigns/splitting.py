"""Tell which of a batch's tensors have a row for each sample, and which every sample takes whole."""

from collections.abc import Iterable, Iterator
from itertools import chain, combinations, islice
from typing import Any

import torch
from torch import Tensor, nn

from rangetriton import samples, trees
from rangetriton.batches import Batch, read_batches
from rangetriton.campaigns.digests import Alike, Part
from rangetriton.errors import RangetritonError
from rangetriton.graph.copies import owned_copy, unwrap

_MOST_PROBES = 64
# Shares of the largest output: rounding stays below the first in float32, and below the second in any dtype.
_SAME, _ALIKE = 2**-13, 2**-4


class Splitter:
    """May run `model`, so give it a copy."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._shared: dict[Any, tuple[int, ...]] = {}

    def __call__(self, batch: Batch) -> Iterator[Alike]:
        whole = (batch.args, batch.kwargs)
        if samples.listed_images(self._model, *whole):
            for i in range(batch.size):
                tensors, structure = _flatten(samples.select(whole, [i], batch.size, True))
                yield Alike([Part(x, has_rows=False) for x in tensors], structure, 1, listed=True)
            return
        tensors, structure = _flatten(whole)
        long = tuple(i for i, x in enumerate(tensors) if x.shape[:1] == (batch.size,))
        key = structure, long, batch.size
        if key not in self._shared:
            is_clear = len(long) < 2 or batch.size < 2
            self._shared[key] = () if is_clear else self._probe(tensors, structure, long)
        parts = [Part(x, i in long and i not in self._shared[key]) for i, x in enumerate(tensors)]
        yield Alike(parts, structure, batch.size, listed=False)

    def _probe(
        self, tensors: list[Tensor], structure: trees.Structure, long: tuple[int, ...]
    ) -> tuple[int, ...]:
        """Those of the `long` tensors that only happen to be as long as the batch, as class priors may be.

        They are the fewest that must stay whole for a sample to get the same answer alone as in its batch.
        """
        together = self._answer(tensors, structure)
        if together is None or together.shape[:1] != tensors[long[0]].shape[:1] or not together.numel():
            return ()
        subsets = chain.from_iterable(combinations(long[1:], count) for count in range(len(long)))
        best, least = tuple[int, ...](), _ALIKE
        for shared in islice(subsets, _MOST_PROBES):
            alone = [x[-1:] if i in long and i not in shared else x for i, x in enumerate(tensors)]
            if (error := _error(self._answer(alone, structure), together[-1])) < least:
                best, least = shared, error
            if least <= _SAME:
                break
        return best

    @torch.no_grad()
    def _answer(self, tensors: list[Tensor], structure: trees.Structure) -> Tensor | None:
        """The first tensor of the result. None if the model refuses these inputs."""
        args, kwargs = trees.unflatten([x.clone() for x in tensors], structure)
        try:
            return trees.flatten(self._model(*args, **kwargs))[0][0].double().nan_to_num(0, 0, 0)
        except Exception:
            return None


def _flatten(call: Any) -> tuple[list[Tensor], trees.Structure]:
    tensors, structure = trees.flatten(call)
    if kind := structure.opaque():
        raise RangetritonError(f"A campaign cannot keep an input of type {kind.__name__}. Pass tensors.")
    return tensors, structure


def _error(answer: Tensor | None, expected: Tensor) -> float:
    if answer is None or answer.numel() != expected.numel():
        return torch.inf
    return float((answer.reshape_as(expected) - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


def batch_holding(model: nn.Module, batches: Tensor | Iterable[Any], digest: int) -> Batch | None:
    """The first batch with that sample, or else the last. Nothing after it is read."""
    model = owned_copy(unwrap(model))
    split, batch = Splitter(model), None
    for batch in read_batches(model, batches):
        if any(digest in alike.digests() for alike in split(batch)):
            break
    return batch
