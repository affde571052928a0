"""Keeps a damaged page of a mapped export out of every answer.

One pass checks the whole file, on a thread. Until it is through, the programs tell the host which
rows and keys they read, and those pages are checked before they are read.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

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

    def check_what_is_read_whole(self) -> None:
        """As `top_k` reads a table."""
        self._check_whole(self._read_whole)

    def check_indices(self) -> None:
        """A delta copies them."""
        self._check_whole([span for _, *index in self._spans for span in index])

    def _check_whole(self, spans: Sequence[Span]) -> None:
        for span in spans:
            for _ in self._file.checks_of(span.start, span.size):
                pass

    def run(self, types: Sequence[Sequence[Any]], name: str, arguments: dict[str, Any]) -> Any:
        """Traces an operation after its checks. `types` are those of each stack's arrays."""

        def checked(check: Callable, place: int, table: Any, ids: Array) -> Array:
            # An operand is known by its type. At worst, a twin's pages are checked too.
            kind = physical(table).shape, physical(table).dtype
            stacks = [
                spans
                for spans, own in zip(self._spans, types, strict=True)
                if len(own) > place and (own[place].shape, own[place].dtype) == kind
            ]
            zero = report_if(jnp.bool(stacks != []), partial(check, stacks), ids, fails=True)
            return ids + zero.astype(ids.dtype)

        rows = partial(checked, self._check_rows, 0)
        if name == "pool":
            table, ids, *others = arguments["operands"]
            arguments["operands"] = table, rows(table, ids), *others
        elif name == "gather_each":
            tables, ids = arguments["operands"]
            arguments["operands"] = tables, tuple(map(rows, tables, ids))
        elif name == "find_keys":
            given = arguments["entries"], arguments["halves"]
            arguments["halves"] = checked(self._check_keys, 1, *given)
        return OPERATIONS[name](**arguments)

    def _check_rows(self, stacks: list[list[Span]], ids: np.ndarray) -> None:
        for rows, *_ in stacks:
            self._check(rows, np.asarray(ids).reshape(-1))

    def _check_keys(self, stacks: list[list[Span]], halves: np.ndarray) -> None:
        for _, entries, starts in stacks:
            buckets = buckets_of(np.asarray(halves), entries.kind.shape[0])
            self._check(starts, bounds := np.stack([buckets, buckets + 1]))
            first, end = self._file.array(starts.start, starts.size).view(np.int32)[bounds]
            for step in range(int((end - first).max(initial=0))):
                self._check(entries, (first + step)[first + step < end])

    def _check(self, span: Span, rows: np.ndarray) -> None:
        row_bytes = int(np.prod(span.kind.shape[1:])) * span.kind.dtype.itemsize
        rows = rows[(rows >= 0) & (rows < span.size // row_bytes)].astype(np.int64)
        self._file.check_items(span.start + rows * row_bytes, row_bytes)
