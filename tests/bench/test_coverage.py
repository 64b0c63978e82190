import pytest
import torch

from bench import coverage


@pytest.mark.parametrize(
    "name",
    [
        "torchvision/shufflenet_v2_x0_5",
        "torchvision/fasterrcnn_mobilenet_v3_large_320_fpn",
        "timm/vit_tiny_patch16_224",
        "transformers/resnet",
    ],
)
def test_a_sample_of_the_table(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # as `main` does
    row = coverage.measure(name)
    assert (row.same_answer, row.quiet, row.alarms) == (True, True, True)
    assert row.sites > 50
    assert row.fused > 0.8
