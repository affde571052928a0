"""The one reader: a Parquet or text file becomes a data frame, or a message says why not."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from common import DataError, cells, files, require

Columns = Mapping[str, Callable[[pd.Series], pd.Series]]

_SEPARATORS = ("::", "\t", ";", ",", "|", " ")
_SAMPLE_LINES = 50
_SYNONYMS = {
    **dict.fromkeys(("userid", "uid"), "user"),
    **dict.fromkeys(("itemid", "items", "itemids", "movie", "movieid", "film", "filmid"), "item"),
    **dict.fromkeys(("time", "date", "datetime"), "timestamp"),
    **dict.fromkeys(("click", "clicked"), "label"),
    "movietitle": "title",
    "genre": "genres",
}


def read_table(path: Path, columns: Columns) -> pd.DataFrame:
    """The named columns, each converted by its function. The index gives the row numbers.

    A header may order the columns freely, and name others too. Without one, the file must have
    exactly these columns in this order.
    """
    names = list(columns)
    content = files.read_bytes(path)
    if _is_parquet(content):
        table = _read_parquet(path, content, names).apply(_as_text)
    else:
        table = _read_delimited(path, files.decode(path, content), names)
    if table.empty:
        raise DataError(f"{path} has no rows of data. Check the path.")
    return pd.DataFrame(
        {name: columns[name](table[name].rename(f"{path}, column {name!r}")) for name in names}
    )


def read_sequences(path: Path) -> pd.DataFrame:
    """One row of `user` and `item` for each item, in the file's order.

    Each line of text has a user's number and then the numbers of one or more items. Parquet has
    the columns `user` and `items`.
    """
    content = files.read_bytes(path)
    if _is_parquet(content):
        table = _read_parquet(path, content, ["user", "item"]).explode("item").apply(_as_text)
    else:
        table = _split_sequences(path, files.decode(path, content))
    users = cells.identifier(table["user"].rename(f"{path}, user"))
    items = cells.identifier(table["item"].rename(f"{path}, item"))
    # Otherwise a table of user, film, rating and time would pass for sequences of three items.
    if not table.index.is_unique:
        line_users = users[~users.index.duplicated()]
        advice = "This user has an earlier line. Give each user one line, or each item one."
        cells.refuse(line_users, line_users.duplicated(), f"{advice} For ratings, pass the folder.")
    return pd.DataFrame({"user": users, "item": items})


def _is_parquet(content: bytes) -> bool:
    return content.startswith(b"PAR1")


def _read_parquet(path: Path, content: bytes, names: list[str]) -> pd.DataFrame:
    require("pyarrow")
    from pyarrow import ArrowException, BufferReader, parquet

    try:
        arrow_table = parquet.ParquetFile(BufferReader(content)).read()
    except (ArrowException, OSError) as error:
        raise DataError(f"Cannot read {path} as Parquet: {error} Get a whole copy.") from error
    # Arrow's types keep an integer column with nulls from becoming floats.
    table = arrow_table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    table.index += 1
    if all(re.fullmatch(r"(_c|f|column_?)?\d+", name) for name in table.columns):
        return _by_position(path, table, names)
    table = _by_name(path, table, list(table.columns), names)
    for name, column in table.items():
        if column.dtype.kind == "f":
            exact_below = 2.0 ** (53 if column.dtype == "double[pyarrow]" else 24)
            advice = "A float this large has lost digits. Export the column as integers or text."
            cells.refuse(column.rename(f"{path}, column {name!r}"), column >= exact_below, advice)
    return table


def _as_text(column: pd.Series) -> pd.Series:
    def spell(value: object) -> str:
        if isinstance(value, float) and value.is_integer():
            return str(int(value))
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        if isinstance(value, list):
            return "|".join(map(spell, value))
        return "" if value is None or value is pd.NA else str(value).strip()

    return pd.Series([spell(value) for value in column.tolist()], column.index, dtype=str)


def _read_delimited(path: Path, text: str, names: list[str]) -> pd.DataFrame:
    def without_comment(line: re.Match[str]) -> str:
        # NumPy writes its header as a comment.
        is_header = _count_names(re.split(r"[\s,;|]+", line[0]), names) == len(names)
        return line[0].removeprefix("# ") if is_header else ""

    # Comments and Excel's "sep=" line become empty rows, which keeps the row numbers right.
    text = re.sub(r"(?m)^(# .*|sep=.)$", without_comment, text)
    sample = [line for line in text[:1_000_000].split("\n") if line.strip()][:_SAMPLE_LINES]
    if not sample:
        raise DataError(f"{path} is empty. Check the path.")
    separator = max(_SEPARATORS, key=lambda separator: _fit(sample, separator, names))
    table, widths = _split(path, text, separator)

    matches = table.head(_SAMPLE_LINES).apply(lambda row: _count_names(row, names), axis=1)
    has_header = len(table) > 0 and matches.max() >= 2
    if has_header:
        table, widths = table.loc[matches.idxmax() :], widths.loc[matches.idxmax() :]
    # A separator at the end of each row makes no column.
    width = len(names)
    if has_header:
        width = int((table.iloc[0] != "").to_numpy().nonzero()[0][-1]) + 1
    is_ragged = (widths < width) | (table.iloc[:, width:] != "").any(axis=1)
    if is_ragged.any():
        row = widths.index[is_ragged][0]
        expected = f"the header has {width}" if has_header else f"{_describe(names)} make {width}"
        raise DataError(
            f"{path}, row {row}: splitting at {separator!r} gives a width of {widths[row]}, but"
            f" {expected}. Mend or delete the row, quote any cell that holds the separator, or"
            " name the columns in a header."
        )
    if has_header:
        return _by_name(path, table.iloc[1:], list(table.iloc[0]), names)
    return _by_position(path, table.iloc[:, :width], names)


def _fit(lines: list[str], separator: str, names: list[str]) -> tuple[int, int, int]:
    """How well a separator explains the lines: by a header, by the width, or by splitting."""
    lines = [re.sub(r'"[^"]*"', lambda m: m[0].replace(separator, ""), line) for line in lines]
    rows = [line.split(None if separator == " " else separator) for line in lines]
    named = max(_count_names(row, names) for row in rows)
    fitting = sum(len(row) >= len(names) and not any(row[len(names) :]) for row in rows)
    return named if named >= 2 else 0, fitting, sum(len(row) > 1 for row in rows)


def _split(path: Path, text: str, separator: str) -> tuple[pd.DataFrame, pd.Series]:
    """The cells of the rows that are not empty, and how many each row has."""
    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "::":
        text, separator, quoting = text.replace("::", "\x1f"), "\x1f", csv.QUOTE_NONE
    # pandas fills short rows in without a word, so the cells are counted first.
    rows = csv.reader(
        io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    counts: list[int] = []
    try:
        counts.extend(map(len, rows))
    except csv.Error as error:
        raise DataError(
            f"{path}, row {len(counts) + 1}: {error}. Close each quoted cell, and double any"
            " quotation mark inside it."
        ) from error
    table = pd.read_csv(
        io.StringIO(text), sep=separator, quoting=quoting, skipinitialspace=True,
        names=range(max(counts)), dtype=str, na_filter=False, skip_blank_lines=False,
        low_memory=False,
    )  # fmt: skip
    table = table.apply(lambda column: column.str.strip())
    table.index += 1
    is_filled = (table != "").any(axis=1)
    return table[is_filled], pd.Series(counts, table.index)[is_filled]


def _split_sequences(path: Path, text: str) -> pd.DataFrame:
    lines = pd.Series(text.split("\n"), dtype=str).str.replace(r"""["'\[\]]""", "", regex=True)
    lines.index += 1
    lines = lines.str.replace(r"^\s+|[\s,;|]+$|^(# .*|sep=.)$", "", regex=True)
    table = lines[lines != ""].str.extract(r"^(?P<user>[^\s,;|]*)[\s,;|]*(?P<item>.*)$")
    if len(table) and _canonical(table["user"].iloc[0]) == "user":
        table = table.iloc[1:]
    if table.empty:
        raise DataError(f"{path} has no rows of data. Check the path.")
    # One separator for the whole file, so that "1,024" among spaces is not taken for two items.
    patterns = (r"\s*;\s*", r"\s*\|\s*", r"\s+", r"\s*,\s*")
    in_use = (p for p in patterns if table["item"].str.contains(rf"\d{p}\d").any())
    table["item"] = table["item"].str.split(next(in_use, r"\s+"), regex=True)
    table = table.explode("item")
    for name, column in table.items():
        advice = "Write a user's number and then the items' numbers. For ratings, pass the folder."
        cells.refuse(column.rename(f"{path}, {name}"), ~column.str.fullmatch("[0-9]+"), advice)
    return table


