"""What can happen to a run. `time` is when it happened, on the exporter's clock."""

from dataclasses import dataclass

from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding
from trainmon.model.run import StopSignal


@dataclass(frozen=True)
class Event:
    time: float


class Launched(Event):
    """A new attempt has begun."""


@dataclass(frozen=True)
class Progress(Event):
    """The job has done some work, which we learn of at `now`."""

    now: float


class Paused(Event):
    """The job says that no progress is to be expected."""


@dataclass(frozen=True)
class Stalled(Event):
    """The job has made no progress for too long."""

    finding: Finding


class Finished(Event):
    """The job said so, or exited with 0, or reached its total where only files are seen."""


@dataclass(frozen=True)
class Stopped(Event):
    """The user has stopped the job."""

    signal: StopSignal


class Ended(Event):
    """The job is over or silent, and nothing says how."""


@dataclass(frozen=True)
class Failed(Event):
    """The job crashed or was killed. A second one, with a better diagnosis, rewords the failure."""

    diagnosis: Diagnosis
    finding: Finding
