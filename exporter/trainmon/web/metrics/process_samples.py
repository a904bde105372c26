"""The `process_*` series that every Prometheus exporter has."""

from collections.abc import Iterator
from typing import cast

from prometheus_client import ProcessCollector

from trainmon.model.series import Metric, MetricType, Sample

_collector = ProcessCollector(registry=None)


def process_samples() -> Iterator[Sample]:
    for family in _collector.collect():
        for each in family.samples:
            yield Sample(
                Metric(each.name, cast(MetricType, family.type), family.documentation), {}, each.value
            )
