"""The limits on what is accepted through the Pushgateway protocol."""

from collections.abc import Mapping

MAX_SERIES = 20_000  # This applies to all groups together.
MAX_TEXT = 16_000_000  # This bounds a scrape: it counts the characters of all groups' names, labels and help.
MAX_LABELS = 64  # This applies to one series.
MAX_LENGTH = 2_048  # A name or a label's value may have this many characters.

LabelSet = frozenset[tuple[str, str]]


def label_set(labels: Mapping[str, str]) -> LabelSet:
    """Return the identity of a series or a group. Prometheus treats an empty label as absent."""
    return frozenset(pair for pair in labels.items() if pair[1])
