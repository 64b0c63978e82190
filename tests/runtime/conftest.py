import pytest
import torch

import rangetriton as rt
from tests.models import SmallResNet


@pytest.fixture(params=["eager", "kernels"])
def device(request, monkeypatch):
    """Where the engine runs. The kernels run without Inductor here; test_programs.py adds it."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if request.param == "eager":
        yield torch.device("cpu")
    else:
        with torch.compiler.set_stance("force_eager"):
            yield request.getfixturevalue("kernel_device")


@pytest.fixture
def engine(request, device):
    return rt.protect if request.node.callspec.params["device"] == "eager" else rt.compile


@pytest.fixture
def network(device):
    """A model, a batch and its bounds."""
    model, x = SmallResNet().to(device), torch.randn(3, 3, 16, 16, device=device)
    with torch.no_grad():
        yield model, x, rt.calibrate(model, x)
