import pytest
import torch
from torch import nn

import rangetriton as rt
from tests.models import lambda_module

FOLDS = {
    "sequence first": (lambda x: x.transpose(0, 1), lambda y: y.transpose(0, 1)),
    "windows": (lambda x: x.reshape(-1, 2, 4), lambda y: y.reshape(-1, 6, 4)),
    "tokens then samples": (
        lambda x: x.transpose(0, 1).reshape(-1, 4),
        lambda y: y.reshape(6, -1, 4).transpose(0, 1),
    ),
}


def folded(fold, unfold):
    return lambda_module(lambda self, x: unfold(self.fc(fold(x)).relu()), fc=nn.Linear(4, 4))


@pytest.mark.parametrize("engine", [rt.protect, rt.compile])
@pytest.mark.parametrize("name", FOLDS)
def test_only_the_faulty_sample_is_flagged_and_repaired(kernel_device, engine, name):
    model, x = folded(*FOLDS[name]).to(kernel_device), torch.randn(3, 6, 4, device=kernel_device)
    protected = engine(model, rt.calibrate(model, x), "fmap_rescale")
    x[1, 4] = 1e6 * model.fc.weight[0].detach()
    with torch.compiler.set_stance("force_eager"):
        result, status = protected.checked(x)
    assert status.out_of_bounds.tolist() == [False, True, False]
    torch.testing.assert_close(result[::2], model(x)[::2])
    assert result[1, 4, 0].item() == pytest.approx(protected.bounds["relu"][1])


@pytest.mark.parametrize("engine", [rt.protect, rt.compile])
def test_an_untraceable_sample_axis_flags_the_whole_batch(kernel_device, engine):
    model = folded(lambda x: torch.cat([x, x]), lambda y: y).to(kernel_device)
    x = torch.randn(3, 6, 4, device=kernel_device)
    protected = engine(model, rt.calibrate(model, x), "fmap_rescale")
    x[1, 4] = 1e6 * model.fc.weight[0].detach()
    with torch.compiler.set_stance("force_eager"):
        result, status = protected.checked(x)
    assert status.out_of_bounds.all()
    assert result[1, 4, 0] == 0
    assert "relu: sample axis unknown" in protected.explain()
