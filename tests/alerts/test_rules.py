"""The rules agree with the code, the tests and the docs. What they do is tested in prometheus/tests/."""

import re

import pytest
import yaml

from trainmon.model import metrics
from trainmon.model.errors import PushError
from trainmon.model.finding import GATHER_SECONDS, KINDS
from trainmon.model.gpu import xid_kind
from trainmon.model.metrics import Metric, Sample
from trainmon.model.runbooks import EVENT_SECONDS, FOR_KIND, RUNBOOKS
from trainmon.monitor.pushgateway_store import PushedGroups
from trainmon.notify import conditions, pacer
from trainmon.up.bundle import BUNDLE
from trainmon.web.page import runbooks_page


def text_of(pattern):
    return [path.read_text() for path in sorted(BUNDLE.glob(pattern))]


FILES = [(BUNDLE / f"prometheus/rules/{name}.yml").read_text() for name in ("gpu", "training", "monitor")]
RULES = [rule for file in FILES for group in yaml.safe_load(file)["groups"] for rule in group["rules"]]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
ROUTING = (BUNDLE / "alertmanager/alertmanager.yml").read_text()


def seconds(duration):
    return int(duration[:-1]) * {"s": 1, "m": 60}[duration[-1]]


def test_every_alert_has_words_a_runbook_and_a_test():
    assert ALERTS.keys() == RUNBOOKS.keys()
    tests, page = "".join(text_of("prometheus/tests/*.yml")), runbooks_page()
    for name, rule in ALERTS.items():
        annotations = rule["annotations"]
        assert annotations["summary"] and annotations["description"]
        assert f'id="{annotations["runbook_url"].partition("/runbooks#")[2]}">{name}<' in page
        assert re.search(rf'alertname(="|: ){name}\b', tests), name
        for field in re.findall(r"{(\w+)}", "".join(RUNBOOKS[name].problem or ())):
            assert field in {*annotations, "gpu", "xid", "instance", "job", "chat"}, name


def test_no_push_can_take_a_recorded_name_or_a_scrape_job():
    jobs = yaml.safe_load((BUNDLE / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    pushes = [("a", rule["record"]) for rule in RULES if "record" in rule]
    for job, name in pushes + [(job["job_name"], "x") for job in jobs]:
        with pytest.raises(PushError):
            PushedGroups().put({"job": job}, [Sample(Metric(name, "gauge", ""), {}, 1)], 0)


def test_every_kind_of_finding_has_its_alert():
    assert set(FOR_KIND) == set(KINDS)
    assert all(f'kind="{kind}"' in ALERTS[name]["expr"] for kind, name in FOR_KIND.items())


def test_rules_and_routes_name_only_what_exists():
    assert set(re.findall(r"(?<![\w:])(?:training|trainmon)_\w+", "".join(FILES))) <= metrics.DECLARED.keys()
    assert set(re.findall(r"\b\w+:\w+:\w+\b", "".join(FILES))) == {
        rule.get("record") for rule in RULES if ":" in rule.get("record", "")
    }
    for names in re.findall(r'alertname=~?"(.+?)"', ROUTING):
        assert all(any(re.fullmatch(pattern, name) for name in ALERTS) for pattern in names.split("|"))


def test_direct_notifications_have_the_rules_thresholds_and_times():
    for name, threshold in conditions.THRESHOLDS.items():
        assert float(re.search(r"> ([\d.]+)", ALERTS[name]["expr"])[1]) == threshold
        assert seconds(ALERTS[name]["for"]) == conditions.HOLD_SECONDS
        assert seconds(ALERTS[name]["keep_firing_for"]) == conditions.LINGER_SECONDS
    assert f"< {conditions.THRESHOLDS[conditions.FULL]}\n" in ALERTS["GpuMemoryOnlyCache"]["expr"]
    route = yaml.safe_load(ROUTING)["route"]
    assert seconds(route["group_wait"]) >= GATHER_SECONDS
    assert seconds(route["group_interval"]) == pacer.QUIET_SECONDS < EVENT_SECONDS
    assert seconds(route["routes"][-1]["group_interval"]) == pacer.QUIET_ENDS_SECONDS <= 30
    assert set(map(float, re.findall(r"time\(\) - (\d+)", "".join(FILES)))) == {EVENT_SECONDS}


def test_serious_xids_are_the_same_on_dcgm_exporters_series():
    listed = re.search(r'xid=~"(.+?)"', ALERTS["GpuSeriousXid"]["expr"])[1].split("|")
    assert list(map(int, listed)) == [code for code in range(300) if xid_kind(code).severity == "critical"]
