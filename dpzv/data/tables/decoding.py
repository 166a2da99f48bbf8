"""From a file's bytes to its text: gzip, byte-order marks and encodings."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path
from typing import IO, cast

from dpzv.data.tables.grid import Source
from dpzv.data.tables.limits import GZIP_FREE_BYTES, MAX_GZIP_RATIO, MAX_LINE_CHARS
from dpzv.text import quote

_BLOCK = 1 << 20
_MARKS = (  # UTF-32's mark starts with UTF-16's, so it goes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x19]")


def open_text(source: Source, path: Path, stated: str | None) -> IO[str]:
    """Open the file as text with "\\n" line ends, once all of it is known to decode."""
    try:
        encoding = _encoding(source, path, stated)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise source.error("the gzip file is damaged or cut short. Copy it again.") from error
    return io.TextIOWrapper(_open_bytes(path), encoding=encoding, newline=None)


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if gzipped else path.open("rb")


def _encoding(source: Source, path: Path, stated: str | None) -> str:
    with _open_bytes(path) as file:
        head = file.read(4096)
    if stated is not None:
        try:
            "a".encode(stated)
        except (LookupError, ValueError) as error:
            raise source.error(
                f"{source.key('encoding')} is {quote(stated)}, which is not known. "
                'Use a name such as "utf-8".'
            ) from error
    marked = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    known = marked or stated or _unmarked_utf16(head)
    if known is None and len(_CONTROL.findall(head)) > len(head) / 50:
        raise source.error("this is not a table in a known format. Use CSV, TSV, Parquet or xlsx.")
    failure = _first_failure(source, path, known or "utf-8")
    if failure is None:
        return known or "utf-8"
    line, block = failure
    remedy = "Save the file as UTF-8" + source.advice("encoding", ", or set {}")
    if known:
        raise source.error(f"the text is not valid {known}. {remedy}.", line)
    if not _looks_western(block) or _first_failure(source, path, "cp1252"):
        raise source.error(
            "the text is neither UTF-8 nor Windows-1252 throughout. "
            f'{remedy}, such as "cp1251", "gbk" or "shift_jis".',
            line,
        )
    source.notify(
        "the text is not UTF-8, and is read as Windows-1252."
        + source.advice("encoding", " If that is wrong, set {}.")
    )
    return "cp1252"


def _unmarked_utf16(head: bytes) -> str | None:
    """Digits and separators have a zero as every second byte in UTF-16."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 5 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _looks_western(block: bytes) -> bool:
    """Western accents stand among ASCII letters. Other scripts come in runs of high bytes."""
    high = [len(run) for run in re.findall(rb"[\x80-\xff]+", block)]
    in_runs = sum(length for length in high if length > 2)
    as_utf8 = sum(not char.isascii() for char in block.decode("utf-8", "ignore"))
    return 2 * in_runs < sum(high) and 4 * as_utf8 < sum(high)


def _first_failure(source: Source, path: Path, encoding: str) -> tuple[int, bytes] | None:
    """The line and the block at which decoding fails. Also refuses text of absurd size."""
    decoder = codecs.getincrementaldecoder(encoding)()
    most = max(GZIP_FREE_BYTES, MAX_GZIP_RATIO * path.stat().st_size)
    done = unbroken = 0
    with _open_bytes(path) as file:
        while True:
            block = file.read(_BLOCK)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError as error:
                after = len(getattr(error, "object", block)) - getattr(error, "start", 0)
                return _line_at(path, encoding, done + len(block) - after), block or b"\xff"
            if not block:
                return None
            end = max(text.rfind("\n"), text.rfind("\r"))
            unbroken = unbroken + len(text) if end < 0 else len(text) - end - 1
            if unbroken > MAX_LINE_CHARS:
                raise source.error(
                    f"the line is longer than the limit of {MAX_LINE_CHARS:,} characters. "
                    "Check that the file is a table with one row a line.",
                    _line_at(path, encoding, done),
                )
            done += len(block)
            if done > most:
                raise source.error(
                    f"the file expands to over {MAX_GZIP_RATIO} times its size. "
                    "If it is a real table, decompress it first."
                )


def _line_at(path: Path, encoding: str, offset: int) -> int:
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(encoding)("replace"), translate=True
    )
    line = 1
    with _open_bytes(path) as file:
        while offset > 0 and (block := file.read(min(_BLOCK, offset))):
            offset -= len(block)
            try:
                line += decoder.decode(block, final=offset <= 0).count("\n")
            except UnicodeError:  # "utf-16" refuses text without a mark, whatever the handler
                break
    return line
