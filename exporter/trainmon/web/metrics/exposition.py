"""A writer of Prometheus's text format. prometheus-client would rename DCGM's counters."""

import math
from collections.abc import Iterable
from functools import lru_cache

from trainmon.model.series import Sample

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(samples: Iterable[Sample]) -> bytes:
    families: dict[str, list[str]] = {}
    last_labels, pairs = None, ""
    for metric, labels, value, suffix in samples:
        lines = families.get(metric.name)
        if lines is None:
            help_text = metric.help.replace("\\", r"\\").replace("\n", r"\n")
            lines = families[metric.name] = [f"# HELP {metric.name} {help_text}\n"] if help_text else []
            lines.append(f"# TYPE {metric.name} {metric.type}\n")
        if labels is not last_labels:  # A GPU's or a run's samples are consecutive.
            last_labels = labels
            pairs = ",".join(map(_pair, labels.items()))
        lines.append(f"{metric.name}{suffix}{'{' + pairs + '}' if pairs else ''} {_number(value)}\n")
    # A file name that is not UTF-8 must not fail the scrape.
    return "".join(line for lines in families.values() for line in lines).encode(errors="replace")


@lru_cache(maxsize=2048)
def _pair(label: tuple[str, str]) -> str:
    name, text = label
    escaped = text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'


def _number(value: float) -> str:
    if math.isfinite(value):
        return repr(value).removesuffix(".0")
    return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
