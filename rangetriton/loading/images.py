"""A folder of images, checked and labelled before any long work starts."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from rangetriton.errors import RangetritonError
from rangetriton.loading.batches import Batches
from rangetriton.loading.classes import Classes
from rangetriton.loading.decoding import Sample, checked_digest
from rangetriton.loading.labels import labels_from_csv
from rangetriton.loading.models import LoadedModel
from rangetriton.loading.threads import map_ahead

MAX_IMAGES = 2_000_000
_FILES_PER_TASK = 32
# The last three are listed so that they are refused by name, not passed over.
_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .heic .heif .avif".split()  # noqa: SIM905


@dataclass(frozen=True)
class Images:
    """Samples in a fixed order. `labelling` says where their labels came from, or is None without labels."""

    name: str
    samples: tuple[Sample, ...] = field(repr=False)
    classes: Classes | None = None
    labelling: str | None = None

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def digests(self) -> list[str]:
        return [sample.digest for sample in self.samples]

    def batches(self, model: LoadedModel, size: int = 32) -> Batches:
        """`(images, labels)` pairs for this model, or images alone if there are no labels."""
        return Batches(self.samples, model.preprocess, size, model.device, model.dtype)

    def overlap(self, other: "Images") -> int:
        """How many of these samples have the same content as one of the other's."""
        theirs = set(other.digests)
        return sum(sample.digest in theirs for sample in self.samples)

    def subset(self, count: int) -> "Images":
        """At most `count` samples, chosen by content: spread over the classes, and the same every time."""
        chosen = sorted(range(len(self)), key=lambda i: self.samples[i].digest)[:count]
        return replace(self, samples=tuple(self.samples[i] for i in sorted(chosen)))

    def split(self, most: int = 1000) -> tuple["Images", "Images"]:
        """Half for calibration, up to `most`, and the rest for testing. Copies stay on one side."""
        distinct = sorted(set(self.digests))
        if len(distinct) < 2:
            raise RangetritonError(
                f"{self.name} has one image: too few to split. Add more, or --calibration."
            )
        held_out = set(distinct[::2][:most])
        return (
            replace(self, samples=tuple(s for s in self.samples if s.digest in held_out)),
            replace(self, samples=tuple(s for s in self.samples if s.digest not in held_out)),
        )


def load_images(
    folder: str | Path,
    classes: Classes | None = None,
    labels: str | Path | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Images:
    """Every image under `folder`, labelled by the CSV file `labels` or else by its top-level subfolder.

    A flat folder has no labels, and neither has any folder when `classes` is None.
    """
    folder = Path(folder)
    files = _image_files(folder)
    positions: list[int | None] = [None] * len(files)
    labelling = None
    if classes is not None:
        if labels is not None:
            names, unused, origin = labels_from_csv(Path(labels), files, folder), [], Path(labels).name
        else:
            names, origin = _folder_names(files, folder), "folder names"
            unused = [entry.name for entry in _visible(folder) if entry.is_dir()]
        if names:
            classes, position_of, method = classes.match(set(names), unused)
            positions, labelling = [position_of[name] for name in names], f"{origin}, {method}"
    samples: list[Sample] = []
    digests = map_ahead(checked_digest, files, _FILES_PER_TASK)
    for file, digest, position in zip(files, digests, positions, strict=True):
        samples.append(Sample(file, digest, position))
        if len(samples) % _FILES_PER_TASK == 0 or len(samples) == len(files):
            progress(len(samples), len(files))
    return Images(str(folder), tuple(samples), classes, labelling)


def _image_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise RangetritonError(f"{folder} is not a folder. Give a folder of images.")
    files = []
    for file in _walk(folder, frozenset()):
        files.append(file)
        if len(files) > MAX_IMAGES:
            raise RangetritonError(f"{folder} has more than the limit of {MAX_IMAGES:,} images.")
    if not files:
        raise RangetritonError(f"{folder} holds no images. Put JPEG or PNG files in it or in its subfolders.")
    return files


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # a link back to a folder above
        return
    for entry in _visible(folder):
        path = folder / entry.name
        if entry.is_dir():
            yield from _walk(path, ancestors | {real})
        elif path.suffix.lower() in _SUFFIXES:
            yield path


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(shown, key=lambda entry: entry.name)


def _folder_names(files: list[Path], folder: Path) -> list[str]:
    depth = len(folder.parts)
    loose = [file for file in files if len(file.parts) == depth + 1]
    if len(loose) == len(files):
        return []
    if loose:
        raise RangetritonError(
            f"{loose[0]} lies outside the class folders. Move it into one, or pass --labels or --no-labels."
        )
    return [file.parts[depth] for file in files]
