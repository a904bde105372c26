"""A run's histograms, text and images, read from its files. Each reader blocks."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median_high, median_low
from typing import Any, BinaryIO

from trainmon.model.errors import SourceError
from trainmon.model.lazy import Array, numpy
from trainmon.model.point import Histogram, Image, json_number
from trainmon.model.secrets import mask
from trainmon.monitor.run.media_index import Location
from trainmon.sources.logs.events import parse_event, tag_of
from trainmon.sources.logs.formats import VISUALDL, format_of
from trainmon.sources.logs.histograms import Distribution
from trainmon.sources.logs.reader import Item
from trainmon.sources.logs.records import TF_RECORDS, Framing, Records
from trainmon.sources.logs.summaries import item_of
from trainmon.sources.logs.visualdl import VDL_RECORDS, parse_values


def read_media(path: str | Path, offset: int, tag: str) -> Histogram | Image | str:
    """Read one item, blocking on the file. Raise SourceError if the item is no longer there."""
    items = _visualdl_items if format_of(os.path.basename(path)) is VISUALDL else _event_items
    try:
        with open(path, "rb") as file:
            for found, item in items(file, offset):
                if found == tag and isinstance(item, Distribution | Image | str):
                    return item.histogram if isinstance(item, Distribution) else item
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror or error}") from None
    raise SourceError(f"{path} has changed, and no longer holds this item of {tag}")


def _payload(framing: Framing, file: BinaryIO, offset: int) -> bytes:
    record = Records(framing).at(file, offset, os.fstat(file.fileno()).st_size)
    return record.payload or b"" if record else b""


def _event_items(file: BinaryIO, offset: int) -> Iterator[tuple[str, Item | None]]:
    if event := parse_event(_payload(TF_RECORDS, file, offset)):
        yield from ((tag_of(value), item_of(value)) for value in event.summary.value)


def _visualdl_items(file: BinaryIO, offset: int) -> Iterator[tuple[str, Item | None]]:
    yield from ((tag, item) for _, tag, item in parse_values(_payload(VDL_RECORDS, file, offset)))


QUANTILES = (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1)
BINS = 60
OUTLIER_WIDTHS = 2  # The width is that from a typical step's 5% quantile to its 95% quantile.
MAX_TEXT = 20_000
# Trainers also log their settings as text. Any other text is a sample, and is shown as it is.
SETTINGS_TAG = re.compile(
    r"(?i)(?<![a-z])(?:args|arguments|c(?:on)?fi?g|configuration|h(?:yper)?_?param(?:eter)?s|params|settings|command|cmd|env)(?![a-z])"
)
# An image is typed by its first bytes. SVG is never served, since it can hold a script.
IMAGE_TYPES = {b"\x89PNG": "image/png", b"\xff\xd8": "image/jpeg", b"GIF8": "image/gif"}


def histograms(locations: Sequence[Location]) -> dict[str, Any]:
    """Return each step's share of values in common bins, and its quantiles."""
    steps: list[int] = []
    curves: list[tuple[Any, Any]] = []
    for step, item in _items(locations):
        if (
            isinstance(item, Histogram)
            and 0 < sum(item.counts) < numpy.inf
            and numpy.isfinite(item.edges).all()
        ):
            while steps and steps[-1] >= step:  # A resume has done these steps again.
                del steps[-1], curves[-1]
            steps.append(step)
            curves.append((item.edges, numpy.cumsum([0, *item.counts]) / sum(item.counts)))
    quantiles = [[_quantile(edges, shares, share) for share in QUANTILES] for edges, shares in curves]
    least = min((each[0] for each in quantiles), default=0)
    most = max((each[-1] for each in quantiles), default=0)
    low, high = _without_outliers(quantiles, least, most)
    bins = (
        numpy.linspace(low, high, BINS + 1) if low < high else numpy.linspace(low - 0.5, high + 0.5, BINS + 1)
    )
    return {
        "steps": steps,
        "outliers": [json_number(least), json_number(most)] if (low, high) != (least, most) else None,
        "edges": [*map(json_number, bins.tolist())],
        "shares": [[*map(json_number, _shares_in(bins, edges, shares))] for edges, shares in curves],
        "quantiles": [[*map(json_number, each)] for each in quantiles],
    }


def _without_outliers(quantiles: list[list[float]], least: float, most: float) -> tuple[float, float]:
    """Return the range to draw. One far value, or one wild step, would press all else into a single bin."""
    if not quantiles:
        return least, most
    low, high = median_high(each[1] for each in quantiles), median_low(each[-2] for each in quantiles)
    reach = OUTLIER_WIDTHS * (high - low)
    return (max(least, low - reach), min(most, high + reach)) if reach > 0 else (least, most)


def _quantile(edges: Sequence[float], shares: Array, share: float) -> float:
    filled = numpy.flatnonzero(numpy.diff(shares))  # Writers pad with empty buckets.
    part = slice(filled[0], filled[-1] + 2)
    return float(numpy.interp(share, shares[part], edges[part]))


def _shares_in(bins: Array, edges: Sequence[float], shares: Array) -> list[float]:
    below = numpy.interp(bins[1:-1], edges, shares)
    return list(numpy.diff(below, prepend=0, append=1).round(5).tolist())


def texts(locations: Sequence[Location], tag: str) -> dict[str, Any]:
    shown = mask if SETTINGS_TAG.search(tag) else str
    found = [(step, shown(item[:MAX_TEXT])) for step, item in _items(locations) if isinstance(item, str)]
    return {"steps": [step for step, _ in found], "texts": [text for _, text in found]}


def image(location: Location) -> tuple[bytes, str] | None:
    """Return the image's bytes and its media type."""
    for _, item in _items([location]):
        if isinstance(item, Image) and location.part <= len(item.others):
            encoded = (item.encoded, *item.others)[location.part]
            return next(
                ((encoded, kind) for start, kind in IMAGE_TYPES.items() if encoded.startswith(start)), None
            )
    return None


def _items(locations: Sequence[Location]) -> Iterator[tuple[int, Histogram | Image | str]]:
    for location in locations:
        try:
            yield location.step, read_media(location.path, location.offset, location.tag)
        except SourceError:  # Its file was deleted or rewritten.
            continue
