"""Repeat the ImageNet study of Geissler et al. (2021), and rewrite its tables in docs/paper.md.

    python -m bench.paper DATA

A run that was stopped continues where it was. The tables show the largest finished run of each setup.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

import rangetriton as rt
from bench.claims import IMAGENET_CLAIMS, NOT_RUN, Claim, due_claims
from bench.study import BATCH_SIZE, conditions, largest_run, rates_table, run_study, study_parser
from bench.timing import DEVICE, markdown_table, rewrite_section
from rangetriton.loading import Images, LoadedModel, load_images, load_model


class Network(NamedTuple):
    title: str
    source: str
    bounds_file: str
    convolutions: str
    own_claims: list[Claim]


NETWORKS = {
    "resnet50": Network("ResNet-50", "timm/resnet50.tv_in1k", "Resnet50", "conv", due_claims(0.15, 0.002)),
    # timm writes VGG's first two linear layers as convolutions, and the paper's faults never hit those.
    "vgg16": Network("VGG-16", "timm/vgg16.tv_in1k", "Vgg16", "features", due_claims(0.22, 0.22)),
    "alexnet": Network("AlexNet", "alexnet", "AlexNet", "conv", due_claims(0.26, 0.26)),
}
DTYPES = ("float32", "bfloat16")
SETUPS = {
    "published": "The paper's sites and bounds",
    "calibrated": "The paper's sites, our bounds",
    "defaults": "Our defaults",
}


def bounds_for(setup: str, network: Network, model: LoadedModel, images: Images, data: Path) -> rt.Bounds:
    batches = images.batches(model, BATCH_SIZE)
    if setup == "published":
        path = data / "bounds" / f"{network.bounds_file}_bounds_ImageNet_train20p_act.txt"
        return rt.Bounds.load(path).verified(model.module, batches)
    return rt.calibrate(model.module, batches, sites="paper" if setup == "calibrated" else "default")


def run(options: argparse.Namespace) -> None:
    for name, dtype in product(options.models, options.dtypes):
        network, weights = NETWORKS[name], options.alexnet_weights if name == "alexnet" else None
        model = load_model(network.source, weights, device=DEVICE, dtype=getattr(torch, dtype))
        test = load_images(options.data / "photos/test", model.classes).subset(options.images)
        calibration = load_images(options.data / "photos/calibration").subset(options.calibration)
        for setup in options.setups:
            bounds = bounds_for(setup, network, model, calibration, options.data)
            layers = None if setup == "defaults" else network.convolutions
            run_study(f"{name}-{dtype}-{setup}", model, bounds, layers, test, calibration, options)


def sections(out: Path) -> Iterator[str]:
    missing = []
    for (name, network), dtype in product(NETWORKS.items(), DTYPES):
        found = {setup: largest_run(out, f"{name}-{dtype}-{setup}") for setup in SETUPS}
        runs = {SETUPS[setup]: evaluation for setup, evaluation in found.items() if evaluation}
        if absent := [setup for setup, evaluation in found.items() if not evaluation]:
            missing.append(f"{network.title} in {dtype}" + (f" ({', '.join(absent)})" if runs else ""))
        if not runs:
            continue
        rows = [
            [claim.campaign, claim.subject, claim.paper, *cells]
            for claim in IMAGENET_CLAIMS + network.own_claims
            if set(cells := [claim.cell(run) for run in runs.values()]) != {NOT_RUN}
        ]
        yield f"### {network.title}, {dtype}"
        yield markdown_table(["Faults", "Claim", "Paper", *runs], rows)
        for title, evaluation in runs.items():
            yield f"**{title}.** {conditions(evaluation)}"
            yield rates_table(evaluation)
    if missing:
        yield "### Not run"
        yield "; ".join(missing) + "."


def main() -> None:
    parser = study_parser(__doc__, images=32, calibration=48, trials=1500)
    parser.add_argument("--models", nargs="+", choices=NETWORKS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--alexnet-weights", type=Path, help="torchvision's checkpoint; adds AlexNet")
    options = parser.parse_args()
    options.models = options.models or [
        name for name in NETWORKS if name != "alexnet" or options.alexnet_weights
    ]
    if not options.tables_only:
        run(options)
    rewrite_section(options.page, "imagenet", "\n\n".join(sections(options.out)))


if __name__ == "__main__":
    main()
