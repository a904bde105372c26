"""The groups of series that came in by the Pushgateway protocol."""

from collections.abc import Iterator, Mapping, Sequence

from trainmon.model.errors import PushError
from trainmon.model.metrics import DECLARED, MEASUREMENTS, Metric, Sample
from trainmon.model.pushgateway_limits import MAX_SERIES, MAX_TEXT, LabelSet, label_set

PUSH_TIME = Metric("push_time_seconds", "gauge", "When the group was last pushed to, in Unix time.")

# Prometheus keeps pushed labels as they are, so these would pass for the exporter's or its own.
OWN_JOBS = ("trainmon", "trainmon-relay", "trainmon-alertmanager")
OWN_PREFIXES = ("DCGM_", "dcgm_", "trainmon_", "ALERTS", "scrape_")
OWN_NAMES = (DECLARED.keys() - MEASUREMENTS.keys()) | {"up", PUSH_TIME.name}

SUFFIXES = {"histogram": ("", "_bucket", "_sum", "_count"), "summary": ("", "_sum", "_count")}


class PushedGroups:
    """The pushed groups. A push is atomic, and a group stays until it is deleted, as in the Pushgateway."""

    def __init__(self) -> None:
        self._groups: dict[LabelSet, _Group] = {}

    def put(self, labels: Mapping[str, str], samples: Sequence[Sample], now: float) -> None:
        """Replace the whole group."""
        if labels["job"] in OWN_JOBS:
            raise PushError(f"the job name {labels['job']!r} is trainmon's own; choose another")
        key = label_set(labels)
        group = _Group(labels, [_admit(sample) for sample in samples], now)
        others = [other for other_key, other in self._groups.items() if other_key != key]
        _check_room([group, *others])
        for other in others:
            group.check_beside(other)
        self._groups[key] = group

    def post(self, labels: Mapping[str, str], samples: Sequence[Sample], now: float) -> None:
        """Replace only the group's metrics of the same names."""
        names = {PUSH_TIME.name, *(sample.metric.name for sample in samples)}
        old = self._groups.get(label_set(labels))
        kept = [sample for sample in old.samples if sample.metric.name not in names] if old else []
        self.put(labels, [*kept, *samples], now)

    def delete(self, labels: Mapping[str, str]) -> None:
        self._groups.pop(label_set(labels), None)

    def samples(self) -> Iterator[Sample]:
        for group in self._groups.values():
            yield from group.samples


class _Group:
    """A group's samples, indexed so that comparing a push with them is quick."""

    def __init__(self, labels: Mapping[str, str], samples: Sequence[Sample], now: float) -> None:
        self.title = "{" + ", ".join(f"{name}={value!r}" for name, value in labels.items()) + "}"
        self.samples = [*samples, Sample(PUSH_TIME, labels, now)]
        self.series = {(sample.metric.name + sample.suffix, label_set(sample.labels)) for sample in samples}
        metrics = {sample.metric.name: sample.metric for sample in samples}.values()
        self.text = sum(map(_text_length, self.samples)) + sum(len(metric.help) for metric in metrics)
        self.owners: dict[str, Metric] = {}
        for metric in metrics:
            for name in _names(metric):
                _check_agree(metric, self.owners.setdefault(name, metric), "this group")

    def check_beside(self, other: "_Group") -> None:
        for name in self.owners.keys() & other.owners.keys():
            _check_agree(self.owners[name], other.owners[name], f"the group {other.title}")
        if shared := self.series & other.series:
            raise PushError(f"the group {other.title} already has {shared.pop()[0]} with the same labels")


def _admit(sample: Sample) -> Sample:
    """Refuse the exporter's own names, and give a measurement its declared type and help."""
    metric = sample.metric
    for name in _names(metric):
        if name in OWN_NAMES or name.startswith(OWN_PREFIXES):
            raise PushError(f"the name {name} is kept for trainmon and Prometheus; choose another")
    if ":" in metric.name:
        raise PushError(f"the name {metric.name} is kept for recording rules, as all with a colon are; use _")
    declared = MEASUREMENTS.get(metric.name)
    if declared is None:
        return sample
    if metric.type not in (declared.type, "untyped"):
        raise PushError(f"{metric.name} is a {declared.type} in trainmon, but was pushed as a {metric.type}")
    return sample._replace(metric=declared)


def _names(metric: Metric) -> list[str]:
    """Return every name that a reader of the scrape attributes to this metric."""
    return [metric.name + suffix for suffix in SUFFIXES.get(metric.type, ("",))]


def _check_agree(new: Metric, old: Metric, where: str) -> None:
    if (new.name, new.type) != (old.name, old.type):
        raise PushError(f"{new.name} ({new.type}) clashes with {old.name} ({old.type}) in {where}")


def _check_room(groups: Sequence[_Group]) -> None:
    advice = "delete the groups that are no longer needed"
    if sum(len(group.samples) for group in groups) > MAX_SERIES:
        raise PushError(f"all groups together would have more than {MAX_SERIES:,} series; {advice}")
    if sum(group.text for group in groups) > MAX_TEXT:
        raise PushError(f"all groups together would have more than {MAX_TEXT:,} characters; {advice}")


def _text_length(sample: Sample) -> int:
    return len(sample.metric.name) + sum(len(name) + len(value) for name, value in sample.labels.items())
