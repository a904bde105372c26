"""Telling new output from a notice that a hung job prints again and again."""

import re

MAX_LINES = 16  # Only the last lines of a piece are looked at.
MAX_LINE_BYTES = 1000
MAX_REMEMBERED = 64
MAX_DOTS = 8
# These differ between two copies of one notice: dates, clocks, durations, speeds and counts of tries.
_VARYING = re.compile(
    rb"\d{2,4}[-/]\d\d(?:[-/]\d{2,4})?(?=[ T_]\d\d:)|\b[IWEF]\d{3,8}\b|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|\b\d{10}(?:\.\d+)?\b"
    rb"|[\d.]+ ?(?:(?:[hms]|ms|secs?|seconds?|mins?|minutes?|hours?)(?![a-z])|[a-zA-Z]*/s|x across|\xe7\xa7\x92)"
    rb"|(?i:retry|retries|attempts?|try|elapsed|wait(?:ed|ing)?(?: for)?)\W{0,3}[\d./]+"
)


class Repeats:
    def __init__(self) -> None:
        self.notice = b""  # This is the last line, while it is only a repeat.
        self._seen: dict[bytes, None] = {}
        self._unfinished = b""

    def is_news(self, data: bytes) -> bool:
        tail = (self._unfinished + data[-MAX_LINES * MAX_LINE_BYTES :]).replace(b"\r", b"\n")
        *lines, unfinished = tail.split(b"\n")
        self._unfinished = unfinished[-MAX_LINE_BYTES:]
        news = not lines and len(data) < MAX_DOTS  # A row of dots grows with no line break.
        for line in filter(bytes.strip, lines[-MAX_LINES:]):
            key = _VARYING.sub(b"", line[-MAX_LINE_BYTES:])
            if key in self._seen:
                self.notice = line[:MAX_LINE_BYTES]
                del self._seen[key]
            else:
                news, self.notice = True, b""
            self._seen[key] = None
            if len(self._seen) > MAX_REMEMBERED:
                del self._seen[next(iter(self._seen))]
        return news
