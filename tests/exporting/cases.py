"""Models, inputs and comparisons that the export tests share."""

import functools
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import rangetriton as rt
from tests.models import lambda_module, with_statistics

# The top exponent bit of a weight in the middle of `network`.
FLIP = rt.Flip("weight", layer="second", index=(1, 2, 1, 1), bit=30)


def network():
    """A ReLU and a max-pool whose inputs no site has seen, a normalisation, and a classifier."""

    def forward(self, x):
        x = self.first(x).relu()
        x = nn.functional.max_pool2d(self.norm(self.second(x)), 2)
        return self.head(x.flatten(1))

    torch.manual_seed(0)
    layers = {
        "first": nn.Conv2d(3, 4, 3, padding=1),
        "second": nn.Conv2d(4, 4, 3, padding=1, bias=False),
        "norm": nn.BatchNorm2d(4),
        "head": nn.Linear(4 * 4 * 3, 5),
    }
    return with_statistics(lambda_module(forward, **layers))


def images(count=4):
    return torch.randn(count, 3, 8, 6, generator=torch.Generator().manual_seed(count))


@functools.cache
def _bounds(per_channel):
    return rt.calibrate(network(), images(64), per_channel=per_channel)


def protected(rule="clipper", per_channel=False, make=rt.protect, **options):
    return make(network(), _bounds(per_channel), rule, **options)


def mixed_batch():
    """Samples: healthy, too large in one corner, NaN, Inf, healthy."""
    x = images(64)[:5].clone()
    x[1, :, :2, :2] *= 1000
    x[2, 0, 3, 3], x[3, 1, 4, 2] = torch.nan, -torch.inf
    return x


def assert_same(actual, module, *args, tolerance=1e-4, **kwargs):
    """`actual` is an export's (result, status). Returns the oracle's status."""
    with torch.no_grad():
        result, status = module.checked(*args, **kwargs)
    torch.testing.assert_close(actual[1], status._asdict())
    torch.testing.assert_close(actual[0], result, rtol=tolerance, atol=tolerance, equal_nan=True)
    return status


def onnx_session(model):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_onnx(model, x):
    session = onnx_session(model)
    result, *status = map(torch.from_numpy, session.run(None, {session.get_inputs()[0].name: x.numpy()}))
    return result, dict(zip(rt.Status._fields, status, strict=False))


def run_without_the_library(script, folder, inputs):
    """`script` sets `results` and `description` from `inputs`, where it cannot import rangetriton."""
    torch.save(inputs, folder / "inputs.pt")
    lines = [
        "import sys, torch",
        "sys.modules['rangetriton'] = None",
        "inputs = torch.load('inputs.pt')",
        script,
        "torch.save((results, description), 'results.pt')",
    ]
    subprocess.run([sys.executable, "-c", "\n".join(lines)], cwd=folder, check=True)
    results, description = torch.load(folder / "results.pt")
    return results, json.loads(description)
