import torch
from hypothesis import given
from hypothesis import strategies as st

from rangetriton.axes import Axes, from_maps, sample_channel, sample_shape, to_maps


@given(st.permutations(range(4)), st.sampled_from(["", "outer", "inner"]), st.booleans())
def test_maps_group_a_samples_values_and_turn_back(order, fold, has_channel):
    sample, channel = order[:2]
    owner = {"": [0, 1], "outer": [0, 0, 0, 1, 1, 1], "inner": [0, 1, 0, 1, 0, 1]}[fold]
    shape = [4, 4, 4, 4]
    shape[sample], shape[channel] = len(owner), 5
    x = torch.rand(shape) + torch.tensor(owner).reshape([-1 if axis == sample else 1 for axis in range(4)])
    axes = Axes(sample, channel if has_channel else None, fold)
    maps = to_maps(x, axes, 2)
    assert maps.shape[:2] == (2, 5 if has_channel else 1)
    assert maps[0].max() < 1 <= maps[1].min()
    assert torch.equal(from_maps(maps, axes), x)
    if has_channel:
        assert sample_shape(tuple(shape), axes, 2)[sample_channel(axes)] == 5
