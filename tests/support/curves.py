"""Feeding curves to the detectors."""

import csv

from trainmon.detect.curves.curves import Curves
from trainmon.model.point import Series
from trainmon.monitor.run.findings import Findings


def findings_of(tags=(), **by_role):
    """Each role is a list of values from step 1, or a dict by step."""
    curves, findings = Curves(), Findings()
    curves.note_tags(tags)
    points = {
        role: each if isinstance(each, dict) else dict(enumerate(each, 1)) for role, each in by_role.items()
    }
    series = {
        role: Series(role, list(each), list(each), list(each.values())) for role, each in points.items()
    }
    for change, time in curves.add(series):
        findings.apply(change, time)
    return [episode.finding for episode in findings.episodes]


def read_curve(path):
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return {
        role: {int(row["step"]): float(row[role]) for row in rows if row[role]}
        for role in rows[0]
        if role != "step"
    }
