"""Sizes past which a file is refused. `docs/tables.md` states the same figures."""

from typing import NamedTuple

from dpzv.errors import InputError

MAX_COLUMNS = 20_000
MAX_CELL_CHARS = 100_000  # below the csv module's own limit, which is global to the process
MAX_LINE_CHARS = 16_000_000
MAX_CATEGORIES = 100_000
MAX_CLASSES = 1_000
MAX_XLSX_BYTES = 1_000_000_000  # decompressed
MAX_SHEET_ROWS = 1_048_576  # Excel's own
HEAD_ROWS = 200  # the header is among these
MAX_IMAGE_BYTES = 2**28


class ExpansionLimit(NamedTuple):
    """How far a compressed file may expand. It grows with the file, so that real data passes."""

    unit: str
    free: int  # what any file may expand to
    per_byte: float  # or so much for each byte of the file, if that is more

    def check(self, count: int, file_bytes: int, place: str, remedy: str) -> None:
        most = max(self.free, int(self.per_byte * file_bytes))
        if count > most:
            raise InputError(
                f"{place}: it expands to over {most:,} {self.unit}, which is the limit for a file "
                f"of {file_bytes:,} bytes. {remedy}"
            )


BYTES = ExpansionLimit("bytes", 500_000_000, 200)
ROWS = ExpansionLimit("rows", 5_000_000, 2)
CELLS = ExpansionLimit("cells", 150_000_000, 100)  # real one-hot tables compress this well
VALUE_BYTES = ExpansionLimit("bytes of values", 1_000_000_000, 1000)
# A workbook costs far more time and memory for each byte and cell than other tables do.
WORKBOOK_BYTES = ExpansionLimit("bytes", 100_000_000, 200)
WORKBOOK_TAGS = ExpansionLimit("XML tags", 2_000_000, 20)
WORKBOOK_CELLS = ExpansionLimit("cells", 20_000_000, 50)
WORKBOOK_TEXT = ExpansionLimit("characters", 200_000_000, 1000)
PIXELS = ExpansionLimit("pixels", 50_000_000, 200)
ARCHIVE_ENTRIES = ExpansionLimit("entries", 20_000, 0.1)
