"""Trials per second beside other fault injectors, on other models and shapes, and peak memory.

    python -m bench.campaigns speed     (needs the `peers` extra)
    python -m bench.campaigns breadth
    python -m bench.campaigns memory

Each rewrites its table for this kind of device in docs/campaigns.md.
"""

import argparse
import functools
import multiprocessing
import resource
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

import rangetriton as rt
from bench.campaign_peers import PEERS, hooks
from bench.model_cases import Case, build
from bench.timing import (
    DEVICE,
    DOCS,
    hardware,
    interleaved,
    let_cudnn_search,
    markdown_table,
    once,
    rewrite_section,
)
from rangetriton.loading import bundled_photos, load_images, load_model

ON_GPU = DEVICE.type == "cuda"
# The least speed-up over the fastest peer that the engine aims for, on a GPU and on two CPU cores.
TARGETS = {("neuron", 1): (5, 2), ("weight", 1): (100, 4), ("neuron", 10): (2, 1), ("weight", 10): (40, 1)}
ALL_RULES_TARGET = 1.6
# Models and shapes that nothing was tuned for, each with its trials on a CPU. A GPU runs 32 times as many.
BREADTH = {
    Case("", "bench.campaigns:vit_tiny", 7, "float32", 224, "NCHW"): 100,
    Case("", "mobilenet_v3_small", 13, "float32", 97, "NCHW"): 1000,
    Case("", "densenet121", 7, "float32", 97, "NCHW"): 200,
    Case("", "bench.campaigns:tiny_mlp", 4999, "float32", 3, "NCHW"): 300_000,
}


def prepare(options: argparse.Namespace) -> tuple[nn.Module, Tensor, rt.Bounds]:
    model = load_model(options.model, device=DEVICE)
    photos = bundled_photos()[1] if options.data is None else load_images(options.data, model.classes)
    batches = photos.subset(options.images).batches(model)
    images = torch.cat([batch if isinstance(batch, Tensor) else batch[0] for batch in batches])
    return model.module.eval(), images, rt.calibrate(model.module, images)


@torch.no_grad()
def speed(options: argparse.Namespace) -> str:
    model, images, bounds = prepare(options)
    experiment, rows, batch = rt.Experiment(model, images, bounds), [], 128 if ON_GPU else 8
    for (target, count), aims in TARGETS.items():
        # Peers take a batch for neuron faults and one image for weight faults, so give them fewer of those.
        some = images[torch.arange(4 * batch if target == "neuron" else batch) % len(images)]
        ours = functools.partial(experiment.run, [rt.Faults(target, count, layers="conv")])
        trials = options.trials if count == 1 else max(1, options.trials // 4)
        calls = {name: (make(model, some, target, count, batch), len(some)) for name, make in PEERS.items()}
        calls["ours"] = functools.partial(ours, "clipper", trials), trials
        if count == 1:
            calls["all rules"] = functools.partial(ours, rt.RULES, trials), trials
        for name, (call, _) in calls.items():
            # A GPU tunes for the batch sizes of the whole call. A CPU needs only a few trials to compile.
            if call and (ON_GPU or name in PEERS):
                call()
        ours("clipper", 16)
        seconds = median_seconds({name: call for name, (call, _) in calls.items() if call}, options.rounds)
        rate = {name: calls[name][1] / seconds[name] for name in seconds}
        gain = rate["ours"] / max(rate.get(name, 0) for name in PEERS)
        all_rules = f"{rate['ours'] / rate['all rules']:.2f}× ({ALL_RULES_TARGET}×)" if count == 1 else ""
        figures = [f"{rate[name]:,.1f}" if name in rate else "" for name in (*PEERS, "ours")]
        rows.append([rt.Faults(target, count), *figures, f"{gain:.1f}× ({aims[not ON_GPU]}×)", all_rules])
        print(*rows[-1], sep=" | ", flush=True)
    header = [
        "Trials per second",
        *PEERS,
        "rangetriton",
        "Speed-up (target)",
        "Time of all six rules (target)",
    ]
    sizes = f"{len(images)} images, {options.trials:,} trials of one fault and a quarter as many of ten"
    return f"{markdown_table(header, rows)}\n\n`{options.model}`, float32, {sizes}; {hardware()}."


def vit_tiny() -> nn.Module:
    return timm.create_model("vit_tiny_patch16_224")


def tiny_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(27, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5)
    )


