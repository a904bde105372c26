"""The dashboards' JSON, without a server."""

import subprocess
import sys

import pytest
import yaml

from support import dashboard_checks as checks
from support.dashboards import DIRECTORY, NAMES, load, panels
from trainmon.model.diagnosis import CAUSES
from trainmon.model.finding import KINDS
from trainmon.model.run import STATES
from trainmon.up.bundle import BUNDLE


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the SDK needs Python 3.11")
def test_the_json_is_what_the_generator_writes(tmp_path):
    subprocess.run([sys.executable, "-B", "-m", "grafana.generator", tmp_path], cwd=BUNDLE, check=True)
    fresh, committed = (
        {path.name: path.read_bytes() for path in each.iterdir()} for each in (tmp_path, DIRECTORY)
    )
    stale = [name for name in fresh | committed if fresh.get(name) != committed.get(name)]
    assert not stale, "run `make dashboards`"


def test_the_uids_that_messages_link_to_are_fixed():
    expected = {f"trainmon-{name}" for name in ("overview", "run", "compare", "gpus", "cluster")}
    assert {load(name)["uid"] for name in NAMES} == expected
    assert "run" in checks.variables(load("run"))


@pytest.mark.parametrize("name", NAMES)
def test_no_check_finds_a_fault(name):
    dashboard = load(name)
    assert [fault for check in checks.CHECKS for fault in check(dashboard)] == []
    (source,) = yaml.safe_load((BUNDLE / "grafana/provisioning/datasources/prometheus.yml").read_text())[
        "datasources"
    ]
    assert checks.variables(dashboard)["datasource"]["current"]["value"] == source["uid"]


def test_every_state_finding_and_cause_has_a_word_and_a_colour():
    (mapping,) = panels(load("run"))[0]["fieldConfig"]["defaults"]["mappings"]
    known = {value for value, each in mapping["options"].items() if each["color"] and each["text"]}
    assert known >= {
        *STATES,
        *(f"critical {kind}" for kind in KINDS),
        *(f"failed {each}" for each in CAUSES),
    } - {"running"}


def test_the_first_screen_of_run_holds_the_verdict_and_the_curves():
    dashboard = load("run")
    # A laptop shows about 16 rows of the grid.
    above = [
        each["title"] for each in dashboard["panels"] if each["gridPos"]["y"] + each["gridPos"]["h"] <= 16
    ]
    assert above == [
        *("Health", "Loss or reward", "Score", "Progress", "Time left"),
        *("Loss or reward against step", "Score against step"),
    ]
    assert "/monitor#/run/" in dashboard["links"][0]["url"]
    assert "Weights and gradients" in [each["title"] for each in dashboard["panels"] if each.get("collapsed")]
    assert [each["title"] for each in panels(load("gpus"))[:2]] == ["XIDs", "Errors and links"]


# A check, where in the Run dashboard to break it (from a panel's title, or from the top), and with what.
BREAKS = [
    (checks.units, "Progress/fieldConfig/defaults/unit", "percentage"),
    (checks.units, "Accuracy/fieldConfig/defaults/unit", None),
    (checks.units, "This run's GPUs/fieldConfig/overrides/0/properties/0/value", "degC"),
    (checks.transformations, "Score against step/transformations/0/id", "Merge"),
    (checks.panel_types, "Findings/type", "statetimeline"),
    (checks.datasources, "Health/datasource/uid", "${DS_PROMETHEUS}"),
    (checks.datasources, "Health/targets/0/datasource/uid", "trainmon-prometheus"),
    (checks.datasources, "annotations/list/0/datasource", None),
    (checks.datasources, "templating/list/0/query", "loki"),
    (checks.ids, "Step/id", 2),
    (checks.ids, "Step/id", None),
    (checks.ids, "Accuracy/targets/1/refId", "A"),
    (checks.ids, "version", None),
    (checks.layout, "Step/gridPos/x", 2),
    (checks.layout, "Time left/gridPos/w", 5),
    (checks.wording, "Step/description", ""),
    (checks.wording, "Step/fieldConfig/defaults/noValue", None),
    (checks.wording, "GPU memory/targets/0/legendFormat", "GPU {{gpu}}"),
    (checks.matchers, "Step/targets/0/expr", 'training_step{run=~"$run"}'),
    (checks.matchers, "Step/targets/0/expr", 'training_step{run="$run"}'),
    (checks.matchers, "Step/targets/0/expr", 'training_scalar{tag="$tag"}'),
    (checks.matchers, "Step/targets/0/expr", 'training_step{run="$name"}'),
    (checks.links, "links/0/url", "/d/trainmon-home?var-datasource=${datasource}"),
    (checks.links, "links/0/url", "/d/trainmon-gpus"),
    (checks.links, "links/0/url", "/d/trainmon-run?var-datasource=${datasource}&var-run=${__value.raw}"),
]


@pytest.mark.parametrize(("check", "path", "value"), BREAKS)
def test_each_check_fails_on_a_broken_dashboard(check, path, value):
    dashboard = load("run")
    *steps, last = path.split("/")
    place = dashboard | {panel["title"]: panel for panel in panels(dashboard)} if steps else dashboard
    for step in steps:
        place = place[int(step) if step.isdigit() else step]
    place[last] = value
    assert [each for each in checks.CHECKS if any(each(dashboard))] == [check]


def test_every_check_is_shown_to_fail():
    assert {check for check, _path, _value in BREAKS} == set(checks.CHECKS)
