"""The interface that all detectors share."""

from trainmon.model.finding import Finding, Kind


class Detector:
    """A detector is fed readings, and says what is wrong now. It knows nothing of episodes.

    The run that owns it opens an episode when `finding` appears, and clears the episode when `finding` is
    None again or the detector is replaced. So no detector can forget to clear what it has raised.
    """

    kind: Kind
    finding: Finding | None = None
    # When a finding passes, this is its last wording, if that differs.
    resolved: Finding | None = None
    tentative = False  # The finding is worth a message, but is too weak a reason to stop the job.

    @property
    def ready(self) -> bool:
        """Whether it has seen enough to clear an episode that it did not raise, as after a restart."""
        raise NotImplementedError
