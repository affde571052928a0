"""Finds the shared libraries that the build has made."""

import importlib.metadata
import sys
from pathlib import Path


def find(file_name: str) -> Path | None:
    beside = [Path(folder, file_name) for folder in sys.modules["jembed.cpu_kernels"].__path__]
    # An editable install, or a run from a checkout's root, has the sources in another place.
    installed = [
        Path(str(distribution.locate_file(f"jembed/cpu_kernels/{file_name}")))
        for distribution in importlib.metadata.distributions(name="jembed")
    ]
    return next((path for path in beside + installed if path.exists()), None)
