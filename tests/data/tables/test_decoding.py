import pytest

from dpzv.data.tables import (
    decoding,
)
from dpzv.errors import InputError


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp932", "①東京"), ("gb18030", "男"), ("cp950", "臺北"), ("cp949", "똠"), ("cp1251", "Омск")],
)
def test_another_encoding_gets_a_message_that_offers_it(load, encoding, word):
    content = f"id,a\n1,{word}\n".encode(encoding)
    try:
        (message,) = load(content).notices
    except InputError as error:
        message = str(error)
    assert f'"{encoding}"' in message
    table = load(content, encoding=encoding)
    assert (table.texts("a"), table.notices) == ([word], [])


def test_utf8_under_another_stated_encoding_is_told(load):
    (notice,) = load("id,a\n1,北京\n", encoding="gbk").notices
    assert "looks like UTF-8" in notice
    assert load("id,a\n1,x\n", encoding="gbk").notices == []
    assert load("id,a\n1,北京\n".encode("utf-8-sig"), encoding="gbk").texts("a") == ["北京"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("shift", range(4))
def test_a_long_file_decodes_wherever_its_blocks_end(load, monkeypatch, encoding, shift):
    monkeypatch.setattr(decoding, "_BLOCK", 64)
    word = "é€" if encoding == "cp1252" else "é€😀"
    cells = ["x" * (100 + shift), *[word] * 30]
    text = "id,a\n" + "".join(f"{row},{cell}\n" for row, cell in enumerate(cells))
    assert load(text.encode(encoding)).texts("a") == cells
