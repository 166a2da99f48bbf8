import os

import pytest
import torch

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture
def federation(tmp_path):
    """The config of a small federation, beside its three CSV files."""
    from federations import write_federation

    return write_federation(tmp_path / "files")
