"""The diagnosis of the error that was chosen: its evidence, its place in the code, and the known error that it is."""

from functools import lru_cache

from trainmon.detect.console.candidates import Candidate
from trainmon.detect.console.causes import DECLARATIONS
from trainmon.detect.console.excerpts import Excerpt
from trainmon.detect.console.frames import frame
from trainmon.detect.console.known.lookup import find_known_error, occurs
from trainmon.detect.console.lines import Line
from trainmon.detect.console.patterns import find_pattern, squeeze
from trainmon.detect.console.report import read_report
from trainmon.model.diagnosis import MAX_TRACEBACK_LENGTH, MAX_WHERE_LENGTH, Diagnosis
from trainmon.model.secrets import mask

EVIDENCE_CHARACTERS = 600


@lru_cache(maxsize=16)  # A watched log is asked for its diagnosis each time it grows.
def explain(candidate: Candidate, excerpt: Excerpt) -> Diagnosis:
    report = read_report(candidate, excerpt)
    messages = [candidate.text, *(line.body for line in report.messages)]
    around = [line.text for line in (*report.lead, *report.traceback, *report.messages)]
    # Marks under a source line would point at the wrong place, since its indentation is not known.
    printed = (_as_python_prints(line) for line in report.traceback if line.body.strip("^~ "))
    known = find_known_error(candidate.cause, " ".join(messages), " ".join(around))
    cause, evidence = candidate.cause, candidate.text
    if known:
        cause = known.cause or cause
        evidence = next((text for text in messages if occurs(known.signature, squeeze(text))), evidence)
    return Diagnosis(
        cause,
        candidate.rank if DECLARATIONS[cause].has_rank else None,
        _evidence(evidence),
        mask(report.where)[:MAX_WHERE_LENGTH],
        mask("\n".join(printed))[-MAX_TRACEBACK_LENGTH:],
        known.key if known else "",
    )


def _as_python_prints(line: Line) -> str:
    """Restore the indentation, which was removed with the launcher's prefixes."""
    return ("  " if frame(line) else "    " if line.is_indented else "") + line.body


def _evidence(text: str) -> str:
    """Mask the text before truncating it, since half a secret is not recognised."""
    text = " ".join(mask(text).split())
    if len(text) <= EVIDENCE_CHARACTERS:
        return text
    start, end = text[:EVIDENCE_CHARACTERS], text[-EVIDENCE_CHARACTERS:]
    if find_pattern(squeeze(end), True) and not find_pattern(squeeze(start), True):
        return "…" + end
    return start + "…"
