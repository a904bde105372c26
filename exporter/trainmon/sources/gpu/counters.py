"""dcgm-exporter's counters file: rows of `FIELD, type, help`."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from trainmon.model.errors import SourceError
from trainmon.model.gpu_fields import DCGM_FIELDS
from trainmon.model.gpu_layout import DRIVER_LABELS
from trainmon.model.metrics import Metric, MetricType

MAX_BYTES = 2**20
SERVED = {name.metric.name for field in DCGM_FIELDS for name in (field.classic, field.current)}
TYPES: dict[str, MetricType] = {"gauge": "gauge", "counter": "counter"}


class Counters(NamedTuple):
    metrics: list[Metric]
    driver_labels: list[str]
    unserved: list[str]


def read_counters(path: Path) -> Counters:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise SourceError(f"{path} is over 1 MiB, too long for a counters file")
        return parse_counters(content.decode("utf-8-sig"), str(path))
    except OSError as error:
        raise SourceError(f"cannot read the counters file {path}: {error.strerror}") from None
    except (UnicodeError, csv.Error):
        raise SourceError(f"{path} is not CSV in UTF-8; save it as that") from None


def _cells(line: str) -> list[str]:
    """Split a row at the separator after the field's name. Spreadsheets also save semicolons or tabs."""
    separator = re.match(r'\w*[\s"]*([,;])', line.strip().lstrip('"'))
    rows = csv.reader([line.strip()], delimiter=separator[1] if separator else "\t", skipinitialspace=True)
    return [cell.strip() for cell in next(rows, [])]


def parse_counters(text: str, where: str) -> Counters:
    counters = Counters([], [], [])
    for number, line in enumerate(text.splitlines(), 1):
        cells = _cells(line)
        if not any(cells) or cells[0].startswith("#"):
            continue
        name, kind = cells[0].upper(), "".join(cells[1:2]).lower()
        if not name.isidentifier() or kind not in (*TYPES, "label"):
            raise SourceError(
                f"{where}, line {number}: write `FIELD, type, help` with commas between them;"
                " the type is gauge, counter or label"
            )
        if kind == "label" and name in DRIVER_LABELS.values():
            counters.driver_labels.append(name)
        elif kind != "label" and name in SERVED:
            counters.metrics.append(Metric(name, TYPES[kind], ", ".join(filter(None, cells[2:]))))
        elif name not in counters.unserved:
            counters.unserved.append(name)
    if not counters.metrics:
        raise SourceError(f"{where} lists no field that trainmon serves, such as DCGM_FI_DEV_GPU_TEMP")
    return counters
