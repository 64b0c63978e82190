import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.interpreter import kernel_device  # noqa: F401

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_folder():
    if "RANGETRITON_DATA" not in os.environ:
        pytest.skip("set RANGETRITON_DATA to the folder of real images")
    return Path(os.environ["RANGETRITON_DATA"]).resolve()
