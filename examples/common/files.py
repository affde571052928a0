"""From a file to its text. pandas unpacks it, and charset-normalizer decodes it."""

import sys
from pathlib import Path

import charset_normalizer
from pandas.io.common import get_handle  # type: ignore[import-not-found]

from common import DataError

# Spreadsheets save these, and the Latin-1 of MovieLens 100K and 1M is a part of Windows-1252.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_bytes(path: Path) -> bytes:
    """The content, unpacked if the name ends as that of a compressed file does."""
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as opened:
            return opened.handle.read()
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # Each kind of compression has its own exceptions.
        raise DataError(f"Cannot read {path}: {error}. Give the path of a whole file.") from error


def decode(path: Path, content: bytes) -> str:
    """The text, with plain newlines and no byte-order mark."""
    text, encoding = content.decode(errors="replace"), "utf_8"
    if "\0" in text or text.encode() != content:  # A guess could get even valid UTF-8 wrong.
        match = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=1).best()
        text, encoding = ("\0", "") if match is None else (str(match), match.encoding)
    if "\0" in text:
        raise DataError(
            f"{path} is not text. Save it as CSV in UTF-8 if it is a workbook, and end its name"
            " with .gz, .bz2, .xz or .zip if it is compressed."
        )
    if encoding == "cp1252":
        print(f"{path} is not UTF-8, so it is read as Windows-1252.", file=sys.stderr)
    # Some DOS programs end a file with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
