import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import rangetriton as rt
from bench import paper, vehicles
from bench.study import largest_run, run_study, study_parser
from rangetriton.loading import Classes, LoadedModel, Preprocessing, load_images
from rangetriton.report import Clusters

CLASSES = ("bicycle", "car")


@pytest.fixture
def study(tmp_path):
    """Runs a study's campaigns under a given name, on a tiny model in place of the real one."""
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)):
        (folder := tmp_path / "test" / CLASSES[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2)).eval()
    classes, cpu = Classes(2, CLASSES), torch.device("cpu")
    model = LoadedModel("tiny", module, Preprocessing((8, 8), 1.0), classes, cpu, torch.float32)
    images = load_images(tmp_path / "test", classes)
    bounds = rt.calibrate(module, images.batches(model), sites="paper")

    def run(name, trials, trials_of_ten, **extras):
        arguments = f"DATA --engine eager --trials {trials} --trials-of-ten {trials_of_ten} --out".split()
        options = study_parser("", 12, 12, 0).parse_args([*arguments, str(tmp_path)])
        run_study(name, model, bounds, "conv", images, images, options, **extras)

    return run


def test_the_papers_tables_show_the_largest_runs_and_name_what_was_not_run(study, tmp_path):
    study("vgg16-float32-defaults", 30, 0)
    study("vgg16-float32-defaults", 10, 5)
    campaigns = largest_run(tmp_path, "vgg16-float32-defaults").campaigns
    assert [campaign.trials for campaign in campaigns] == [30, 30, 5, 5]

    text = "\n".join(paper.sections(tmp_path))
    shown, missing = text.split("### Not run")
    assert "### VGG-16, float32" in shown and "ResNet" not in shown and "not run" not in shown
    assert "ResNet-50 in float32; " in missing and "VGG-16 in float32 (published, calibrated)" in missing


def test_the_vehicle_tables_give_every_rules_critical_share(study, tmp_path):
    clusters = Clusters.from_dict({"vulnerable": ["bicycle"], "vehicle": ["car"]}, CLASSES)
    study("vehicles", 0, 40, clusters=clusters, details={vehicles.ACCURACY: "50%"})
    evaluation = largest_run(tmp_path, "vehicles")
    _, shares, *_ = vehicles.sections(evaluation)
    rows = shares.splitlines()[2:]
    assert rows[0] == "| Paper | < 41% | < 78% |" and len(rows) == 7
    assert str(evaluation.campaigns[0].rules["monitor"].severity.critical_share) in rows[1]
