"""Reads from a compiled program how many bytes one device's collectives hold."""

import math
import re
from typing import Any

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%?[\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_TIMES = {
    "all-gather": 1,
    "all-reduce": 2,
    "all-to-all": 1,
    "collective-permute": 1,
    "reduce-scatter": 1,
}


def _bytes_in(types: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in _ARRAY.findall(types)
    )


def collective_bytes(compiled: Any, in_loops: bool = False) -> int:
    """Each counts as the larger of its input and its output, and an all-reduce twice.

    Those in loops count once with `in_loops`. In a plain step, they are the further rounds that
    only skewed ids need.
    """
    text = compiled.as_text()
    instructions = _INSTRUCTION.findall(text if in_loops else text.partition("\nENTRY ")[2])
    sizes = {name: _bytes_in(result) for name, result, *_ in instructions}
    return sum(
        _TIMES[kind] * max(sizes[name], sum(sizes[n] for n in re.findall(r"%[\w.-]+", operands)))
        for name, _, kind, operands in instructions
        if kind in _TIMES
    )
