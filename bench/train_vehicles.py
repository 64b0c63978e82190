"""Fine-tune ResNet-50 on traffic-camera crops, for the severity study in `bench/vehicles.py`.

    python -m bench.train_vehicles DATA/vehicles vehicles.safetensors

The batch size and the unnormalised 100×100 input are the paper's. So that two CPU cores finish in minutes,
only the last stage and the classifier learn, from activations of the earlier stages that are computed once.
The test images are scored once, after the last epoch, so they select nothing.
"""

import argparse
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import update_bn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

ARCHITECTURE = "resnet50.tv_in1k"
BATCH_SIZE = 50
IMAGE_SIZE = (100, 100)


def read_split(folder: Path) -> tuple[torch.Tensor, torch.Tensor, list[str]]:
    """The images of a folder of class folders, scaled to [0, 1], their labels, and the class names."""
    prepare = v2.Compose([v2.Resize(IMAGE_SIZE), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    split = ImageFolder(folder, prepare)
    return torch.stack([image for image, _ in split]), torch.tensor(split.targets), split.classes


@torch.no_grad()
def early_activations(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    """The last stage's input for each image and its mirror image: [2, images, channels, height, width]."""
    stem = (model.conv1, model.bn1, model.act1, model.maxpool)
    early = nn.Sequential(*stem, model.layer1, model.layer2, model.layer3)
    # The stored statistics are those of normalised photos, and these inputs are neither.
    update_bn(images[torch.randperm(len(images))[: 6 * BATCH_SIZE]].split(BATCH_SIZE), early)
    early.eval()
    batches = torch.cat([images, images.flip(-1)]).split(BATCH_SIZE)
    return torch.cat([early(batch) for batch in batches]).unflatten(0, (2, -1))


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> None:
    activations = early_activations(model, images)
    late = nn.Sequential(model.layer4, model.global_pool, nn.Dropout(0.2), model.fc).train()
    optimiser = torch.optim.AdamW(late.parameters(), weight_decay=0.05, fused=True)
    steps = -(-len(images) // BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 6e-4, epochs=epochs, steps_per_epoch=steps, pct_start=0.15, div_factor=5
    )
    side = torch.randint(2, (len(images),))
    for epoch in range(1, epochs + 1):
        total_loss = 0.0
        for chosen in torch.randperm(len(images)).split(BATCH_SIZE):
            logits = late(activations[(side[chosen] + epoch) % 2, chosen])
            loss = nn.functional.cross_entropy(logits, labels[chosen], label_smoothing=0.1)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            total_loss += loss.item()
        print(f"epoch {epoch} of {epochs}: training loss {total_loss / steps:.3f}", flush=True)
    model.eval()


@torch.no_grad()
def count_correct(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> int:
    predicted = torch.cat([model(batch).argmax(1) for batch in images.split(BATCH_SIZE)])
    return int((predicted == labels).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="folder with train/ and test/, each with a folder per class")
    parser.add_argument("weights", type=Path, help="safetensors file to write")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels, classes = read_split(options.data / "train")
    test_images, test_labels, _ = read_split(options.data / "test")
    model = timm.create_model(ARCHITECTURE, pretrained=True, num_classes=len(classes)).to(device)
    train(model, images.to(device), labels.to(device), options.epochs)

    correct, total = count_correct(model, test_images.to(device), test_labels.to(device)), len(test_labels)
    print(f"test accuracy {correct / total:.1%} ({correct} of {total})")
    save_file(model.state_dict(), options.weights, metadata={"correct": str(correct), "total": str(total)})


if __name__ == "__main__":
    main()
