"""From a file's bytes to its text, without holding all of it."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from data_builders import limits
from envs.core.errors import UserError

_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_BLOCK = 2**20
_NOT_WESTERN = re.compile(rb"[\0\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}")
_ASCII = bytes(range(128))
_MAX_UNPACKING = 500
"""Times its packed size. Real tables reach 50."""


def refuse_larger(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(f"{path} holds more than {limit / 2**30:g} GB, the limit for its kind. Split it.")


def _opened(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _blocks(path: Path, limit: int) -> Iterator[bytes]:
    try:
        refuse_larger(path, stored := path.stat().st_size, limit)
        with _opened(path) as stream:
            while block := stream.read(_BLOCK):
                refuse_larger(path, stream.tell(), limit)
                if stream.tell() > max(_MAX_UNPACKING * stored, 64 * _BLOCK):
                    raise UserError(f"{path} unpacks to over {_MAX_UNPACKING} times its size. Unpack it yourself.")
                yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a readable gzip file: {error}") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _encoding(path: Path, limit: int) -> str:
    start = next(_blocks(path, limit), b"")
    name = next((name for bom, name in _BOMS.items() if start.startswith(bom)), "utf-8-sig")
    decoder, line = codecs.getincrementaldecoder(name)(), 1
    try:
        for block in _blocks(path, limit):
            text = decoder.decode(block)
            if "\0" in text:
                raise UserError(f"{path} is not a text file, or is UTF-16 without a byte order mark. Save it as UTF-8.")
            line += text.count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        if _is_western(path, limit):
            return "cp1252"
        line += error.object.count(b"\n", 0, error.start)
        raise UserError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
    return name


def _is_western(path: Path, limit: int) -> bool:
    """Windows' Western code page is safe to assume only where its odd bytes stand alone among ASCII text."""
    odd = size = 0
    for block in _blocks(path, limit):
        if _NOT_WESTERN.search(block):
            return False
        odd, size = odd + len(block.translate(None, _ASCII)), size + len(block)
    return odd < 0.1 * size


class TextFile:
    def __init__(self, path: Path, limit: int | None = None) -> None:
        self.path, self._encoding = path, _encoding(path, limit or limits.FILE_BYTES)

    def _open(self) -> IO[str]:
        return io.TextIOWrapper(_opened(self.path), self._encoding, newline="")

    def whole(self) -> str:
        with self._open() as stream:
            return stream.read()

    def lines(self) -> Iterator[str]:
        with self._open() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(limits.LINE_CHARACTERS + 1), ""), 1):
                if len(line) > limits.LINE_CHARACTERS:
                    raise UserError(f"{self.path}, line {number} has over {limits.LINE_CHARACTERS:,} characters.")
                yield line


def read_text(path: Path) -> str:
    return TextFile(path, limits.DOCUMENT_BYTES).whole()
