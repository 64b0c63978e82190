from types import SimpleNamespace

import pytest
import torch

from rangetriton.campaigns.judges import ChangedPixels, Detections, Top1, describe, judge_for, verdict_of
from rangetriton.errors import RangetritonError

LEFT, RIGHT, FAR = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]


def found(*detections):
    boxes, labels, scores = zip(*detections, strict=True) if detections else ([], [], [])
    boxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    return [{"boxes": boxes, "labels": torch.tensor(labels), "scores": torch.tensor(scores)}]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (found((RIGHT, 2, 0.6), ([1, 0, 11, 10], 1, 0.9), (FAR, 1, 0.4)), [0, 0, 0]),
        (found((LEFT, 1, 0.9), (RIGHT, 2, 0.3)), [1, 0, 0]),
        (found((LEFT, 1, 0.9), (LEFT, 7, 0.95), (RIGHT, 2, 0.9)), [0, 1, 0]),
        (found((LEFT, 3, 0.9), (FAR, 2, 0.9)), [1, 1, 1]),
        (found(), [2, 0, 0]),
    ],
)
def test_detections_are_missed_spurious_or_relabelled(output, expected):
    verdict = Detections()(output, found((LEFT, 1, 0.9), (RIGHT, 2, 0.8)))
    assert [verdict.changes[name].item() for name in ("missed", "spurious", "relabelled")] == expected
    assert verdict.wrong.item() == any(expected)


def test_an_unchanged_box_without_area_is_no_change():
    line = found(([3, 3, 3, 9], 1, 0.9))
    assert not Detections()(line, line).wrong.item()


def test_detr_queries_of_the_last_class_are_no_detections():
    def detr(*classes):
        boxes = torch.tensor([[[0.2, 0.2, 0.1, 0.1], [0.7, 0.7, 0.2, 0.2]]])
        return SimpleNamespace(logits=9 * torch.eye(4)[list(classes)][None], pred_boxes=boxes)

    changes = judge_for(detr(0, 3))(detr(1, 2), detr(0, 3)).changes
    assert {name: n.item() for name, n in changes.items()} == {"missed": 0, "spurious": 1, "relabelled": 1}


def test_changed_pixels():
    healthy = torch.zeros(2, 3, 10, 10)
    faulty = healthy.clone()
    faulty[0, 1, 0, :1] = faulty[1, 2, 0, :2] = 1
    verdict = ChangedPixels()({"out": faulty}, {"out": healthy})
    assert verdict.wrong.tolist() == [False, True]
    assert verdict.changes["changed_pixels"].tolist() == [0.01, 0.02]


def test_the_output_picks_the_judge():
    assert judge_for(torch.zeros(2, 5)) == judge_for(SimpleNamespace(logits=torch.zeros(2, 5))) == Top1()
    assert judge_for({"out": torch.zeros(2, 5, 4, 4)}) == ChangedPixels()
    assert judge_for(found()) == Detections()
    for unclear in (torch.zeros(2, 1), torch.zeros(2, 3, 4, 4), {"depth": torch.zeros(2, 4)}):
        with pytest.raises(RangetritonError, match="judge="):
            judge_for(unclear)


@pytest.mark.parametrize("answer", [True, None, torch.zeros(3), torch.zeros(3, 2, dtype=torch.bool)])
def test_a_judge_must_answer_with_a_bool_for_each_sample(answer):
    with pytest.raises(RangetritonError, match="one bool per sample"):
        verdict_of(lambda output, healthy: answer, None, None, 3)


def test_a_judges_name_follows_its_code_and_settings():
    def within(tolerance):
        return lambda output, healthy: (output - healthy).abs() > tolerance

    assert describe(within(0.1)) == describe(within(0.1)) != describe(within(0.2))
    assert describe(lambda a, b: a > b) != describe(lambda a, b: a < b)
