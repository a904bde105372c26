"""An alert that Prometheus raised."""

from dataclasses import dataclass, field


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
