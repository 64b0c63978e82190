"""Digests of samples. Stored results hold them, so what goes into one must never change."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from rangetriton import samples, trees
from rangetriton.batches import Batch, read_batches
from rangetriton.campaigns.spool import bytes_of
from rangetriton.errors import RangetritonError


class Alike(NamedTuple):
    """The tensors of a call whose samples have the same shapes."""

    tensors: list[Tensor]
    structure: trees.Structure
    size: int
    listed: bool  # the model takes its samples in a list, and this is one of them

    @staticmethod
    def in_batch(model: nn.Module, batch: Batch) -> Iterator["Alike"]:
        whole = (batch.args, batch.kwargs)
        listed = samples.listed_images(model, *whole)
        for call in (
            [samples.select(whole, [i], batch.size, True) for i in range(batch.size)] if listed else [whole]
        ):
            tensors, structure = trees.flatten(call)
            if kind := structure.opaque():
                raise RangetritonError(
                    f"A campaign cannot keep an input of type {kind.__name__}. Pass tensors."
                )
            yield Alike(tensors, structure, 1 if listed else batch.size, listed)

    def has_rows(self, tensor: Tensor) -> bool:
        """Whether it has a row for each sample. If not, every sample takes all of it."""
        return not self.listed and tensor.shape[:1] == (self.size,)

    def shape_for_one(self, tensor: Tensor) -> tuple[int, ...]:
        return (1, *tensor.shape[1:]) if self.has_rows(tensor) else tuple(tensor.shape)

    def digests(self, each: Callable[..., Iterable[bytes]] = map) -> np.ndarray:
        """An int64 for each sample. `each` is `map`, or one that uses threads."""
        start = hashlib.sha256(repr(self.structure).encode())
        parts = [
            (repr((self.shape_for_one(x), x.dtype)).encode(), bytes_of(x), self.has_rows(x))
            for x in self.tensors
        ]

        def digest_of(row: int) -> bytes:
            digest = start.copy()
            for description, content, has_rows in parts:
                step = len(content) // self.size
                digest.update(description)
                digest.update(content[row * step :][:step] if has_rows else content)
            return digest.digest()[:8]

        return np.frombuffer(b"".join(each(digest_of, range(self.size))), "<i8")


def batch_holding(model: nn.Module, batches: Tensor | Iterable[Any], digest: int) -> Batch | None:
    """The first batch with that sample, or else the last. Nothing after it is read."""
    batch = None
    for batch in read_batches(model, batches):
        if any(digest in alike.digests() for alike in Alike.in_batch(model, batch)):
            break
    return batch
