"""A campaign's samples, read once and kept in a temporary file.

Trials visit samples in any order and many times. Keeping them on disk serves one-shot and shuffling loaders,
decodes each image once, and holds only the samples in use in memory.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rangetriton import samples, trees
from rangetriton.batches import Batch, read_batches
from rangetriton.errors import RangetritonError

Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    shared: bytes | None  # the digest of a tensor that is the same for a whole batch


class _Form(NamedTuple):
    """What samples must have in common to share a batch."""

    structure: trees.Structure
    listed: bool
    tensors: tuple[_Stored, ...]


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class Dataset:
    def __init__(self, model: nn.Module, batches: Tensor | Iterable[Any]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (until `close`)
        self._forms: dict[_Form, int] = {}
        records: list[tuple[int, int, int]] = []
        labels: list[np.ndarray | None] = []
        self.has_labels = False
        try:
            for batch in read_batches(model, batches):
                records += self._store(model, batch)
                labels.append(_classes(batch))
                self.has_labels |= batch.labels is not None
            if not records:
                raise RangetritonError("`batches` holds no samples. An iterator can be read only once.")
        except BaseException:
            self.close()
            raise
        self.forms, self._offsets, self.digests = np.array(records, np.int64).T
        classes = [part for part in labels if part is not None]
        # None unless every sample has one class number.
        self.labels = np.concatenate(classes) if len(classes) == len(labels) else None

    def __len__(self) -> int:
        return len(self.forms)

    def close(self) -> None:
        self._file.close()

    def is_listed(self, sample: int) -> bool:
        """Whether the model takes it in a list. Such samples are called one at a time."""
        return list(self._forms)[self.forms[sample]].listed

    def call(self, chosen: Sequence[int] | np.ndarray) -> Call:
        """The arguments for samples of one form, as one batch on their device."""
        form = list(self._forms)[self.forms[chosen[0]]]
        tensors = [torch.empty(1 if t.shared else len(chosen), *t.shape, dtype=t.dtype) for t in form.tensors]
        for row, sample in enumerate(chosen):
            self._file.seek(self._offsets[sample])
            for tensor in tensors:
                self._file.readinto(bytes_of(tensor[row % len(tensor)]))
        joined = [
            (tensor[0] if len(tensor) == 1 else tensor.flatten(0, 1)).to(stored.device)
            for tensor, stored in zip(tensors, form.tensors, strict=True)
        ]
        return trees.unflatten(joined, form.structure)

    def _store(self, model: nn.Module, batch: Batch) -> list[tuple[int, int, int]]:
        """Each sample's form, offset in the file and digest."""
        call = (batch.args, batch.kwargs)
        listed = samples.listed_images(model, *call)
        whole, _ = trees.flatten(call)
        records = []
        for row in range(batch.size):
            tensors, structure = trees.flatten(samples.select(call, [row], batch.size, listed))
            if kind := structure.opaque():
                raise RangetritonError(
                    f"A campaign cannot keep an input of type {kind.__name__}. Pass tensors."
                )
            offset, digest, stored = self._file.tell(), hashlib.sha256(repr(structure).encode()), []
            for position, tensor in enumerate(tensors):
                self._write(content := bytes_of(tensor))
                digest.update(repr((tuple(tensor.shape), tensor.dtype)).encode())
                digest.update(content)
                is_shared = not listed and whole[position].shape[:1] != (batch.size,)
                shared = hashlib.sha256(content).digest() if is_shared else None
                stored.append(_Stored(tuple(tensor.shape), tensor.dtype, tensor.device, shared))
            form = self._forms.setdefault(_Form(structure, listed, tuple(stored)), len(self._forms))
            records.append((form, offset, int.from_bytes(digest.digest()[:8], "little", signed=True)))
        return records

    def _write(self, content: memoryview) -> None:
        try:
            self._file.write(content)
        except OSError as error:
            raise RangetritonError(
                f"Cannot keep the samples in {tempfile.gettempdir()} ({error.strerror}). "
                "Set TMPDIR to a folder with room for them."
            ) from None


def _classes(batch: Batch) -> np.ndarray | None:
    """A batch's labels, if they are class numbers or one-hot rows."""
    try:
        labels = torch.as_tensor(batch.labels).detach().cpu().double()
    except (TypeError, ValueError, RuntimeError):
        return None
    if labels.ndim == 2 and len(labels) == batch.size and labels.shape[1] > 1:
        is_one_hot = (labels.count_nonzero(1) == 1).all() and (labels.sum(1) == 1).all()
        return labels.argmax(1).numpy() if is_one_hot else None
    is_classes = labels.numel() == batch.size and labels.equal(labels.round())
    return labels.long().flatten().numpy() if is_classes else None
