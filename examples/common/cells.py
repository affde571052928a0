"""From cells of text to values.

Nothing is inferred, since inference turns the hex id "00e12345" into a number. Each function takes
a column whose index gives the row numbers, and whose name says where it is from.
"""

import pandas as pd

from common import DataError

_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n")


def refuse(cells: pd.Series, is_bad: pd.Series, advice: str) -> None:
    if is_bad.any():
        row, value = next(iter(cells[is_bad].items()))
        raise DataError(f"{cells.name}, row {row}: found {str(value)[:60]!r}. {advice}")


def text(cells: pd.Series) -> pd.Series:
    return cells


def category(cells: pd.Series) -> pd.Series:
    """Ids as they are written, so "007" is not "7", though "7.0" is. A missing one is ""."""
    is_rounded = cells.str.fullmatch(r"-?\d([.,]\d+)?[eE]\+\d+|-?\d{16,}[.,]0")
    refuse(cells, is_rounded, "This id was rounded as a number. Export ids as text.")
    return cells.mask(_is_missing(cells), "").str.replace(r"^(-?\d+)[.,]0$", r"\1", regex=True)


def identifier(cells: pd.Series) -> pd.Series:
    refuse(cells, _is_missing(cells), "Every row needs an id here. Fill it in, or delete the row.")
    return category(cells)


def count(cells: pd.Series) -> pd.Series:
    """Whole numbers as floats. A missing one is NaN."""
    is_missing = _is_missing(cells)
    numbers = _as_floats(cells.mask(is_missing, ""))
    may_be_thousands = cells.str.fullmatch(r"[-+]?\d{1,3}[.,]\d{3}")
    is_bad = ~is_missing & ((numbers % 1 != 0) | may_be_thousands)
    refuse(cells, is_bad, "Write a whole number, with no thousands separator.")
    return numbers


def label(cells: pd.Series) -> pd.Series:
    numbers = _as_floats(cells.str.lower().replace({"false": "0", "true": "1"}))
    refuse(cells, ~numbers.isin([0, 1]), "Write a label as 0 or 1.")
    return numbers == 1


def rating(cells: pd.Series) -> pd.Series:
    stars = _as_floats(cells)
    refuse(cells, ~stars.between(0, 5), "Write a rating as a number from 0 to 5.")
    return stars


def timestamp(cells: pd.Series) -> pd.Series:
    """Whole numbers as they are, or ISO dates as seconds since 1970."""
    is_date = cells.str.match(r"\d+[-/.]\w+[-/.]\d+")
    if not is_date.any():
        digits = cells.str.replace(r"^\+|[.,]00?$", "", regex=True)
        # Nanoseconds since 1970 have 19 digits, which a float would round.
        advice = "Write a time in full as a whole number, with no thousands separator."
        refuse(cells, ~digits.str.fullmatch(r"-?[0-8]?[0-9]{1,18}"), advice)
        return digits.astype("int64")
    times = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    advice = "Write all times as seconds since 1970, or all like 2016-10-17 21:05:00."
    refuse(cells, ~is_date | times.isna(), advice)
    return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds()


def _is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(_MISSING)


def _as_floats(cells: pd.Series) -> pd.Series:
    """With a decimal point or comma. Anything else is NaN."""
    return pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
