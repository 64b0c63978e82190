"""Repeat the paper's severity study on traffic-camera crops, and rewrite its tables in docs/paper.md.

    python -m bench.train_vehicles DATA/vehicles vehicles.safetensors
    python -m bench.vehicles DATA vehicles.safetensors

A run that was stopped continues where it was. The tables show the largest finished run.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from safetensors import safe_open

import rangetriton as rt
from bench.claims import counted, critical_share
from bench.study import BATCH_SIZE, conditions, largest_run, rates_table, run_study, study_parser
from bench.timing import DEVICE, markdown_table, rewrite_section
from bench.train_vehicles import ARCHITECTURE, IMAGE_SIZE
from rangetriton.campaigns import Estimate
from rangetriton.loading import load_images, load_model
from rangetriton.report import Clusters, Evaluation
from rangetriton.report.wording import percent, rule_title

NAME = "vehicles"
ACCURACY = "Accuracy on all test images"
PAPERS_CRITICAL_SHARE = {"weight": 0.41, "neuron": 0.78}


def run(options: argparse.Namespace) -> None:
    model = load_model(
        ARCHITECTURE, options.weights, device=DEVICE, size=IMAGE_SIZE, crop=1.0, mean=(0,), std=(1,)
    )
    test = load_images(options.data / "vehicles/test", model.classes).subset(options.images)
    calibration = load_images(options.data / "vehicles/train").subset(options.calibration)
    clusters = Clusters.load(Path(__file__).with_name("vehicle_clusters.txt"), test.classes.names)
    with safe_open(options.weights, "pt") as file:
        accuracy = Estimate.of(*(int(file.metadata()[key]) for key in ("correct", "total")))
    bounds = rt.calibrate(model.module, calibration.batches(model, BATCH_SIZE), sites="paper")
    details = {ACCURACY: counted(accuracy)}
    run_study(NAME, model, bounds, "conv", test, calibration, options, clusters, details)


def sections(evaluation: Evaluation) -> Iterator[str]:
    campaigns, rules = evaluation.campaigns, evaluation.rules
    accuracy = evaluation.setup.details[ACCURACY]
    yield f"{ACCURACY}: {accuracy}. The campaigns used {conditions(evaluation)}"

    limits = [PAPERS_CRITICAL_SHARE[campaign.manifest.settings.faults[0].target] for campaign in campaigns]
    papers = ["Paper", *(f"< {percent(limit)}" for limit in limits)]
    ours = [[rule_title(rule), *map(partial(critical_share, rule), limits, campaigns)] for rule in rules]
    yield markdown_table(["Critical share of SDC", *evaluation.labels], [papers, *ours])

    rows = [
        [rule_title(rule), *(counted(c.rules[rule].severity.critical) for c in campaigns)] for rule in rules
    ]
    frequent = [campaign.rules["monitor"].severity.frequent[:1] for campaign in campaigns]
    worst = ["".join(f"{c.truth} → {c.predicted} ({c.count})" for c in first) or "none" for first in frequent]
    yield markdown_table(
        ["Critical SDC, of all trials", *evaluation.labels], [*rows, ["Most frequent, unprotected", *worst]]
    )
    yield rates_table(evaluation)


def main() -> None:
    parser = study_parser(__doc__, images=220, calibration=220, trials=2500)
    parser.add_argument("weights", type=Path, help="the file that bench.train_vehicles wrote")
    options = parser.parse_args()
    if not options.tables_only:
        run(options)
    evaluation = largest_run(options.out, NAME)
    rewrite_section(options.page, NAME, "\n\n".join(sections(evaluation)) if evaluation else "Not run.")


if __name__ == "__main__":
    main()
