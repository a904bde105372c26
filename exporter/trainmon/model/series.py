"""What a scrape is made of."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

MetricType = Literal["gauge", "counter", "histogram", "summary", "untyped"]


@dataclass(frozen=True)
class Metric:
    name: str
    type: MetricType
    help: str


class Sample(NamedTuple):
    metric: Metric
    labels: Mapping[str, str]
    value: float
    suffix: str = ""  # A pushed histogram or summary uses "_bucket", "_sum" or "_count".
