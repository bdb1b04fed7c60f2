"""Sizes above which a file is rejected before it can exhaust memory. The docs list them."""

MAX_COLUMNS = 20_000
MAX_LINE_CHARACTERS = 10_000_000
MAX_WORKBOOK_BYTES = 200_000_000
# Of a table that is held in memory: 2 GB as float32.
MAX_CELLS = 500_000_000
# Of piped or decompressed input that is copied to a temporary file: 20 bytes for each such cell.
MAX_SPOOLED_BYTES = 10_000_000_000
