"""Keeps a damaged page of a mapped export out of every answer.

One pass checks the whole file, on a thread. Until it is through, the programs tell the host which
rows and keys they read, and those pages are checked before the answer is given.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jembed._core._deferred import OPERATIONS
from jembed._core._host_reports import report_if
from jembed._core._values import physical
from jembed._serving._stacks import Span, spans_of
from jembed._tables._key_index import buckets_of
from jembed.storage._row_file import MappedRowFile


class PageChecks:
    def __init__(self, file: MappedRowFile, entries: Sequence[Mapping[str, Any]]) -> None:
        self._file, self._spans = file, [spans_of(entry) for entry in entries]
        self._read_whole = [
            span for entry in entries if entry["use"] != "lookup" for span in spans_of(entry)
        ]

    def checks_before_any_request(self) -> Iterator[None]:
        """Of the tables that a request reads whole, as `top_k` does."""
        for span in self._read_whole:
            yield from self._file.checks_of(span.start, span.size)

    def run(self, types: Sequence[Sequence[Any]], name: str, arguments: dict[str, Any]) -> Any:
        """Traces an operation with its checks. `types` are those of each stack's arrays."""
        calls: list[tuple[Any, Any, Any]] = []
        if name == "pool":
            calls = [(self._check_rows, *arguments["operands"][:2])]
        elif name == "gather_each":
            calls = [(self._check_rows, *pair) for pair in zip(*arguments["operands"], strict=True)]
        elif name == "find_keys":
            calls = [(self._check_keys, arguments["entries"], arguments["halves"])]
        zero: Any = 0
        for check, table, ids in calls:
            # An operand is known by its type. At worst, a twin's pages are checked too.
            place, array = int(check == self._check_keys), physical(table)
            stacks = [
                spans
                for spans, own in zip(self._spans, types, strict=True)
                if len(own) > place
                and (own[place].shape, own[place].dtype) == (array.shape, array.dtype)
            ]
            if stacks:
                zero += report_if(
                    jnp.asarray(True), functools.partial(check, stacks), ids, fails=False
                )
        results = OPERATIONS[name](**arguments)
        if isinstance(zero, int):
            return results
        return jax.tree.map(
            lambda x: jax.lax.select(zero == 0, x, jax.lax.full_like(x, 0)), results
        )

    def _check_rows(self, stacks: list[list[Span]], ids: np.ndarray) -> None:
        for rows, *_ in stacks:
            self._check(rows, np.asarray(ids).reshape(-1))

    def _check_keys(self, stacks: list[list[Span]], halves: np.ndarray) -> None:
        for _, entries, starts in stacks:
            buckets = buckets_of(np.asarray(halves), entries.kind.shape[0])
            self._check(starts, bounds := np.stack([buckets, buckets + 1]))
            first, end = self._file.array(starts.start, starts.size).view(np.int32)[bounds]
            for step in range(int((end - first).max(initial=0))):
                if self._file.is_damaged:
                    return
                self._check(entries, (first + step)[first + step < end])

    def _check(self, span: Span, rows: np.ndarray) -> None:
        row_bytes = int(np.prod(span.kind.shape[1:])) * span.kind.dtype.itemsize
        rows = rows[(rows >= 0) & (rows < span.size // row_bytes)].astype(np.int64)
        self._file.check_items(span.start + rows * row_bytes, row_bytes)
