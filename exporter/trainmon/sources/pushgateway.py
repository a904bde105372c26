"""The Pushgateway protocol's path and body, as labels and samples.

prometheus_client's parser will not do here: it renames counters and lets through what Prometheus refuses.
"""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import get_args
from urllib.parse import unquote

from trainmon.model.errors import PushError
from trainmon.model.metrics import Metric, MetricType, Sample
from trainmon.model.pushgateway_limits import MAX_LABELS, MAX_LENGTH, MAX_SERIES, LabelSet, label_set

MAX_LINES = 100_000
MAX_LINE_LENGTH = 100_000  # Matching a label takes memory for each escape in it.

METRIC_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
LINE_START = re.compile(r"([^\s{]*)\s*(\{?)")
LABEL = re.compile(r'\s*([^\s=,{}"]+)\s*=\s*"([^"\\]*(?:\\.[^"\\]*)*)"\s*(?:,|(?=\}))')
NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.ASCII | re.IGNORECASE)
ESCAPES = {"\\\\": "\\", "\\n": "\n", '\\"': '"'}
TYPES: dict[str, MetricType] = {name: name for name in get_args(MetricType)}

# Each suffix of a histogram's or a summary's samples maps to the label that it needs.
PARTS: dict[str, dict[str, str | None]] = {
    "histogram": {"_bucket": "le", "_sum": None, "_count": None},
    "summary": {"": "quantile", "_sum": None, "_count": None},
}


def parse_group(path: str) -> dict[str, str]:
    """Read the grouping labels from `job/JOB/LABEL/VALUE...`, which is still percent-encoded."""
    parts = path.removesuffix("/").split("/")
    if len(parts) % 2 or not all(parts) or unquote(parts[0]) not in ("job", "job@base64"):
        raise PushError(
            "the path must be /metrics/job/JOB and then any /LABEL/VALUE pairs; "
            "write a value that is empty or has a slash as /LABEL@base64/ENCODED"
        )
    group = _checked_labels(map(_path_label, parts[::2], parts[1::2]))
    if not group["job"]:
        raise PushError("the job's name is empty")
    return group


def _path_label(name: str, value: str) -> tuple[str, str]:
    name = unquote(name)
    encoded = name.endswith("@base64")
    try:
        value = unquote(value, errors="strict")
        if encoded:
            value = value.rstrip("=")
            value = base64.b64decode(value + "=" * (-len(value) % 4), "-_", validate=True).decode()
    except ValueError:
        expected = "UTF-8 text in URL-safe base64" if encoded else "UTF-8 text"
        raise PushError(f"the path's value for {_quote(name)} is not {expected}") from None
    return name.removesuffix("@base64"), value


def parse_samples(body: bytes, group: Mapping[str, str]) -> list[Sample]:
    """Read Prometheus's text format. The group's labels go on every sample, and outrank its own."""
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise PushError(f"line {line_number}: not UTF-8 text; send the text format, as UTF-8") from None
    if text.lstrip().startswith("#") and "\n" not in text:
        # Taken as a comment, this would empty the group and report success.
        raise PushError("line 1: the body has no line ends; with curl use --data-binary, as -d removes them")
    if text.count("\n") > MAX_LINES:
        raise PushError(f"the body has more than {MAX_LINES:,} lines")
    reader = _BodyReader(group)
    for line_number, line in enumerate(text.split("\n"), start=1):
        try:
            reader.read(line.strip())
        except PushError as error:
            raise PushError(f"line {line_number}: {error}") from None
    return list(reader.samples.values())


