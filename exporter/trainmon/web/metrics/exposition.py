"""A writer of Prometheus's text format. prometheus-client would rename DCGM's counters."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

from trainmon.model.metrics import Metric, Sample

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Labels(dict[str, str]):
    """Labels that outlast a scrape, and are written only once."""

    @cached_property
    def text(self) -> str:
        return _text(self)


class Family(NamedTuple):
    head: str
    lines: list[str]


def render(samples: Iterable[Sample], ready: Mapping[str, Family] = {}) -> bytes:
    """`ready` holds more series, which were written earlier."""
    families = families_of(samples)
    for name, (head, lines) in ready.items():
        families.setdefault(name, Family(head, [])).lines.extend(lines)
    # A file name that is not UTF-8 must not fail the scrape.
    return "".join(head + "".join(lines) for head, lines in families.values()).encode(errors="replace")


def families_of(samples: Iterable[Sample]) -> dict[str, Family]:
    families: dict[str, Family] = {}
    last_labels, pairs = None, ""
    for metric, labels, value, suffix in samples:
        if (family := families.get(metric.name)) is None:
            family = families[metric.name] = Family(_head(metric), [])
        if labels is not last_labels:  # A GPU's or a run's samples are consecutive.
            last_labels = labels
            pairs = labels.text if isinstance(labels, Labels) else _text(labels)
        family.lines.append(
            f"{metric.name}{suffix}{pairs} {value if type(value) is int else _number(value)}\n"
        )
    return families


@lru_cache(maxsize=2048)
def _head(metric: Metric) -> str:
    help_text = metric.help.replace("\\", r"\\").replace("\n", r"\n")
    return (
        f"# HELP {metric.name} {help_text}\n" if help_text else ""
    ) + f"# TYPE {metric.name} {metric.type}\n"


def _text(labels: Mapping[str, str]) -> str:
    return f"{{{','.join(map(_pair, labels.items()))}}}" if labels else ""


@lru_cache(maxsize=2048)
def _pair(label: tuple[str, str]) -> str:
    name, text = label
    escaped = text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'


def _number(value: float) -> str:
    if math.isfinite(value):
        return repr(value).removesuffix(".0")
    return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