def _by_name(path: Path, table: pd.DataFrame, header: list[str], names: list[str]) -> pd.DataFrame:
    found = [_canonical(name) for name in header]
    for name in names:
        if (count := found.count(_canonical(name))) != 1:
            raise DataError(
                f"{path} has {count} columns for {name!r} among {_describe(header)}."
                f" Give it one each of {_describe(names)}."
            )
    table = table.iloc[:, [found.index(_canonical(name)) for name in names]].set_axis(names, axis=1)
    # RecBole puts spaces between genres, where MovieLens puts bars.
    if "genres" in names and header[found.index("genres")].endswith(":token_seq"):
        return table.assign(genres=table["genres"].str.replace(" ", "|"))
    return table


def _by_position(path: Path, table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    if table.shape[1] != len(names):
        raise DataError(f"{path} has {table.shape[1]} unnamed columns. Name {_describe(names)}.")
    return table.set_axis(names, axis=1)


def _canonical(name: str) -> str:
    """Without case, punctuation, or a type such as that of RecBole's `rating:float`."""
    plain = re.sub(r"(?<=\w):[a-z]\w*\s*$|[\W_]", "", name.casefold())
    return _SYNONYMS.get(plain, plain)


def _count_names(row: Iterable[str], names: list[str]) -> int:
    return len(set(map(_canonical, row)) & set(map(_canonical, names)))


def _describe(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 8 else [*names[:3], "...", *names[-2:]])
