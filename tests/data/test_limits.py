"""Small files that expand enormously are refused before they are expanded."""

import gzip
import io
import re
import struct
import tarfile
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from dpzv.config import build_config
from dpzv.data import limits
from dpzv.data.images import grey
from dpzv.data.tables import read_table
from dpzv.errors import InputError
from dpzv.vertical import datasets


def refused(unit):
    return pytest.raises(InputError, match=f"expands to over [0-9,]+ {unit}, which is the limit")


@pytest.fixture
def shrink(monkeypatch):
    """Lowers a limit where reaching the real one would take seconds."""

    def lower(name, free):
        limit = getattr(limits, name)
        monkeypatch.setattr(limits, name, limit._replace(free=free))

    return lower


def test_a_limit_grows_with_the_file():
    limit = limits.ExpansionLimit("rows", 100, 2)
    for most, file_bytes in (100, 10), (2000, 1000):
        limit.check(most, file_bytes, "", "")
        with refused("rows"):
            limit.check(most + 1, file_bytes, "", "")


@pytest.mark.parametrize(
    ("line", "unit"),
    [
        (b"1,1\n", "rows"),
        (b"\r", "rows"),
        (b"," * 999 + b"\n", "cells"),
        (b"x" * 999 + b"\n", "bytes"),
    ],
    ids=["short rows", "blank rows", "empty cells", "long rows"],
)
def test_gzip(tmp_path, shrink, line, unit):
    shrink("BYTES", 60_000_000)
    shrink("CELLS", 50_000_000)
    path = tmp_path / "table.csv.gz"
    path.write_bytes(gzip.compress(b"id,v\n") + gzip.compress(line * (10**6 // len(line))) * 99)
    with refused(unit):
        read_table("bank", path, "id")


def repeated(value, rows, kind=None):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, "int32"), pa.array([value], kind))


@pytest.mark.parametrize("store_schema", [True, False])
def test_parquet_of_one_long_text(tmp_path, store_schema):
    table = pa.table({"id": np.arange(100_000), "v": repeated("x" * 99_000, 100_000)})
    pq.write_table(table, tmp_path / "t", compression="zstd", store_schema=store_schema)
    with refused("bytes of values"):
        read_table("bank", tmp_path / "t", "id")


def test_parquet_of_shared_prefixes(tmp_path, shrink):
    shrink("VALUE_BYTES", 1_000_000)
    table = pa.table({"id": ["x" * 20_000] * 1000})
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    pq.write_table(table, tmp_path / "t", compression="zstd", **options)
    with refused("bytes of values"):
        read_table("bank", tmp_path / "t", "id")


@pytest.mark.parametrize(("rows", "columns", "unit"), [(6, 1, "rows"), (1, 130, "bytes of values")])
def test_parquet_of_empty_cells(tmp_path, rows, columns, unit):
    empty = pa.nulls(rows * 10**6, pa.float64())
    pq.write_table(pa.table({f"c{at}": empty for at in range(columns)}), tmp_path / "t")
    with refused(unit):
        read_table("bank", tmp_path / "t", None)


FAR = b'<row><c r="XFD1"/></row>'
SHARED = b'<row><c t="s"><v>0</v></c></row>'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "count", "unit"),
    [
        (FAR, 10**6, "XML tags"),
        (FAR, 10**5, "cells"),
        (b" " * 10**6, 101, "bytes"),
        (SHARED, 10**4, "characters"),
    ],
    ids=["many rows", "far cells", "spaces", "one long text"],
)
def test_xlsx(tmp_path, shrink, row, count, unit):
    shrink("WORKBOOK_CELLS", 10**6)
    book, plain = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["id"])
    book.save(plain)
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    with (
        zipfile.ZipFile(plain) as old,
        zipfile.ZipFile(tmp_path / "t", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        new.writestr("s.xml", f'<sst xmlns="{namespace}"><si><t>{"x" * 30_000}</t></si></sst>')
        for name in old.namelist():
            content = old.read(name).replace(b"</sheetData>", row * count + b"</sheetData>")
            content = re.sub(rb"<Override[^>]*sharedStrings[^>]*>", b"", content)
            strings = f'<Override PartName="/s.xml" ContentType="{kind}"/></Types>'
            new.writestr(name, content.replace(b"</Types>", strings.encode()))
    with refused(unit):
        read_table("bank", tmp_path / "t", None)


def read_images(root):
    config = build_config({"data": {"dataset": "images", "side": 8, "clients": 1, "root": root}})
    return datasets.read_pixels(config, "client1")


@pytest.mark.parametrize("side", [8000, 10_000])
def test_an_image_of_one_colour(tmp_path, side):
    (tmp_path / "a").mkdir()
    Image.new("1", (side, side)).save(tmp_path / "a" / "blank.png")
    with refused("pixels"):
        read_images(tmp_path)


def test_a_zip_of_padded_images(tmp_path, shrink):
    shrink("BYTES", 2_000_000)
    image = io.BytesIO()
    Image.new("1", (8, 8)).save(image, "PNG")
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(9):
            archive.writestr(f"a/{number}.png", image.getvalue() + bytes(10**6))
    with refused("bytes"):
        read_images(tmp_path)


@pytest.mark.parametrize(("size", "count", "unit"), [(2**32, 1, "bytes"), (0, 25_000, "entries")])
def test_a_tar_of_other_files(tmp_path, size, count, unit):
    entry = tarfile.TarInfo("notes.txt")
    entry.size = size
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(entry.tobuf() * count))
    with refused(unit):
        read_images(tmp_path)


def test_idx(tmp_path):
    header = struct.pack(">4I", 0x803, 10**6, 28, 28)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(header))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">2I", 0x801, 4 * 10**8))
    )
    with refused("bytes"):
        grey.read_pixels("mnist", tmp_path, range(784))
    with refused("rows"):
        grey.read_labels("mnist", tmp_path)
