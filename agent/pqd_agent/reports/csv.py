"""Events as CSV that a spreadsheet opens safely."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched

COLUMNS = (
    *("id", "time", "kind", "circuit", "phases", "start_s", "duration_s", "open", "end_unknown"),
    *("magnitude_pu", "peak_pu", "label", "category", "itic", "semi_f47", "operator_label", "note"),
    *("circuit_name", "source", "warnings"),
)
_CHUNK_ROWS = 500
_FORMULA_SIGNS = "=+-@"


def iter_csv_chunks(events: Iterable[Mapping[str, object]]) -> Iterator[bytes]:
    """Yield the CSV file in chunks. Its byte order mark tells Excel that it is UTF-8."""
    rows = ([_format_cell(column, event[column]) for column in COLUMNS] for event in events)
    yield ("\ufeff" + ",".join(COLUMNS) + "\r\n").encode()
    for batch in batched(rows, _CHUNK_ROWS, strict=False):
        text = io.StringIO()
        csv.writer(text).writerows(batch)
        yield text.getvalue().encode()


def _format_cell(column: str, value: object) -> object:
    if isinstance(value, list):
        value = ("" if column == "phases" else " | ").join(value)
    if isinstance(value, bool):
        return str(value).lower()
    return _escape_formulas(value) if isinstance(value, str) else value


def _escape_formulas(text: str) -> str:
    """Prefix formulas with an apostrophe, also after ";": some locales split there even inside quotes."""
    parts = " ".join(text.split()).split(";")
    return ";".join("'" + part if part.lstrip(' "')[:1] in tuple(_FORMULA_SIGNS) else part for part in parts)
