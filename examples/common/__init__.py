"""What the examples share: reading data, holding rows out, and measuring."""

import io
import sys
from importlib.util import find_spec


class DataError(SystemExit):
    """Input that cannot be used. If it is not caught, Python prints the message alone."""


def require(package: str) -> None:
    if find_spec(package) is None:
        raise SystemExit(
            f"The examples need {package}, which is not installed. In the repository's root, run:\n"
            '    pip install ".[examples]"'
        )


require("pandas")
require("charset_normalizer")

# A film's title may have letters that the terminal's encoding lacks.
if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(errors="replace")
