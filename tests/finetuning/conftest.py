import pytest


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """For `reviews` to keep its models and files in. No test changes them."""
    return tmp_path_factory.mktemp("reviews")


@pytest.fixture(autouse=True)
def _no_flushing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
