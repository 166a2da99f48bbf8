"""From a file's bytes to its text, within the limits on size."""

import codecs
import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import charset_normalizer

from dpzv.data import limits
from dpzv.data.limits import MAX_LINE_CHARS
from dpzv.data.tables.grid import Source
from dpzv.text import quote

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # in order of preference
# Windows saves supersets of the national standards, so these read more than "shift_jis" or "gbk".
_EXAMPLES = (
    '"cp932" (Japanese), "gb18030" or "cp950" (Chinese), "cp949" (Korean) or "cp1251" (Cyrillic)'
)
_BLOCK = 1 << 20
_HEAD = 4096
# Up to a multiple of four bytes at which a character ends in each of the encodings, or else all.
_CHARACTER_END = re.compile(rb"(?:....)*?..[^\xd8-\xdb][\0-\x7f]|.*", re.DOTALL)
_CONTROL = re.compile("[\x01-\x08\x0e-\x19]")
_FOREIGN_WORD = re.compile(r"[A-Za-z]{0,10}[^\0-\x7f][^\0-@|]{0,20}")


def open_text(source: Source, path: Path, stated: str | None) -> IO[str]:
    """Open the file, gzipped or not, as text with "\\n" line ends, once all of it decodes."""
    try:
        if _is_gzipped(path):
            _check_expansion(source, path)
        sample = _sample(path)
        encoding = _encoding(source, sample, stated)
        head = sample[:_HEAD].decode(encoding, "replace")
        if len(_CONTROL.findall(head)) > len(head) / 50 and stated is None:
            raise source.error(
                "this is not a table in a known format. Use CSV, TSV, Parquet or xlsx."
            )
        _check_text(source, path, encoding)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise source.error("the gzip file is damaged or cut short. Copy it again.") from error
    return io.TextIOWrapper(_open_bytes(path), encoding=encoding, newline=None)


def _is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def _open_bytes(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if _is_gzipped(path) else path.open("rb")


def _blocks(path: Path) -> Iterator[bytes]:
    with _open_bytes(path) as file:
        while block := file.read(_BLOCK):
            yield block


def _line_ends(block: bytes) -> int:
    return max(block.count(b"\n"), block.count(b"\r"))


def _check_expansion(source: Source, path: Path) -> None:
    file = path.stat().st_size, source.place(), "If it is a real table, decompress it first."
    size = rows = cells = 0
    for block in _blocks(path):
        limits.BYTES.check(size := size + len(block), *file)
        limits.ROWS.check(rows := rows + _line_ends(block), *file)
        cells += len(block) - len(block.translate(None, b",;\t|\n"))
        limits.CELLS.check(cells, *file)


def _sample(path: Path) -> bytes:
    """The first block that is not plain ASCII, or else the last, up to the end of a character."""
    blocks, block = _blocks(path), b""
    for block in blocks:
        if not block.isascii() or b"\0" in block[:4]:
            end = _CHARACTER_END.match(next(blocks, b""))
            return block + (end[0] if end else b"")
    return block


def _encoding(source: Source, sample: bytes, stated: str | None) -> str:
    """A byte-order mark decides, then `stated`, then the first encoding that fits the sample."""
    if stated is not None:
        _require_known(source, stated)
    # The library scores text as prose, which would turn down or misread tables of numbers.
    fitting = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    found = min(fitting, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    name = found.encoding.replace("_", "-") if found else "utf-8"
    if found and found.bom:
        return name.replace("utf-8", "utf-8-sig")
    if known := stated or _unmarked_utf16(sample[:_HEAD]):
        if stated and found and name == "utf-8" and sample.decode(stated, "replace") != str(found):
            source.notify(
                f"the text looks like UTF-8, but is read as {source.key('encoding')} = "
                f"{quote(stated)}. If it is UTF-8, leave that key out or save the file to match."
            )
        return known
    if name == "cp1252" and (word := _FOREIGN_WORD.search(str(found))):
        source.notify(
            f"the text is not UTF-8, and is read as Windows-1252, which gives {quote(word[0])}."
            + source.advice("encoding", f" If that is wrong, set {{}}, such as {_EXAMPLES}.")
        )
    return name


def _require_known(source: Source, encoding: str) -> None:
    try:
        "a".encode(encoding).decode(encoding, "replace")
    except (LookupError, ValueError) as error:
        raise source.error(
            f"{source.key('encoding')} is {quote(encoding)}, which is not known. "
            f'Use a name such as "utf-8", {_EXAMPLES}.'
        ) from error


def _unmarked_utf16(head: bytes) -> str | None:
    """Every second byte of digits and separators is zero. The library takes 8-bit text for it."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 5 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _check_text(source: Source, path: Path, encoding: str) -> None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line, unbroken = 1, 0
    try:
        for block in _blocks(path):
            text = decoder.decode(block)
            end = max(text.rfind("\n"), text.rfind("\r"))
            unbroken = unbroken + len(text) if end < 0 else len(text) - end - 1
            if unbroken > MAX_LINE_CHARS:
                raise source.error(
                    f"the line is longer than the limit of {MAX_LINE_CHARS:,} characters. "
                    "Check that the file is a table with one row a line.",
                    line,
                )
            line += _line_ends(block)
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += _line_ends(error.object[: error.start])
        raise source.error(
            f"the text is not valid {encoding}. Save the file as UTF-8"
            f"{source.advice('encoding', f', or set {{}}, such as {_EXAMPLES}')}.",
            line,
        ) from error
