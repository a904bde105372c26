"""A finding in a few words, for a table's cell or a card's title."""

import re

from trainmon.detect.console.causes import DECLARATIONS
from trainmon.model.diagnosis import CAUSES
from trainmon.model.finding import Localized
from trainmon.model.run_status import FindingStatus

VAGUE_CAUSES = ("python_exception", "none", None)


def headline(finding: FindingStatus, cause: str | None) -> Localized:
    """`cause` is that of the run's failure, if it has one."""
    if finding.kind == "failure" and cause in CAUSES and cause != "none":
        return DECLARATIONS[cause].summary
    return Localized(finding.title, finding.zh.title)


def crash_likeness(failure: FindingStatus, cause: str | None) -> str:
    """Crashes are alike if their causes are. With a vague cause, their errors must differ only in numbers."""
    return re.sub(r"\d+", "", failure.evidence or failure.message) if cause in VAGUE_CAUSES else str(cause)
