import os
from importlib.util import find_spec

import pytest
import torch

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    lacking = {
        "gpu": not torch.cuda.is_available() and "no CUDA device",
        "psi": not find_spec("private_set_intersection") and 'needs the "psi" extra',
        "seal": not find_spec("seal") and "needs seal-python",
    }
    for item in items:
        for marker, reason in lacking.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture
def federation(tmp_path):
    """The config of a small federation, beside its three CSV files."""
    from federations import write_federation

    return write_federation(tmp_path / "files")
