"""What makes an answer wrong. A judge takes a batch's output and the same samples' fault-free output."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rangetriton.errors import RangetritonError

# These Hugging Face detectors score by softmax, with a last class for "no object". Later ones use sigmoids.
_SOFTMAX_DETECTORS = ("Detr", "Yolos", "TableTransformer")


@dataclass(frozen=True)
class Verdict:
    """`wrong` is bool[N]. `changes` holds amounts per sample, which the trial table keeps."""

    wrong: Tensor
    changes: Mapping[str, Tensor] = field(default_factory=dict)


Judge = Callable[[Any, Any], Verdict | Tensor]


def _part(output: Any, *names: str) -> Any:
    """The first of `names` that a dict or an object holds, else None."""
    found = (
        output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in names
    )
    return next((value for value in found if value is not None), None)


def class_scores(output: Any) -> Tensor | None:
    """The [sample, class] scores in an output, if that is what it holds."""
    if isinstance(output, tuple | list) and output:
        output = output[0]
    scores = output if isinstance(output, Tensor) else _part(output, "logits")
    if isinstance(scores, Tensor) and scores.ndim >= 2 and scores.shape[1:].numel() == scores.shape[1] > 1:
        return scores.flatten(1) if scores.is_floating_point() else None
    return None


@dataclass(frozen=True)
class Top1:
    """Wrong if the highest class score moves. Only this judge uses labels."""

    def classes(self, output: Any) -> Tensor:
        scores = class_scores(output)
        if scores is None:
            raise RangetritonError(
                "Top1 needs class scores: a [sample, class] tensor, or `logits` of that shape."
            )
        return scores.argmax(1)

    def __call__(self, output: Any, fault_free: Any) -> Verdict:
        return Verdict(self.classes(output) != self.classes(fault_free))


@dataclass(frozen=True)
class ChangedPixels:
    """Wrong if more than `share` of a segmenter's pixels change class. One channel is a binary logit."""

    share: float = 0.01

    def __post_init__(self) -> None:
        _require_share(self, "share")

    def __call__(self, output: Any, fault_free: Any) -> Verdict:
        changed = (self._classes(output) != self._classes(fault_free)).flatten(1).double().mean(1)
        return Verdict(changed > self.share, {"changed_pixels": changed})

    @staticmethod
    def _classes(output: Any) -> Tensor:
        scores = output if isinstance(output, Tensor) else _part(output, "out", "logits")
        if not isinstance(scores, Tensor) or scores.ndim < 3:
            raise RangetritonError("ChangedPixels needs scores of shape [sample, class, *positions].")
        return scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > 0


@dataclass(frozen=True)
class Detections:
    """For detectors: wrong if a detection with at least `score` is missed, spurious or relabelled.

    Boxes pair up one to one where they overlap by `iou`, those of the same class first.
    """

    score: float = 0.5
    iou: float = 0.5

    def __post_init__(self) -> None:
        _require_share(self, "score", "iou")

    def __call__(self, output: Any, fault_free: Any) -> Verdict:
        pairs = zip(self._confident(output), self._confident(fault_free), strict=True)
        counts = torch.tensor([self._count(*found, *expected) for found, expected in pairs]).reshape(-1, 3)
        return Verdict(counts.any(1), dict(zip(("missed", "spurious", "relabelled"), counts.T, strict=True)))

    def _confident(self, output: Any) -> list[tuple[Tensor, Tensor]]:
        """Each sample's corner boxes and classes."""
        from torchvision.ops import box_convert

        if _is_box_list(output):
            samples = [(found["boxes"], found["labels"], found["scores"]) for found in output]
        elif (centred := _part(output, "pred_boxes")) is not None:
            logits = _part(output, "logits", "pred_logits").float()
            kind = type(output).__name__
            sigmoids = kind.endswith("ObjectDetectionOutput") and not kind.startswith(_SOFTMAX_DETECTORS)
            scores, labels = (logits.sigmoid() if sigmoids else logits.softmax(-1)[..., :-1]).max(-1)
            samples = list(zip(box_convert(centred.float(), "cxcywh", "xyxy"), labels, scores, strict=True))
        else:
            raise RangetritonError(
                "Detections needs boxes, labels and scores for each sample, or `logits` and `pred_boxes`."
            )
        return [
            (boxes[scores >= self.score].double().cpu(), labels[scores >= self.score].cpu())
            for boxes, labels, scores in samples
        ]

    def _count(self, boxes: Tensor, labels: Tensor, true_boxes: Tensor, true_labels: Tensor) -> list[int]:
        from scipy.optimize import linear_sum_assignment
        from torchvision.ops import box_iou

        # A box without area has no IoU, not even with itself.
        overlap = (box_iou(true_boxes, boxes) >= self.iou) | (true_boxes[:, None] == boxes).all(-1)
        kept = overlap & (true_labels[:, None] == labels)
        worth = (overlap + kept * (len(boxes) + 1)).numpy()
        chosen = worth[linear_sum_assignment(worth, maximize=True)]
        paired = np.count_nonzero(chosen)
        return [
            int(n) for n in (len(true_boxes) - paired, len(boxes) - paired, np.count_nonzero(chosen == 1))
        ]


