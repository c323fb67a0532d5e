"""The limits of what is read. They lie far above real use, and docs/data.md states them."""

FILE_BYTES = 16 * 2**30
"""Of a table that is read a row at a time, after unpacking."""
DOCUMENT_BYTES = 2**30
"""Of a file that is read whole: a JSON document, a workbook after unpacking, an image."""
LINE_CHARACTERS = 2**26
CELL_CHARACTERS = 10**6
COLUMNS = 20_000
NESTING = 64
PIXELS = 10**8
