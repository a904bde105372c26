"""Lines that are JSON objects, as the rows of a table."""

import json
import math
import re
from typing import Any

from trainmon.sources.logs.tables.columns import COMMENTS, Row, loss_role
from trainmon.sources.logs.tables.delimited import number

MAX_DEPTH = 3
# verl's file logger keeps its values under `data`. Other loggers use the other names.
WRAPPERS = ("data", "metrics", "logs")
ARRAY_MARKS = "[], \t"  # The rows may be the items of one array, a line for each.
LAST_COMMA = re.compile(r",(?=\s*[}\]])")
VERL_START = re.compile(rb'\{"step": ?\d+, ?"data": ?\{')


class JsonLines:
    header_lines = 0

    def __init__(self, lines: list[str]) -> None:
        self.columns = list({name: None for line in lines for name in self.row(line) or ()})

    def is_whole(self, line: str) -> bool:
        return self.row(line) is not None

    def row(self, line: str) -> Row | None:
        """Return None for a damaged line."""
        text = line.strip(ARRAY_MARKS)
        if not text.strip() or line.startswith(COMMENTS):
            return {}
        try:
            entry = _loads(text)
        except (ValueError, RecursionError):
            return None
        if not isinstance(entry, dict):
            return None
        row = _flatten(entry, "", 0)
        if list(entry) == ["step", "data"] and isinstance(entry["data"], dict):
            # verl writes NaN as null. Elsewhere a null is a value that was not measured.
            row |= {
                name: math.nan for name, value in entry["data"].items() if value is None and loss_role(name)
            }
        return row


def _loads(text: str) -> object:
    try:
        return json.loads(text, parse_int=float)
    except ValueError:  # A loop that prints each pair with its comma leaves one too many.
        return json.loads(LAST_COMMA.sub("", text), parse_int=float)


def _flatten(entry: dict[str, Any], prefix: str, depth: int) -> Row:
    row: Row = {}
    for key, value in entry.items():
        name = prefix + key.encode(errors="replace").decode()
        if isinstance(value, float):
            row[name] = value
        elif isinstance(value, str):
            row[name] = number(value) if len(value) < 100 else ""
        elif isinstance(value, dict) and depth < MAX_DEPTH:
            row = _flatten(value, "" if name in WRAPPERS else name + "/", depth + 1) | row
    return row


def is_verl_log(head: bytes) -> bool:
    return VERL_START.match(head) is not None
