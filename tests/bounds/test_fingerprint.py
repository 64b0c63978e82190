import pytest
import torch

import rangetriton as rt
from rangetriton.bounds.fingerprint import check, fingerprint


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("scale", [1e-9, 1e-6, 1, 1e6])
def test_it_survives_casts_and_layouts(dtype, scale):
    state = {"random": torch.randn(16, 8, 3, 3) * scale, "constant": torch.full((1000,), 0.3 * scale)}
    cast = {key: x.to(dtype) for key, x in state.items()}
    cast["random"] = cast["random"].contiguous(memory_format=torch.channels_last)
    check(fingerprint(state), fingerprint(cast))
    with pytest.raises(rt.BoundsError, match="'random' has 576 elements"):
        check(fingerprint(state), fingerprint(cast | {"random": cast["random"][:8]}))


@pytest.mark.parametrize("change", [torch.randn_like, torch.neg, lambda x: x * 1.1, lambda x: x.flip(0)])
def test_other_values_are_named(change):
    weight = torch.randn(64, 64)
    with pytest.raises(rt.BoundsError, match="'b' has other values"):
        check(fingerprint({"a": weight, "b": weight}), fingerprint({"a": weight, "b": change(weight)}))
