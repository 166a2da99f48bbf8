import os
from pathlib import Path

import pytest

from dpzv.data.tables import Dialect, read_table


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Read text or bytes as party "bank"'s file, with the dialect given as keywords."""
    path = tmp_path_factory.mktemp("tables") / "bank.csv"

    def read(content, id_column="id", **dialect):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table("bank", path, id_column, Dialect(**dialect))

    return read


@pytest.fixture(scope="session")
def column(load):
    """A table whose column "x" has these cells, the first on line 2."""

    def read(cells, delimiter=";", **dialect):
        rows = "".join(f'{row}{delimiter}"{cell}"\n' for row, cell in enumerate(cells))
        return load(f"id{delimiter}x\n{rows}", **dialect)

    return read


@pytest.fixture(scope="session")
def public_file():
    def find(name):
        roots = [Path(__file__).parents[4] / "shared" / "data", os.environ.get("DPZV_DATA")]
        for root in filter(None, roots):
            if (Path(root) / name).exists():
                return Path(root) / name
        pytest.skip(f"{name} is absent: set DPZV_DATA to the folder that holds it")

    return find
