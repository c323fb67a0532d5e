"""Limit the size of what is read. The limits lie far above real use, and docs/data.md states them."""

FILE_BYTES = 16 * 2**30
"""A table that is read one row at a time may be this large after unpacking."""
DOCUMENT_BYTES = 2**30
"""A file that is read whole may be this large: a JSON document, a workbook after unpacking, or an image."""
LINE_CHARACTERS = 2**26
CELL_CHARACTERS = 10**6
COLUMNS = 20_000
NESTING = 64
PIXELS = 10**8
