"""The command line."""

import argparse
from collections.abc import Callable
from pathlib import Path


def parse_options(
    description: str, *, data: str, epochs: int, add_more: Callable | None = None
) -> argparse.Namespace:
    """`data` says what --data takes, and `epochs` is the default of --epochs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, help=f"{data} (default: the MovieLens ratings in rdatasets)"
    )
    parser.add_argument(
        "--epochs", type=int, default=epochs, help="passes over the data (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of all that is random (default: 0)")
    parser.add_argument(
        "--validate",
        action="store_true",
        help="set the test rows aside and measure on the rows before them, to choose settings",
    )
    parser.add_argument("--json", action="store_true", help="end with the figures as one JSON line")
    if add_more:
        add_more(parser)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error(f"--epochs is {options.epochs}, but must be 1 or more.")
    if not 0 <= options.seed < 2**32:
        parser.error(f"--seed is {options.seed}, but must be from 0 to {2**32 - 1}.")
    return options