class _BodyReader:
    def __init__(self, group: Mapping[str, str]) -> None:
        self.samples: dict[tuple[str, LabelSet], Sample] = {}
        self._group = group
        self._types: dict[str, MetricType] = {}
        self._helps: dict[str, str] = {}

    def read(self, line: str) -> None:
        _check_length(line, "the line", MAX_LINE_LENGTH)
        if line.startswith("#"):
            self._read_comment(line[1:])
        elif line:
            self._read_sample(line)

    def _read_comment(self, comment: str) -> None:
        keyword, name, text = [*comment.split(maxsplit=2), "", "", ""][:3]
        if keyword == "HELP":
            self._helps.setdefault(name, _unescape(text))
        elif keyword == "TYPE":
            if text.lower() not in TYPES:
                raise PushError(f"the type {_quote(text)} is not one of {', '.join(TYPES)}")
            if self._types.setdefault(name, TYPES[text.lower()]) != text.lower():
                raise PushError(
                    f"{_quote(name)} is already {self._types[name]}; give one TYPE, before its samples"
                )

    def _read_sample(self, line: str) -> None:
        name, own_labels, value = _split_sample(line)
        labels = _checked_labels({**own_labels, **self._group}.items())
        family = self._family(name)
        kind = self._types.setdefault(family, "untyped")
        suffix = name.removeprefix(family)
        if kind in PARTS:
            if suffix not in PARTS[kind]:
                raise PushError(f"the samples of the {kind} {name} end in {', '.join(PARTS[kind])}")
            if (needed := PARTS[kind][suffix]) and not NUMBER.fullmatch(labels.get(needed, "")):
                raise PushError(f"{name} is part of a {kind}, so it needs a number in the label {needed!r}")
        series = name, label_set(labels)
        if series in self.samples:
            raise PushError(f"{name} is given twice with the same labels")
        if len(self.samples) == MAX_SERIES:
            raise PushError(f"more than {MAX_SERIES:,} series")
        self.samples[series] = Sample(
            Metric(family, kind, self._helps.get(family, "")), labels, value, suffix
        )

    def _family(self, name: str) -> str:
        stem, _, last = name.rpartition("_")
        is_part = name not in self._types and f"_{last}" in PARTS.get(self._types.get(stem, ""), ())
        return stem if is_part else name


def _split_sample(line: str) -> tuple[str, dict[str, str], float]:
    start = LINE_START.match(line)
    assert start  # Every part of the pattern is optional.
    name, position = start[1], start.end()
    if not METRIC_NAME.fullmatch(name):
        raise PushError(
            f"{_quote(name or line)} is not a metric name: use letters, digits and _, no digit first"
        )
    _check_length(name, "the metric's name")
    pairs: list[tuple[str, str]] = []
    if start[2]:
        while len(pairs) <= MAX_LABELS and (label := LABEL.match(line, position)):
            pairs.append((label[1], _unescape(label[2])))
            position = label.end()
    labels = _checked_labels(pairs)
    rest = line[position:].lstrip()
    if start[2] and not rest.startswith("}"):
        raise PushError(f'expected label="value" or }} at {_quote(rest)}')
    return name, labels, _value(name, rest[len(start[2]) :])


def _value(name: str, text: str) -> float:
    value, *rest = text.split(maxsplit=1) or [""]
    if not value:
        raise PushError(f"{name} has no value")
    if not NUMBER.fullmatch(value):
        raise PushError(f"the value of {name}, {_quote(value)}, is not a number")
    if rest:
        raise PushError(f"{_quote(rest[0])} follows the value of {name}; a push takes no timestamp")
    return float(value)


def _checked_labels(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, value in pairs:
        if not LABEL_NAME.fullmatch(name):
            raise PushError(
                f"{_quote(name)} is not a label name: use letters, digits and _, no digit or __ first"
            )
        _check_length(name, "a label's name")
        _check_length(value, f"the value of the label {name}")
        if name in labels:
            raise PushError(f"the label {name} is given twice")
        labels[name] = value
    if len(labels) > MAX_LABELS:
        raise PushError(f"more than {MAX_LABELS} labels")
    return labels


def _check_length(text: str, what: str, limit: int = MAX_LENGTH) -> None:
    if len(text) > limit:
        raise PushError(f"{what} is longer than {limit:,} characters")


def _unescape(text: str) -> str:
    """Decode the three escapes. Any other backslash stays, as it does in Prometheus."""
    return re.sub(r'\\[\\n"]', lambda escape: ESCAPES[escape[0]], text)


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "...")
