"""Which GPU series are exported, under which names and labels."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from trainmon.model.gpu_fields import DCGM_FIELDS, DcgmName
from trainmon.model.metrics import Metric

DIALECTS = {"classic": ("classic",), "current": ("current",), "both": ("classic", "current")}
HOST_LABELS = {"classic": "Hostname", "current": "hostname"}
DRIVER_LABELS = {"classic": "DCGM_FI_DRIVER_VERSION", "current": "DCGM_FI_SYSTEM_DRIVER_VERSION"}

_NUMBERS = r"\d{1,3}(?:-\d{1,3})?"
_SELECTION = re.compile(rf"([gi])(?::({_NUMBERS}(?:,{_NUMBERS})*))?")
EVERY = range(1000)


@dataclass(frozen=True)
class Devices:
    """dcgm-exporter's `-d`. With neither `gpus` nor `instances`, MIG instances replace their GPU."""

    text: str = "f"
    gpus: frozenset[int] | None = None
    instances: frozenset[int] | None = None

    @classmethod
    def parse(cls, text: str) -> "Devices":
        text = text.replace(" ", "")
        if text == "f":
            return cls()
        chosen: dict[str, frozenset[int]] = {}
        for part in text.split("+"):
            match = _SELECTION.fullmatch(part)
            if not match or match[1] in chosen or not (numbers := _numbers(match[2])):
                raise ValueError(f"{text!r} is not f, g, i or g+i, with numbers as in g:0,2-4")
            chosen[match[1]] = numbers
        return cls(text, chosen.get("g"), chosen.get("i"))

    def __str__(self) -> str:
        return self.text

    def whole(self, index: int, has_instances: bool) -> bool:
        return not has_instances if self.text == "f" else index in (self.gpus or ())

    def instance(self, number: int) -> bool:
        return self.text == "f" or number in (self.instances or ())

    def watches(self, index: int) -> bool:
        """Return whether this exporter reports the GPU's health."""
        return self.gpus is None or self.instances is not None or index in self.gpus


def _numbers(text: str | None) -> frozenset[int]:
    if text is None:
        return frozenset(EVERY)
    spans = [[int(end) for end in span.split("-")] for span in text.split(",")]
    return frozenset(number for span in spans for number in range(span[0], span[-1] + 1))


class Series(NamedTuple):
    quantity: str
    name: DcgmName
    dialects: tuple[str, ...]  # It carries these dialects' labels. An unchanged name can have both.


@dataclass(frozen=True)
class GpuLayout:
    series: tuple[Series, ...]
    driver_labels: Mapping[str, tuple[str, ...]]  # Keyed by dialect.
    devices: Devices
    hostname: str | None
    uuid_label: str
    pod_labels: tuple[str, ...]
    dashed_model_name: bool

    @property
    def quantities(self) -> set[str]:
        return {each.quantity for each in self.series}


def choose_series(names: str, listed: Iterable[Metric] | None) -> tuple[Series, ...]:
    """Return the default fields, or those `listed` in a counters file, which also keep its spelling."""
    rows = {metric.name: metric for metric in listed or ()}
    series = []
    for field in DCGM_FIELDS:
        by_dialect = {"classic": field.classic, "current": field.current}
        if not (
            field.default if listed is None else rows.keys() & {n.metric.name for n in by_dialect.values()}
        ):
            continue
        for name in dict.fromkeys(by_dialect.values()):
            own = tuple(dialect for dialect, each in by_dialect.items() if each == name)
            asked = tuple(dialect for dialect in own if dialect in DIALECTS[names])
            if row := rows.get(name.metric.name):
                metric = Metric(row.name, row.type, row.help or name.metric.help)
                series.append(Series(field.quantity, name._replace(metric=metric), asked or own))
            elif asked:
                series.append(Series(field.quantity, name, asked))
    return tuple(series)
