"""The command `python -m jembed`."""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jembed.offload import StoreError
from jembed.storage._inspection import inspect


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m jembed")
    summary = "print what a checkpoint, a delta or a store holds, and change nothing"
    command = parser.add_subparsers(required=True).add_parser(
        "inspect", help=summary, description=summary
    )
    add = command.add_argument
    add("path", help="its folder or one above, or a gs://, s3:// or redis:// URL")
    add("--verify", action="store_true", help="read all of it, and exit with 1 if it is damaged")
    add("--json", action="store_true", help="print a line of JSON for each one")
    options, is_sound = parser.parse_args(arguments), True
    try:
        for facts in inspect(options.path, options.verify):
            is_sound &= "error" not in facts
            print(json.dumps(facts) if options.json else _as_text(facts), flush=True)
    except (OSError, ValueError, ImportError, StoreError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if is_sound else 1


def _as_text(facts: dict[str, Any]) -> str:
    if "extra" in facts:
        facts = facts | {"extra": json.dumps(facts["extra"], ensure_ascii=False)}
    return "\n".join([facts["path"], *_lines({k: v for k, v in facts.items() if k != "path"})])


def _lines(facts: Mapping[str, Any], indent: str = "  ") -> Iterator[str]:
    for name, value in facts.items():
        if isinstance(value, Mapping):
            yield from [f"{indent}{name}:", *_lines(value, indent + "  ")] if value else ()
        elif isinstance(value, bool):
            yield f"{indent}{name}: {'yes' if value else 'no'}"
        elif isinstance(value, int):
            yield f"{indent}{name}: {value:,}"
        elif value and value != "null":
            yield f"{indent}{name}: {', '.join(value) if isinstance(value, list) else value}"


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # JAX would take the memory of a trainer's GPU.
    sys.exit(main())
