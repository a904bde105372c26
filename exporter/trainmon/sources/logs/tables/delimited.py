"""Lines of CSV, as programs write them and as spreadsheets save them."""

import csv
import re
import unicodedata

from trainmon.sources.logs.tables.columns import COMMENTS, Row, counter_of, is_header, loss_role

DELIMITERS = ",;\t"
MAX_TITLE_LINES = 20
ABSENT = frozenset({"", "na", "n/a", "#n/a", "<na>", "none", "null", "-", "--", "—"})
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
DOT_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?")
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
TENSOR = re.compile(r"(?:tensor|np\.float\d+)\(\[?([^,\])]+).*\)")


class Delimited:
    def __init__(self, lines: list[str]) -> None:
        """Find the header among a file's first lines."""
        found = [
            (cells(line, delimiter), delimiter, index)
            for index, line in enumerate(lines[:MAX_TITLE_LINES])
            for delimiter in DELIMITERS
        ]
        # If none is a log's header, the widest is what a message should show.
        self.columns, self._delimiter, index = next(
            (each for each in found if is_header(each[0])), max(found, key=lambda each: len(each[0]))
        )
        self.header_lines = index + 1
        self._counter = counter_of(self.columns)
        sample = [cell for line in lines[index + 1 : index + 50] for cell in cells(line, self._delimiter)]
        # `1,234` may be either, so the other cells decide.
        self._decimal_comma = any(
            DECIMAL_COMMA.fullmatch(cell) and not GROUPED.fullmatch(cell) for cell in sample
        ) or (self._delimiter != "," and all("." not in cell for cell in sample))

    def is_whole(self, line: str) -> bool:
        return len(cells(line, self._delimiter)) >= len(self.columns)

    def row(self, line: str) -> Row | None:
        """Return None for a damaged line."""
        found = cells(line, self._delimiter)
        if self._counter in found and is_header(found):  # A resume may write the header again.
            self.columns = found
            return {}
        if line.startswith(COMMENTS):
            return {}
        if any(found[len(self.columns) :]):
            return None
        pairs = zip(self.columns, found, strict=False)
        row = {name: self._value(cell) for name, cell in pairs if name and cell.lower() not in ABSENT}
        return None if any(isinstance(row[name], str) and loss_role(name) for name in row) else row

    def _value(self, cell: str) -> float | str:
        if self._decimal_comma and DOT_GROUPED.fullmatch(cell):
            cell = cell.replace(".", "")
        try:
            return float(cell)
        except ValueError:
            return number(cell, decimal_comma=self._decimal_comma)


def cells(line: str, delimiter: str) -> list[str]:
    """Each line is split alone, so that a stray quote cannot swallow the rows after it."""
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except (csv.Error, StopIteration):
        return []


def number(cell: str, *, decimal_comma: bool = False) -> float | str:
    """Return the cell as it is if it holds no number."""
    text = unicodedata.normalize("NFKC", cell).replace("−", "-").removesuffix("%")
    text = re.sub(r"(?<=\d)[ '’](?=\d{3}(?!\d))", "", text)
    if tensor := TENSOR.fullmatch(text):
        text = tensor[1]
    try:
        return float(text.replace(",", "" if GROUPED.fullmatch(text) and not decimal_comma else "."))
    except ValueError:
        return cell


def is_delimited(lines: list[str]) -> bool:
    """Whether the lines are a header and rows with numbers, whatever the columns mean."""
    table = Delimited(lines)
    body = lines[table.header_lines : table.header_lines + 20]
    rows = [table.row(line) if table.is_whole(line) else None for line in body if line.strip()]
    numeric = all(row and any(isinstance(value, float) for value in row.values()) for row in rows)
    named = all(isinstance(number(column), str) for column in table.columns)
    return len(table.columns) > 1 and table.header_lines == 1 and bool(rows) and numeric and named
