"""Sizes past which a file is refused. `docs/files.md` states the same figures."""

MAX_COLUMNS = 20_000
MAX_CELL_CHARS = 100_000  # below the csv module's own limit, which is global to the process
MAX_LINE_CHARS = 16_000_000
MAX_CATEGORIES = 100_000
MAX_CLASSES = 1_000
MAX_XLSX_BYTES = 1_000_000_000  # decompressed
MAX_SHEET_ROWS = 1_048_576  # Excel's own
HEAD_ROWS = 200  # the header is among these
