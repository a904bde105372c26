"""An alert that Prometheus raised."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OutsideAlert:
    id: str
    name: str
    severity: str
    run: str  # may be empty, or several with commas between
    message: str
    time: float
    active: bool = True
