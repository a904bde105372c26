"""Every state against every event, with the docs' table as the expectation."""

import itertools
from pathlib import Path

import pytest

from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding, Localized
from trainmon.monitor.run import lifecycle as events
from trainmon.monitor.run.lifecycle import TRANSITIONS, RunLifecycle

PAGE = (Path(__file__).parents[2] / "docs/lifecycle.md").read_text()
ROWS = [
    [cell.strip(" *") for cell in line.split("|")[1:-1]]
    for line in PAGE.splitlines()
    if line.count("|") == 10
]
EVENTS = ROWS[0][1:]
DOCUMENTED = {row[0]: dict(zip(EVENTS, row[1:], strict=True)) for row in ROWS[2:]}
LEADS_TO = {state: event for event, state in DOCUMENTED["running"].items()}


def finding(kind):
    return Finding(kind, "critical", 1, Localized("", ""))


def event(name, time):
    details = {
        "Progress": [time],
        "Stalled": [finding("stall")],
        "Stopped": ["SIGINT"],
        "Failed": [Diagnosis(), finding("failure")],
    }
    return getattr(events, name)(time, *details.get(name, ()))


def lifecycle_in(state):
    lifecycle = RunLifecycle()
    lifecycle.findings.update(finding("non_finite"), 1)
    lifecycle.apply(event(LEADS_TO[state], 1))
    assert lifecycle.status == state
    return lifecycle


def test_the_docs_show_every_state_and_event():
    assert DOCUMENTED.keys() == TRANSITIONS.keys()
    assert set(EVENTS) == {each.__name__ for each in events.Event.__subclasses__()}


@pytest.mark.parametrize(("state", "name"), [*itertools.product(DOCUMENTED, EVENTS)])
def test_each_event_in_each_state(state, name):
    lifecycle, expected = lifecycle_in(state), DOCUMENTED[state][name]
    before = dict(vars(lifecycle)), lifecycle.findings.changes
    assert lifecycle.apply(event(name, 2)) == (expected != "-")
    if expected == "-":
        assert (vars(lifecycle), lifecycle.findings.changes) == before
        return
    assert lifecycle.status == expected
    assert lifecycle.attempt == (2 if name == "Launched" else 1)
    assert lifecycle.over == (expected in ("finished", "stopped", "ended", "failed"))
    assert (lifecycle.failure is not None) == (expected == "failed")
    assert lifecycle.health == ("ok" if name == "Launched" else "critical")
    active = {each.finding.kind for each in lifecycle.findings.episodes if lifecycle.is_active(each)}
    assert ("stall" in active, "failure" in active) == (expected == "stalled", expected == "failed")
