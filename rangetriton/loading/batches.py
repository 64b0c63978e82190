"""Batches of images, decoded in parallel ahead of their consumer."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch

from rangetriton.errors import RangetritonError
from rangetriton.loading.preprocessing import Preprocess

if TYPE_CHECKING:
    from rangetriton.loading.images import Sample

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_CACHED_BYTES = 2**30
_THREADS = min(os.cpu_count() or 1, 12)


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` in threads, in order, with a bounded number of results waiting. Pillow releases the GIL."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="rangetriton-decode")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Batches:
    """The same batches on every pass. The first `MAX_CACHED_BYTES` of them are decoded only once."""

    def __init__(
        self,
        samples: Sequence["Sample"],
        preprocess: Preprocess,
        size: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        if size < 1:
            raise RangetritonError(f"The batch size must be at least 1, not {size}.")
        self._groups = [samples[start : start + size] for start in range(0, len(samples), size)]
        self._preprocess = preprocess
        self._device = device
        self._dtype = dtype
        self._cache: dict[int, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[torch.Tensor | tuple[torch.Tensor, torch.Tensor]]:
        for group, decoded in zip(self._groups, map_ahead(self._decoded, range(len(self))), strict=True):
            images = decoded.to(self._device, self._dtype, copy=True)  # a model may write to its input
            labels = [sample.label for sample in group]
            yield images if labels[0] is None else (images, torch.tensor(labels, device=self._device))

    def _decoded(self, number: int) -> torch.Tensor:
        if number in self._cache:
            return self._cache[number]
        arrays = [self._preprocess(sample.image()).numpy() for sample in self._groups[number]]
        images = torch.from_numpy(np.stack(arrays))
        if (number + 1) * len(self._groups[0]) * arrays[0].nbytes <= MAX_CACHED_BYTES:
            self._cache[number] = images
        return images
