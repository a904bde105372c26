"""Feeding curves to the detectors."""

import csv

from trainmon.model.point import Series
from trainmon.monitor.options import Options
from trainmon.monitor.run.detectors import Detectors
from trainmon.monitor.run.findings import Findings
from trainmon.monitor.run.scalars import Scalars


class Fed:
    """A run's detectors, with the episodes that they open. A series is tagged with its role."""

    def __init__(self):
        self.findings, self._scalars = Findings(), Scalars(Options())
        self.detectors = Detectors(self.findings, 120)

    def add(self, *series):
        for each in series:
            self._scalars.add(each)
        self.detectors.add_points(self._scalars, {each.tag: each for each in series}, float)
        return [episode.finding for episode in self.findings.episodes]


def findings_of(tags=(), **by_role):
    """Each role is a list of values from step 1, or a dict by step."""
    fed = Fed()
    fed.detectors._curves.note_tags(tags)
    points = {
        role: each if isinstance(each, dict) else dict(enumerate(each, 1)) for role, each in by_role.items()
    }
    return fed.add(
        *(Series(role, list(each), list(each), list(each.values())) for role, each in points.items() if each)
    )


def read_curve(path):
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return {
        role: {int(row["step"]): float(row[role]) for row in rows if row[role]}
        for role in rows[0]
        if role != "step"
    }
