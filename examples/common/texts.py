"""Text for a language model, as bytes, with whole files held out."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from common import DataError
from common.files import decode, read_bytes

_PARTS = 10
_LITTER = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")


def load_text(path: Path | None, validate: bool, least: int) -> tuple[np.ndarray, np.ndarray]:
    """The bytes to train on, and those to measure on. Each has at least `least`."""
    # A file's part follows from its text alone, and a copy of it cannot leak into another part.
    texts = sorted(set(_texts(path)) - {b""}, key=lambda text: hashlib.sha256(text).digest())
    if len(texts) >= _PARTS:
        parts = [texts[first::_PARTS] for first in range(_PARTS)]
    else:
        parts = [
            [text[len(text) * n // _PARTS : len(text) * (n + 1) // _PARTS] for text in texts]
            for n in range(_PARTS)
        ]
    *train, validation, test = (b"".join(b"\0" + text for text in part) for part in parts)
    chosen = b"".join(train), validation if validate else test
    if min(map(len, chosen)) < least:
        raise DataError(
            f"{path or 'The standard library'} has {sum(map(len, texts)):,} bytes of text, which"
            f" leaves fewer than {least} to train on or to hold out. Give --data more text."
        )
    return np.frombuffer(chosen[0], np.uint8), np.frombuffer(chosen[1], np.uint8)


def _texts(path: Path | None) -> Iterator[bytes]:
    if path is None:
        modules = Path(sysconfig.get_path("stdlib")).glob("*.py")
        # That one describes the machine on which Python was built.
        files = [file for file in modules if not file.name.startswith("_sysconfigdata")]
    else:
        files = list(_files_under(path)) if path.is_dir() else [path]
    for file in files:
        content = read_bytes(file)
        try:
            yield decode(file, content).encode()
        except DataError:
            if file == path:
                raise DataError(
                    f"{path} is not text. Save it as plain text in UTF-8, or end its name with .gz,"
                    " .bz2, .xz or .zip if it is compressed."
                ) from None
            print(f"{file} is not text, so it is left out.", file=sys.stderr)


def _files_under(folder: Path) -> Iterator[Path]:
    def stop(error: OSError) -> None:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.")

    def wanted(names: list[str]) -> list[str]:
        return sorted(name for name in names if name[0] != "." and name not in _LITTER)

    for parent, folders, names in os.walk(folder, onerror=stop, followlinks=True):
        folders[:] = wanted(folders)
        yield from (Path(parent, name) for name in wanted(names))