@torch.no_grad()
def breadth(options: argparse.Namespace) -> str:
    rows = []
    for case, trials in BREADTH.items():
        model, images = build(case)
        bounds, trials = rt.calibrate(model, images), trials * (32 if ON_GPU else 1)
        first = once(functools.partial(rt.campaign, model, images, bounds, trials=5))
        rows.append(
            [f"{case.model.split(':')[-1]}, {case.batch:,}×{case.pixels}²", f"{first:.1f} s", f"{trials:,}"]
        )
        with rt.Experiment(model, images, bounds) as experiment:
            for target in ("neuron", "weight"):
                ours = functools.partial(experiment.run, [rt.Faults(target)], "clipper", trials)
                calls = {"ours": ours, "plain": hooks(model, images, target, 1, len(images))}
                median_seconds(calls, 1)  # warms both up
                seconds = median_seconds(calls, options.rounds)
                rows[-1] += [f"{trials / seconds['ours']:,.0f}", f"{len(images) / seconds['plain']:,.0f}"]
        print(*rows[-1], sep=" | ", flush=True)
    header = ["Model and samples", "First call, 5 trials", "Trials", "Neuron trials per second", "By hooks"]
    header += ["Weight trials per second", "By flips in place"]
    return f"{markdown_table(header, rows)}\n\nOne fault, random weights, float32; {hardware()}."


def median_seconds(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    watches = {name: functools.partial(once, call) for name, call in calls.items()}
    return {name: statistics.median(times) for name, times in interleaved(watches, rounds).items()}


def peak_memory(options: argparse.Namespace, images: int, trials: int) -> int:
    """In a process of its own, on an iterator of noisy copies of the photos."""
    model, photos, bounds = prepare(options)

    def batches() -> Iterator[Tensor]:
        for photo in islice(cycle(photos.split(1)), images):
            yield photo + 0.01 * torch.randn_like(photo)

    with tempfile.TemporaryDirectory() as folder:
        rt.campaign(model, batches(), bounds, trials=trials, out=folder)
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def memory(options: argparse.Namespace) -> str:
    images, trials, rows = 512 if ON_GPU else 64, options.trials, []
    for sizes in ((images, trials), (10 * images, trials), (images, 10 * trials)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak = process.submit(peak_memory, options, *sizes).result()
        rows.append([*(f"{size:,}" for size in sizes), f"{peak / 2**30:.2f}"])
    header = ["Images", "Trials", f"Peak {'GPU' if ON_GPU else 'process'} memory, GiB"]
    return f"{markdown_table(header, rows)}\n\n`{options.model}`, one weight fault, two rules; {hardware()}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {part.__name__: part for part in (speed, breadth, memory)}
    parser.add_argument("what", choices=parts)
    parser.add_argument("--model", default="timm/resnet50.tv_in1k")
    parser.add_argument("--data", type=Path, help="a folder of photos; by default the bundled ones")
    parser.add_argument("--images", type=int, default=256 if ON_GPU else 8, help="most photos to use")
    parser.add_argument("--trials", type=int, default=65_536 if ON_GPU else 512)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--page", type=Path, default=DOCS / "campaigns.md")
    options = parser.parse_args()
    let_cudnn_search()
    table = parts[options.what](options)
    print(table)
    rewrite_section(options.page, f"campaign-{options.what}-{DEVICE.type}", table)


if __name__ == "__main__":
    main()
