"""What Ultralytics and YOLOv5 log: a loss in parts, once an epoch."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from trainmon.model.logs import Ended, EndProof, ParsedBatch
from trainmon.model.point import Series
from trainmon.model.run import Plan
from trainmon.model.secrets import safe_settings
from trainmon.sources.logs.plans import positive, whole
from trainmon.sources.logs.settings import arguments_of
from trainmon.sources.logs.tables.columns import Row, find
from trainmon.sources.logs.tables.rows import Entry, History

PART = re.compile(r"(train|val)[/ ]\w+[_ ]loss", re.IGNORECASE)
SUMS: tuple[str, ...] = ("train/loss", "val/loss")
# Releases differ in how much mAP50 counts beside mAP50-95, and the files do not name the release.
MAP50_WEIGHTS = (0.0, 0.1)


def is_ultralytics(columns: list[str]) -> bool:
    return bool(find(columns, ["epoch"]) and find(columns, ["lr pg0", "x lr0"]))


def sums(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for name, value in values:
        if part := PART.fullmatch(name):
            totals[f"{part[1].lower()}/loss"] += value
    return totals


class UltralyticsHistory(History):
    # An epoch that turns NaN is rolled back up to three times, and writes no row. The timeout doubles this.
    epochs_a_row = 2

    def __init__(self, columns: list[str], path: Path) -> None:
        super().__init__(columns, path)
        self._elapsed = self._seconds = 0.0
        self._best = dict.fromkeys(MAP50_WEIGHTS, (0.0, 0))  # Each weight has its best fitness and epoch.

    def add(self, row: Row) -> list[Entry] | None:
        row = {**sums((name, value) for name, value in row.items() if isinstance(value, float)), **row}
        if not (entries := super().add(row)):
            return entries
        step, values, *_ = entries[0]
        if elapsed := positive(values.get("time")):  # A resume counts from 0 again.
            self._seconds = elapsed - self._elapsed if elapsed > self._elapsed else elapsed
            self._elapsed = elapsed
        for weight, (best, _) in self._best.items():
            if (fitness := _fitness(values, weight)) > best or not best:
                self._best[weight] = fitness, step
        return [Entry(step, values, self._seconds if elapsed else None)]

    @property
    def total(self) -> int | None:
        return None if positive(self.settings.values.get("time")) else super().total  # Hours replace epochs.

    @property
    def finished(self) -> bool:
        stops = self._stops()
        return super().finished or (bool(stops) and all(stops))

    @property
    def end(self) -> EndProof | None:
        return super().end or ("possible" if any(self._stops()) else None)

    def _stops(self) -> list[bool]:
        """Return whether `patience` ends it here, for each weight that would not have ended it earlier."""
        if not (patience := whole(self.settings.values.get("patience"))) or self.last is None:
            return []
        waits = (self.last - epoch for _, epoch in self._best.values())
        return [wait == patience for wait in waits if wait <= patience]


def _fitness(values: dict[str, float], map50_weight: float) -> float:
    weights = {
        r"metrics/mAP(50-95\(\w\)|_0\.5:0\.95)": 1 - map50_weight,
        r"metrics/mAP(50\(\w\)|_0\.5)": map50_weight,
        r"metrics/accuracy_top[15]": 0.5,
        r"metrics/(mIoU|delta1)": 1.0,
    }
    return sum(
        weight * value
        for name, value in values.items()
        for pattern, weight in weights.items()
        if re.fullmatch(pattern, name) and math.isfinite(value)
    )


class SummedEvents:
    """Gives an event file the loss and the total that its missing results.csv would."""

    def __init__(self, folder: Path) -> None:
        self._table, self._settings = folder / "results.csv", arguments_of(folder / "results.csv")

    def complete(self, content: ParsedBatch) -> bool:
        """Return whether these are Ultralytics' parts of a loss, which need no other sum."""
        parts = [each for each in content.series if PART.fullmatch(each.tag)]
        if not parts or any(each.tag in SUMS for each in content.series):
            return False
        changed, settings = self._settings.refresh(), self._settings.values
        is_yolo = {"task", "mode"} <= settings.keys() or "weights" in settings
        epochs = whole(settings.get("epochs")) if is_yolo else None
        # The table comes just after the first epoch's events, so only a second shows that it is missing.
        if os.path.exists(self._table) or (epochs and all(each.steps[-1] < 2 for each in parts)):
            return True
        # Early releases logged these for each batch.
        if not epochs or any(each.steps[-1] > epochs for each in parts):
            return False
        for side in ("train/", "val/"):
            own = [each for each in parts if each.tag.startswith(side)]
            if len(own) > 1 and all(list(each.steps) == list(own[0].steps) for each in own):
                totals = list(map(sum, zip(*(each.values for each in own), strict=True)))
                content.series.append(Series(side + "loss", own[0].steps, own[-1].times, totals))
        content.unit = "epoch"
        content.plan = Plan(epochs, config=safe_settings(settings) if changed else {})
        if "weights" in settings and parts[0].steps[-1] == epochs - 1:  # YOLOv5 and v7 count from 0.
            content.events.append(Ended("reached"))
        return True
