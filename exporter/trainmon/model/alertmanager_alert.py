"""An alert that Prometheus raised, and the silences that keep alerts from the chats."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Matcher(NamedTuple):
    label: str
    operator: Literal["=", "!=", "=~", "!~"]
    value: str


@dataclass(frozen=True)
class Silence:
    id: str
    matchers: tuple[Matcher, ...]
    author: str
    comment: str
    start: float
    end: float


@dataclass(frozen=True)
class AlertmanagerAlert:
    id: str
    name: str
    severity: str
    run: str  # This and `gpu`, a UUID, may be empty.
    gpu: str
    message: str
    time: float
    details: dict[str, str] = field(default_factory=dict)  # This holds its labels and annotations.
    active: bool = True
    labels: dict[str, str] = field(default_factory=dict)
    silence: Silence | None = None


class AlertmanagerReading(NamedTuple):
    alerts: list[AlertmanagerAlert]
    silences: list[Silence]
