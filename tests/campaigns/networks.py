"""Small networks that each stress one part of the campaign engine."""

import torch
import torch.nn.functional as F
from torch import nn

import rangetriton as rt


def block(inputs, outputs, size=3, **options):
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.normal_(0, 0.1)
    norm.running_var.uniform_(0.1, 0.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2, **options), norm, nn.ReLU())


class Branches(nn.Module):
    """A residual, a concatenation, grouped and strided convolutions, and a layer that is called twice."""

    def __init__(self):
        super().__init__()
        self.stem, self.shared = block(3, 6, bias=False), block(6, 6)
        self.left, self.right = block(6, 4, 1, stride=2), block(6, 6, groups=3, stride=2)
        self.mix, self.head = block(10, 8, 1), nn.Linear(32, 5, bias=False)

    def forward(self, x):
        x = self.stem(x)
        x = self.shared(x + self.shared(x))
        x = self.mix(torch.cat([self.left(x), self.right(x)], 1))
        x = F.max_pool2d(x, 2).reshape(x.shape[0], -1)
        return self.head(x - 0.3)


class Tokens(nn.Module):
    """Attention, a class token, samples folded into another axis, and weights tied to an embedding."""

    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 1, 8))
        self.attention = nn.MultiheadAttention(8, 2)
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 5)
        self.second.weight = self.first.weight

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        # With AVX-512, PyTorch's exact GELU overflows from 2¹²⁷ on in some layouts, and not in others.
        x = F.gelu(self.first(x.reshape(-1, 2, 8)), approximate="tanh").reshape(x.shape[0], 4, 8)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1).transpose(0, 1)
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return self.head(F.relu(self.second(x))[1] + self.head.weight[0])


class Ranks(nn.Module):
    """Weights of rank 2 to 5, dilation, a transposed convolution and a `squeeze`."""

    def __init__(self):
        super().__init__()
        self.volume = nn.Conv3d(1, 4, (3, 2, 3), (1, 2, 2), (0, 1, 1))
        self.up, self.same = nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(4, 4, 3, padding="same")
        self.line, self.head = nn.Conv1d(4, 6, 3, 3, 1, dilation=2, groups=2), nn.Linear(6, 5)

    def forward(self, x):
        x = F.relu(self.volume(x[:, None])).squeeze()
        x = F.relu(self.same(F.relu(self.up(x))))
        return self.head(F.relu(self.line(x.flatten(2))).amax(2))


class Detector(nn.Module):
    """List in, list of dicts out, a head that runs twice, and a number of boxes that depends on the data."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = block(3, 4), nn.Conv2d(4, 3, 1)

    def forward(self, images):
        found = []
        for image in images:
            features = self.backbone(image[None])
            logits = (self.head(features) + self.head(features.flip(-1)))[0, :, ::4, ::4].flatten(1)
            scores, labels = (4 * logits).softmax(0).max(0)
            kept = (scores > 0.4).nonzero()[:, 0]
            corners = 10.0 * kept[:, None] + torch.tensor([0, 0, 8, 8])
            found.append({"boxes": corners, "labels": labels[kept], "scores": scores[kept]})
        return found


def prepared(kind, samples=24, margin=1.5, calibrated=None, dtype=torch.float32):
    """A model, its images, and bounds from the first `calibrated` of them."""
    torch.manual_seed(0)
    model, images = kind().eval().to(dtype), torch.randn(samples, 3, 8, 8, dtype=dtype)
    return model, images, rt.calibrate(model, images[:calibrated], margin=margin)


class Wide(nn.Module):
    """Large maps behind every kind of window: unpadded, strided, dilated, oblong, and pools that round up."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, (4, 3)), nn.SiLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True))
        self.narrow, self.dilated = block(4, 3, 1), nn.Conv2d(3, 4, 3, padding=2, dilation=2)
        self.main, self.shortcut = block(4, 4, stride=(2, 1)), nn.Conv2d(4, 2, 1, stride=(2, 1))
        self.skipping = nn.Sequential(nn.Conv2d(6, 4, 1, stride=(1, 2)), nn.ReLU(), nn.AvgPool2d(2, 1, 1))
        self.last, self.head = block(4, 4), nn.Linear(4, 5)
        self.gain = nn.Parameter(torch.rand(4, 1, 1) + 1)

    def forward(self, x):
        x = self.stem(x)
        x = F.relu(x + self.gain * self.dilated(self.narrow(x)))
        x = self.last(self.skipping(torch.cat([self.main(x), self.shortcut(x)], 1)))
        return self.head(x.mean((2, 3))), x
