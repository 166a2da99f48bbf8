"""How far a compressed file may expand. `docs/files.md` states the same figures.

Each limit grows with the file, so a real data set of any size passes. What is refused is a small
file that would fill the memory or take hours.
"""

from typing import NamedTuple

from dpzv.errors import InputError


class Limit(NamedTuple):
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


BYTES = Limit("bytes", 500_000_000, 200)
ROWS = Limit("rows", 5_000_000, 2)
CELLS = Limit("cells", 50_000_000, 100)
VALUE_BYTES = Limit("bytes of values", 1_000_000_000, 1000)
# A workbook costs far more time and memory for each byte and cell than other tables do.
WORKBOOK_BYTES = Limit("bytes", 100_000_000, 200)
WORKBOOK_TAGS = Limit("XML tags", 2_000_000, 20)
WORKBOOK_CELLS = Limit("cells", 20_000_000, 50)
WORKBOOK_TEXT = Limit("characters", 200_000_000, 1000)
PIXELS = Limit("pixels", 50_000_000, 200)
ARCHIVE_ENTRIES = Limit("entries", 20_000, 0.1)
