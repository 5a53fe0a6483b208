"""CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable

FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_csv(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Return CSV text. Floats get six decimals, None is empty, and text that would be a formula gets an apostrophe.

    >>> format_csv(["name", "gain", "before"], [["=1+1", -1 / 3, None]]).splitlines()
    ['name,gain,before', "'=1+1,-0.333333,"]
    """
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(map(_format_cell, row) for row in rows)
    return text.getvalue()


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, 6) + 0.0  # adding zero turns -0.0 into 0.0
    if not isinstance(value, str):
        return value
    line = " ".join(value.splitlines())
    return f"'{line}" if line.lstrip().startswith(FORMULA_PREFIXES) else line
