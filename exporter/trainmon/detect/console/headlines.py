"""A finding in a few words, for a table's cell or a card's title."""

import re

from trainmon.detect.console.causes import DECLARATIONS
from trainmon.detect.console.known.lookup import KNOWN_ERRORS
from trainmon.model.diagnosis import CAUSES
from trainmon.model.finding import Localized
from trainmon.model.run_status import FindingStatus

VAGUE_CAUSES = ("python_exception", "none", None)
_OWN_SUMMARIES = [each.summary for each in KNOWN_ERRORS.values() if each.summary]


def headline(finding: FindingStatus, cause: str | None) -> Localized:
    """`cause` is that of the run's failure, if it has one."""
    if finding.kind == "failure" and cause in CAUSES and cause != "none":
        own = (each for each in _OWN_SUMMARIES if finding.message.startswith(each.en))
        return next(own, DECLARATIONS[cause].summary)
    return Localized(finding.title, finding.zh.title)


def crash_likeness(failure: FindingStatus, cause: str | None) -> str:
    """Crashes are alike if their causes and first fixes are, but for numbers. With a vague cause, their errors must be."""
    vague = cause in VAGUE_CAUSES
    return re.sub(
        r"\d+", "", (failure.evidence or failure.message) if vague else f"{cause} {failure.advice[:1]}"
    )
