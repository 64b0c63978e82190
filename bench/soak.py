"""Many calls with changing batch sizes and occasional flips: flat memory, no recompilation, exact alarms.

python -m bench.soak [CALLS]
"""

import random
import resource
import sys

import torch
from torch._dynamo.utils import counters
from torchvision.models.resnet import BasicBlock

import rangetriton as rt
from bench.timing import DEVICE, DOCS, hardware, rewrite_section

LARGEST_BATCH = 13
FLIP_SHARE = 0.02
WARM_UP_CALLS = 2000


def peak_mebibytes() -> float:
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return on_host + (torch.cuda.max_memory_reserved() / 2**20 if DEVICE.type == "cuda" else 0)


class Soak:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.random = random.Random(0)
        stem = (torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.MaxPool2d(2))
        head = (torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(8, 10))
        model = torch.nn.Sequential(*stem, BasicBlock(8, 8), *head).eval().to(DEVICE)
        self.images = torch.randn(LARGEST_BATCH, 3, 16, 16, device=DEVICE)
        self.fast = rt.compile(model, rt.calibrate(model, self.images))
        self.expected = model(self.images)
        self.flips = self.wrong = 0

    def call(self) -> None:
        size = self.random.randint(1, LARGEST_BATCH)
        faulty = self.random.randrange(size) if self.random.random() < FLIP_SHARE else None
        # Both are sure to alarm: the flipped value is below 1, and no ReLU can hide it.
        places = [("weight", "0", (0, 0, 1, 1)), ("neuron", "6", (3,))]
        flips = [] if faulty is None else [rt.Flip(*self.random.choice(places), bit=30, sample=faulty)]
        logits, status = self.fast.checked(self.images[:size], flips=flips)
        healthy = [sample for sample in range(size) if sample != faulty]
        is_right = torch.allclose(logits[healthy], self.expected[healthy], atol=2e-3)
        self.wrong += not is_right or status.flagged.tolist() != [sample == faulty for sample in range(size)]
        self.flips += len(flips)


@torch.no_grad()
def main(calls: int) -> None:
    soak = Soak()
    for _ in range(WARM_UP_CALLS):
        soak.call()
    memory, graphs = peak_mebibytes(), counters["stats"]["unique_graphs"]
    soak.fast.reset_alarms()
    soak.flips = 0
    for _ in range(calls):
        soak.call()
    counted = soak.fast.alarms()["1"] + soak.fast.alarms()["6"]
    recompiled = counters["stats"]["unique_graphs"] - graphs
    text = (
        f"{calls:,} calls after {WARM_UP_CALLS:,} to warm up, at batch sizes 1 to {LARGEST_BATCH}: "
        f"{soak.flips:,} flips, {counted:,} alarms counted at the faulted sites, "
        f"{soak.wrong} calls with a wrong result or status, {recompiled} recompilations, "
        f"and peak memory up by {peak_mebibytes() - memory:.1f} MiB. {hardware()}."
    )
    print(text)
    rewrite_section(DOCS / "interfaces.md", f"soak-{DEVICE.type}", text)
    sys.exit(bool(soak.wrong or recompiled or counted != soak.flips))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
