"""Every state against every event."""

import itertools

import pytest

from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding, Localized
from trainmon.monitor.run import lifecycle as events
from trainmon.monitor.run.lifecycle import TRANSITIONS, RunLifecycle

# Each row is a state, and each column an event. A cell is the next state, or `-` if the event is ignored.
TABLE = """
| | Launched | Progress | Paused | Stalled | Finished | Stopped | Ended | Failed |
| running | running | running | paused | stalled | finished | stopped | ended | failed |
| paused | running | running | paused | stalled | finished | stopped | ended | failed |
| stalled | running | running | paused | stalled | finished | stopped | ended | failed |
| ended | running | running | - | - | finished | stopped | - | failed |
| finished | running | - | - | - | - | - | - | failed |
| stopped | running | - | - | - | - | - | - | - |
| failed | running | - | - | - | - | - | - | failed |
"""
ROWS = [[cell.strip() for cell in line.split("|")[1:-1]] for line in TABLE.strip().splitlines()]
EVENTS = ROWS[0][1:]
EXPECTED = {row[0]: dict(zip(EVENTS, row[1:], strict=True)) for row in ROWS[1:]}
LEADS_TO = {state: event for event, state in EXPECTED["running"].items()}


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


def test_the_table_has_every_state_and_event():
    assert EXPECTED.keys() == TRANSITIONS.keys()
    assert set(EVENTS) == {each.__name__ for each in events.Event.__subclasses__()}


@pytest.mark.parametrize(("state", "name"), [*itertools.product(EXPECTED, EVENTS)])
def test_each_event_in_each_state(state, name):
    lifecycle, expected = lifecycle_in(state), EXPECTED[state][name]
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
