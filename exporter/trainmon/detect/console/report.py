"""The diagnosis of the error that was chosen: its evidence, its place in the code, and the known error that it is."""

import re
from functools import lru_cache
from typing import NamedTuple

from trainmon.detect.console.analyzer import MESSAGE_LINES
from trainmon.detect.console.candidates import Candidate, is_wrapper
from trainmon.detect.console.causes import DECLARATIONS
from trainmon.detect.console.excerpts import Excerpt
from trainmon.detect.console.known.lookup import find_known_error, occurs
from trainmon.detect.console.lines import Line, parse_raw
from trainmon.detect.console.patterns import find_pattern, squeeze
from trainmon.detect.console.tracebacks import (
    continues_a_traceback,
    frame,
    is_heading,
    is_source,
    library_of,
    own_place,
)
from trainmon.model.diagnosis import MAX_TRACEBACK_LENGTH, MAX_WHERE_LENGTH, Diagnosis, Library
from trainmon.model.secrets import mask

LEAD_LINES = 60  # A warning or a compiler's complaint this far above the failure may bear on it.
_PROCESS = re.compile(r"\bpid=(\d{1,9})")
_Writer = tuple[int | None, int | None]  # These are the rank and the process id in a line's prefix.


class Report(NamedTuple):
    messages: list[Line]  # These are the error's own words, and those of the exceptions chained to it.
    traceback: list[Line]
    lead: list[Line]
    where: str
    library: Library | None = None


class _Span(NamedTuple):
    """A traceback with those nested in it and chained to it. The numbers index the lines."""

    start: int
    raised: list[int]
    end: int


def read_report(candidate: Candidate, excerpt: Excerpt) -> Report:
    lines, at = _lines_of_its_process(excerpt)
    spans = _spans(lines)
    span = next((each for each in spans if each.start <= at < each.end), None)
    own = range(at, _message_end(lines, at))
    if span is None:
        later = next((each for each in spans if each.start > at), None)
        span = later if later and _raises_the_same(candidate, lines[later.raised[-1]]) else None
    if span is None:
        return Report([lines[index] for index in own], [], lines[max(0, at - LEAD_LINES) : at], "")
    said = {*own, *(index for start in span.raised for index in range(start, _message_end(lines, start)))}
    places = {index: place for index in range(span.start, span.end) if (place := own_place(lines[index]))}
    # The frames just above the error are the inner exception's. Those below it belong to what wrapped it.
    inner = max((index for index in places if index < at), default=max(places, default=-1))
    first = min(at, span.start)
    return Report(
        [lines[index] for index in sorted(said, key=lambda index: (index < at, index))],
        lines[span.start : span.end],
        lines[max(0, first - LEAD_LINES) : first],
        places.get(inner, ""),
        library_of(lines[span.start : next((each for each in span.raised if each >= at), span.end)]),
    )


def _lines_of_its_process(excerpt: Excerpt) -> tuple[list[Line], int]:
    """Return the lines without those of other ranks, which may be interleaved, and the error's index."""
    line = parse_raw(excerpt.line)
    writer = _writer(line)

    def own(data: bytes) -> list[Line]:
        lines = (parse_raw(raw) for raw in data.split(b"\n") if raw)
        return [each for each in lines if each.body and not _differ(_writer(each), writer)]

    before = own(excerpt.before)
    return [*before, line, *own(excerpt.after)], len(before)


def _writer(line: Line) -> _Writer:
    process = _PROCESS.search(line.prefix)
    return Line(line.prefix, "").rank, int(process[1]) if process else None


def _differ(one: _Writer, other: _Writer) -> bool:
    return any(a != b and None not in (a, b) for a, b in zip(one, other, strict=True))


def _spans(lines: list[Line]) -> list[_Span]:
    spans: list[_Span] = []
    start, joins = None, False
    for index, line in enumerate(lines):
        if continues_a_traceback(line):
            joins = True
        elif is_heading(line) or frame(line):
            if start is None:
                # Ray prints a task's frames with no heading, straight after the wrapper's message.
                follows = bool(spans) and index == spans[-1].end
                joins = joins or (
                    follows and (not is_heading(line) or is_wrapper(lines[spans[-1].raised[-1]].body))
                )
                start = index
        elif start is not None and line.raises(True) and not is_source(line):
            end = _message_end(lines, index)
            if joins and spans:
                spans[-1] = _Span(spans[-1].start, [*spans[-1].raised, index], end)
            else:
                spans.append(_Span(start, [index], end))
            start, joins = None, False
    return spans


def _message_end(lines: list[Line], start: int) -> int:
    limit = min(start + 1 + MESSAGE_LINES, len(lines))
    for index in range(start + 1, limit):
        line = lines[index]
        is_structure = is_heading(line) or frame(line) or continues_a_traceback(line)
        if is_structure or line.is_progress or line.interrupts(None) or line.warns(False):
            return index
    return limit


def _raises_the_same(candidate: Candidate, exception: Line) -> bool:
    """Return whether the exception reports the error that was printed before it, and is not a launcher's."""
    pattern = find_pattern(squeeze(exception.body), True)
    if pattern:
        return pattern.cause == candidate.cause and pattern.weight in ("message", "exception", "secondary")
    return is_wrapper(exception.body) or candidate.cause in ("cuda_assert", "driver_mismatch")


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
        report.library,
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
