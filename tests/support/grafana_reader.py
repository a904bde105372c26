"""What a person would read on a dashboard: Prometheus's real answers, put through Grafana's npm packages.

The frames are built here, in the shape that Grafana's Prometheus data source gives them.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from support.dashboards import load, panels, queries
from support.programs import need
from trainmon.up.bundle import BUNDLE

MODULES = BUNDLE / ".venv/grafana/node_modules"


def need_grafana_code():
    need("node")
    if not MODULES.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run `.ci/programs test`, which needs npm")


def read(name, prometheus, span, **chosen):
    """Return each panel's content, by its title."""
    dashboard = load(name)
    asked = {query.place: query for query in queries(dashboard, prometheus, span, **chosen)}
    given = []
    for panel in panels(dashboard):
        frames = []
        for target in panel["targets"]:
            answer = prometheus.answer(asked[f"{panel['title']} {target['refId']}"])
            if target.get("format") == "table":
                frames.append(_table(answer, target["refId"], several=len(panel["targets"]) > 1))
            else:
                frames += [_curve(series, target) for series in answer]
        given.append({"panel": panel, "frames": frames})
    done = subprocess.run(
        ["node", Path(__file__).with_name("grafana") / "read_panels.cjs"],
        input=json.dumps(given),
        env=os.environ | {"NODE_PATH": str(MODULES), "LC_ALL": "en_US.UTF-8"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return dict(zip((each["panel"]["title"] for each in given), json.loads(done.stdout), strict=True))


def _points(series):
    return series.get("values") or [series["value"]]


def _field(name, kind, values, **more):
    return {
        "name": name,
        "type": kind,
        "config": {},
        "samples" if kind == "number" else "values": values,
    } | more


def _table(answer, letter, *, several):
    if not (answer or several):
        return {"refId": letter, "fields": [], "length": 0}
    rows = sorted(
        ((*point, series["metric"]) for series in answer for point in _points(series)), key=lambda row: row[0]
    )
    labels = dict.fromkeys(label for series in answer for label in sorted(series["metric"]))
    fields = [
        _field("Time", "time", [1000 * row[0] for row in rows]),
        *(_field(label, "string", [row[2].get(label, "") for row in rows]) for label in labels),
        _field(f"Value #{letter}" if several else "Value", "number", [row[1] for row in rows]),
    ]
    return {"refId": letter, "fields": fields, "length": len(rows)}


def _curve(series, target):
    times, values = zip(*_points(series), strict=True)
    legend = re.sub(r"{{(\w+)}}", lambda found: series["metric"].get(found[1], ""), target["legendFormat"])
    fields = [
        _field("Time", "time", [1000 * each for each in times]),
        _field("Value", "number", values, labels=series["metric"], config={"displayNameFromDS": legend}),
    ]
    return {"refId": target["refId"], "fields": fields, "length": len(times)}
