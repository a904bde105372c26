"""Judging a file by its first lines: which kind of table it is, and whether it is a log."""

from itertools import pairwise
from pathlib import Path

from trainmon.sources.logs.tables.columns import (
    COMMENTS,
    JOBS,
    NotALogError,
    Row,
    UnreadableTableError,
    check_header,
    counter_of,
    find,
    loss_role,
)
from trainmon.sources.logs.tables.delimited import Delimited, is_delimited
from trainmon.sources.logs.tables.json_lines import JsonLines
from trainmon.sources.logs.tables.mmengine import MMEngineHistory, is_mmengine
from trainmon.sources.logs.tables.rows import History
from trainmon.sources.logs.tables.trainers import TrainerHistory, is_trainers
from trainmon.sources.logs.tables.ultralytics import UltralyticsHistory, is_ultralytics

Table = Delimited | JsonLines
SAMPLE_ROWS = 200


def text_of(line: bytes) -> str:
    return line.decode("utf-8-sig", "replace").rstrip("\r\n")


def history_of(table: Table, path: Path) -> History:
    if is_trainers(table.columns, path):
        return TrainerHistory(table.columns, path)
    if is_ultralytics(table.columns):
        return UltralyticsHistory(table.columns, path)
    return (MMEngineHistory if is_mmengine(table.columns) else History)(table.columns, path)


def open_table(lines: list[str], path: Path = Path("table")) -> Table:
    """Raises NotALogError with the cause."""
    first = next((line for line in map(str.strip, lines) if line and not line.startswith(COMMENTS)), "")
    if not first:
        raise NotALogError("the table has no rows")
    if "\0" in first[:8]:
        raise UnreadableTableError("it is not UTF-8 text (UTF-16 or a workbook?): save it as CSV in UTF-8")
    table = JsonLines(lines) if first.startswith(("{", "[{")) or first == "[" else Delimited(lines)
    if not table.columns:
        raise NotALogError("it is not JSON Lines, which has one whole object on each line")
    if not is_trainers(table.columns, path):
        check_header(table.columns)
        _check_rows(table, [line for line in lines[table.header_lines :] if line.strip()])
    return table


def _check_rows(table: Table, lines: list[str]) -> None:
    header = table.columns
    parsed = list(map(table.row, lines[:SAMPLE_ROWS] if table.header_lines else lines))
    table.columns = header  # A later header must not apply to the rows before it.
    rows, history = [row for row in parsed if row], history_of(table, Path("table"))
    entries = [entry for row in rows for entry in history.add(row) or ()]
    if not entries and len(lines) > 1 and table.header_lines:
        raise UnreadableTableError(f"its rows have no numbers where its header says, as in: {lines[0][:100]}")
    with_loss = [entry for entry in entries if any(map(loss_role, entry.values))]
    steps = [entry.step for entry in [each for each in with_loss if each.is_training] or with_loss]
    if not steps:
        raise NotALogError("no row has both a step and a loss")
    if job := _varying_job(header, rows):
        raise NotALogError(
            f"the table holds several jobs, told apart by `{job}`: give each a file of its own"
        )
    if not _advances(steps, lone_row=history.unit == "step" or is_ultralytics(header)):
        raise NotALogError(
            f"`{counter_of(header)}` does not count up, so it is a table of results and no log"
        )


def _varying_job(columns: list[str], rows: list[Row]) -> str | None:
    found = filter(None, (find(columns, [name]) for name in JOBS))
    return next((job for job in found if len({str(row[job]) for row in rows if job in row}) > 1), None)


def _advances(steps: list[int], *, lone_row: bool) -> bool:
    """A log goes back only at a resume, and repeats a step only if it began at the beginning."""
    rises = sum(after > before for before, after in pairwise(steps))
    falls = sum(after < before for before, after in pairwise(steps))
    if steps[0] <= 1:
        return falls <= rises
    return lone_row if len(steps) == 1 else rises > 3 * falls and 2 * rises >= len(steps) - 1


def is_log_table(head: bytes) -> bool:
    """A console log may hold a table too, but it has other lines around it."""
    lines = list(map(text_of, head.splitlines()))
    try:
        table = open_table(lines)
    except NotALogError:
        return False
    body = lines[table.header_lines : -1]
    return all(table.is_whole(line) for line in body if line.strip())


def is_any_table(head: bytes) -> bool:
    lines = list(map(text_of, head.splitlines()[:50]))
    if not any(lines):
        return False
    return is_delimited(lines) or all(map(JsonLines([]).is_whole, lines[:-1] or lines))
