"""The one place where a path that a user gives is checked."""

import os
import re
from pathlib import Path, PurePath
from typing import cast

PathLike = str | os.PathLike

# pathlib has made one slash of a URL's two. A single letter is a drive on Windows.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:[/\\]|.*://", re.IGNORECASE)
_SCHEMES = ("gs:", "s3:", "az:", "abfs:", "hdfs:", "http:", "https:")


def is_remote(path: PathLike) -> bool:
    """Whether it is an `etils.epath.Path` in an object store. pathlib drops one of the slashes."""
    return isinstance(path, PurePath) and "://" in str(path)


def as_folder(path: PathLike) -> Path:
    """A checkpoint's, which may be remote. Such a path has most of pathlib's methods."""
    return cast(Path, path) if is_remote(path) else as_path(path)


def as_path(path: PathLike) -> Path:
    try:
        text = os.fsdecode(path)
    except TypeError:
        text = str(path)  # The remote paths of some libraries refuse to be taken for local ones.
        if not _URL.match(text):
            raise
    if _URL.match(text) or _has_url_within(Path(text)):
        raise ValueError(
            f"{text} is a URL, but jembed needs a local path here. For a checkpoint or a delta,"
            " pass etils.epath.Path(url). Copy other files to or from a local folder."
        )
    return Path(text).expanduser().absolute()


def _has_url_within(path: Path) -> bool:
    """`absolute` and `resolve` put the working directory in front of one."""
    return any(each.name in _SCHEMES and not each.exists() for each in path.parents)