def _require_share(judge: Any, *names: str) -> None:
    for name in names:
        if not 0 <= getattr(judge, name) <= 1:
            raise RangetritonError(f"`{name}` must be from 0 to 1 in {judge}.")


def _is_box_list(output: Any) -> bool:
    keys = {"boxes", "labels", "scores"}
    return isinstance(output, list) and all(
        isinstance(found, Mapping) and keys <= set(found) for found in output
    )


def judge_for(output: Any) -> Judge:
    """The judge that a fault-free output calls for."""
    if _is_box_list(output) or _part(output, "pred_boxes") is not None:
        return Detections()
    if class_scores(output) is not None:
        return Top1()
    if isinstance(scores := _part(output, "out", "logits"), Tensor) and scores.ndim == 4:
        return ChangedPixels()
    shape = f" of shape {tuple(output.shape)}" if isinstance(output, Tensor) else ""
    raise RangetritonError(
        f"The model returns a {type(output).__name__}{shape}, which is not class scores. "
        "Pass judge=ChangedPixels(), judge=Detections(), or a function of (output, fault-free output) "
        "that is true for each wrong sample. The command line takes --judge pixels, "
        "or --judge file.py:function."
    )


def verdict_of(judge: Judge, output: Any, fault_free: Any, samples: int) -> Verdict:
    """Call any judge, and check what it returns."""
    answer = judge(output, fault_free)
    verdict = answer if isinstance(answer, Verdict) else Verdict(answer)
    complaint = f"A judge returns one bool per sample, true where it is wrong. For {samples}, it returned"
    if verdict.wrong is None:
        raise RangetritonError(f"{complaint} None.")
    wrong = torch.as_tensor(verdict.wrong)
    if wrong.dtype != torch.bool or wrong.numel() != samples:
        raise RangetritonError(f"{complaint} {wrong.dtype} of shape {tuple(wrong.shape)}.")
    changes = {name: torch.as_tensor(amounts).reshape(samples) for name, amounts in verdict.changes.items()}
    return Verdict(wrong.reshape(samples), changes)


def describe(judge: Any) -> str:
    """A name that changes with the judge's code and plain settings, so that a folder can refuse another."""
    if isinstance(judge, Top1 | ChangedPixels | Detections):
        return repr(judge)
    name = getattr(judge, "__qualname__", type(judge).__qualname__)
    return f"{name} {hashlib.sha256(repr(_essence(judge)).encode()).hexdigest()[:8]}"


def _essence(value: Any, depth: int = 4) -> Any:
    """What identifies a callable across processes: no addresses, paths or line numbers."""
    if isinstance(value, int | float | str | bytes | None):
        return value
    parts: list[Any]
    if isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, partial):
        parts = [value.func, value.args, tuple(value.keywords.items())]
    elif hasattr(value, "__code__"):
        parts = [
            value.__code__,
            value.__defaults__,
            *(cell.cell_contents for cell in value.__closure__ or ()),
        ]
    elif is_dataclass(value) or (callable(value) and not isinstance(value, type)):
        parts = [type(value).__qualname__, *getattr(value, "__dict__", {}).values()]
    else:
        parts = list(value) if isinstance(value, tuple) else []
    return [_essence(part, depth - 1) for part in parts] if depth else None
