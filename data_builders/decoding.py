"""Decode a file's bytes to text, without holding the whole file in memory."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from data_builders import limits
from envs.core.errors import UserError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "cp1250", "cp1251", "gb18030")
_BLOCK, _CONTEXT = 2**20, 1000
_MAX_UNPACKING = 500
"""A gzip file may unpack to this many times its size. Real tables reach 50."""
_BEYOND_ASCII = re.compile(r"[ -~]{0,60}[^\0-\x7f][^\r\n]{0,100}")
_ENCODING_ADVICE = "Save the file as UTF-8, or name its encoding with --encoding"


def refuse_larger(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(f"{path} holds more than {limit / 2**30:g} GB, the limit for its kind. Split it.")


def _opened(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _blocks(path: Path, limit: int) -> Iterator[bytes]:
    """Yield the file in blocks of whole lines."""
    try:
        refuse_larger(path, stored := path.stat().st_size, limit)
        with _opened(path) as stream:
            while block := stream.read(_BLOCK) + stream.readline(4 * limits.LINE_CHARACTERS):
                refuse_larger(path, stream.tell(), limit)
                if stream.tell() > max(_MAX_UNPACKING * stored, 64 * _BLOCK):
                    raise UserError(f"{path} unpacks to over {_MAX_UNPACKING} times its size. Unpack it yourself.")
                yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a readable gzip file: {error}") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _first_beyond_ascii(path: Path, limit: int) -> bytes:
    """Return the bytes from shortly before the first that is not ASCII. Earlier ones read alike in any encoding."""
    sample = b""
    for block in _blocks(path, limit):
        if not sample and not block.isascii():
            start = next(re.finditer(rb"[\x80-\xff]", block)).start()
            sample = block[max(0, start - _CONTEXT) :]
    return sample


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None, limit: int | None = None) -> None:
        """Detect the encoding with chardet unless one is given, and print a note if it is not a Unicode one."""
        import chardet

        sample = _first_beyond_ascii(path, limit or limits.FILE_BYTES)
        found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
        self.path, self._encoding = path, encoding or found["encoding"] or "utf-8"
        if not encoding and not self._encoding.startswith("utf"):
            passages = _BEYOND_ASCII.findall(sample[: 2**16].decode(self._encoding, "ignore"))
            shown = "".join(f"\n      {each!r}" for each in list(dict.fromkeys(passages))[:3])
            print(
                f"Note: {path} is not UTF-8, and is read as {self._encoding}:{shown}\n"
                f"      If that looks wrong: {_ENCODING_ADVICE}.",
                file=sys.stderr,
            )

    def lines(self, longest: int = limits.LINE_CHARACTERS) -> Iterator[str]:
        number = 1
        try:
            # Bytes that do not decode become lone surrogates, on which `encode` fails, so that their line is known.
            with io.TextIOWrapper(_opened(self.path), self._encoding, "surrogateescape", newline="") as stream:
                for number, line in enumerate(iter(lambda: stream.readline(longest + 1), ""), 1):
                    if len(line) > longest:
                        raise UserError(f"{self.path}, line {number} has over {longest:,} characters.")
                    if b"\0" in line.encode():
                        raise UnicodeError
                    yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            raise UserError(
                f"{self.path}, line {number} is not text in {self._encoding}. {_ENCODING_ADVICE}."
            ) from error


def read_text(path: Path, encoding: str | None = None) -> str:
    return "".join(TextFile(path, encoding, limits.DOCUMENT_BYTES).lines(sys.maxsize - 1))
