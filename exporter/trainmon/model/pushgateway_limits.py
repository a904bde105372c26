"""What the Pushgateway protocol carries, and how much of it is taken."""

from collections.abc import Mapping

MAX_SERIES = 20_000  # in all groups together
MAX_TEXT = 16_000_000  # characters of names, labels and help in all groups, which bounds a scrape
MAX_LABELS = 64  # on one series
MAX_LENGTH = 2_048  # characters in a name or a label's value

LabelSet = frozenset[tuple[str, str]]


def label_set(labels: Mapping[str, str]) -> LabelSet:
    """What tells one series or group from another. To Prometheus an empty label is no label."""
    return frozenset(pair for pair in labels.items() if pair[1])
