import argparse
import os

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from rangetriton.errors import RangetritonError
from rangetriton.loading.checkpoints import load_weights, read_checkpoint, with_checkpoint


def build(num_classes=5):
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, num_classes))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "args": argparse.Namespace(lr=1), "model": prefixed("module.", state)},
        lambda state: {"state_dict": prefixed("model._orig_mod.", state)},
    ],
)
@pytest.mark.parametrize("classes", [5, 3])
def test_wrappers_and_other_class_counts_load(tmp_path, wrap, classes):
    trained, path = build(classes), tmp_path / "last.pth"
    torch.save(wrap(trained.state_dict()), path)
    loaded = with_checkpoint(build, read_checkpoint(path), path)
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_safetensors_with_tied_weights(tmp_path):
    trained, fresh, path = build(), build(), tmp_path / "tied.safetensors"
    for model in (trained, fresh):
        model[1].weight = model[0].weight
    save_model(trained, path)
    load_weights(fresh, read_checkpoint(path), path)
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_pickled_object_is_never_executed(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": MakesFolder()}, tmp_path / "object.pth")
    with pytest.raises(RangetritonError, match="never loaded"):
        read_checkpoint(tmp_path / "object.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (build()[:2].state_dict(), "lacks '2.weight'"),
        ({**build().state_dict(), "extra": torch.ones(1)}, "has no 'extra'"),
        ({**build().state_dict(), "0.weight": torch.ones(4, 9)}, r"'0.weight' has shape \(4, 9\)"),
        ({"epoch": 3}, "no state dict"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_explained(tmp_path, state, message):
    torch.save(state, path := tmp_path / "other.pth")
    with pytest.raises(RangetritonError, match=message):
        with_checkpoint(build, read_checkpoint(path), path)


@pytest.mark.parametrize("name", ["empty.pth", "empty.safetensors"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(RangetritonError, match=name):
        read_checkpoint(tmp_path / name)
