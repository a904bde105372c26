"""The compose profile `demo`, and as much of `make test-compose` as needs no Docker engine."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from support.browser import chromium
from support.compose_stack import ERROR, HEADER, MESSAGE, ROW, ComposeStack, drawing_faults
from support.exporter import wait_for
from support.programs import need
from trainmon.up.bundle import BUNDLE, ONLY_FOR_COMPOSE


@pytest.fixture
def config(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TRAINMON_FEISHU_SECRET", "the-users-own")
        stack = ComposeStack()
        resolved = json.loads(stack.compose("config", "--format=json"))
    assert resolved["name"] != "trainmon"
    assert "the-users-own" not in str(resolved)
    assert stack.grafana.endswith(":" + resolved["services"]["grafana"]["ports"][0]["published"])
    assert stack.demo.endswith(":" + resolved["services"]["demo"]["ports"][0]["published"])
    return resolved


def test_the_demo_has_its_own_prometheus_in_the_same_grafana(config):
    services = config["services"]
    assert {name for name in services if services[name].get("profiles")} == {"demo", "demo-prometheus"}
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", ())} == {"127.0.0.1"}
    assert "volumes" not in services["demo"]
    mounts = {each["target"]: Path(each["source"]) for each in services["demo-prometheus"]["volumes"]}

    settings = mounts["/etc/prometheus"] / "prometheus.yml"
    subprocess.run([need("promtool"), "check", "config", settings], check=True)
    scraping = yaml.safe_load(settings.read_text())
    assert "alerting" not in scraping
    assert scraping["scrape_configs"][0]["static_configs"] == [{"targets": ["demo:9400"]}]
    (rules,) = map(Path, scraping["rule_files"])
    assert any(mounts[str(rules.parent)].glob(rules.name))

    (source,) = yaml.safe_load((BUNDLE / ONLY_FOR_COMPOSE).read_text())["datasources"]
    assert (source["uid"], source["url"]) == ("trainmon-demo", "http://demo-prometheus:9090")


def test_the_demo_services_variables_start_the_demo(config, serve):
    exporter = serve(env=config["services"]["demo"]["environment"] | {"TRAINMON_OWN_CONTAINER": "1"})
    wait_for(lambda: len({each.labels["run"] for each in exporter.samples("training_step")}) == 5)
    wait_for(lambda: exporter.samples("training_host_memory_bytes"))
    assert len(exporter.samples("DCGM_FI_DEV_GPU_UTIL", Hostname="demo", modelName="Simulated GPU")) == 8
    assert exporter.value("trainmon_chats_configured") == 0


def test_a_page_is_searched_for_panels_that_did_not_draw():
    """On a page of our own making, which has only Grafana's selectors."""
    bodies = {
        "Drawn": "<canvas></canvas>",
        "Empty": f'<p data-testid="{MESSAGE}">Not logged</p>',
        "Unsorted": f'<p data-testid="{MESSAGE}">Values must be in ascending order</p>',
        "Bad query": f'<button data-testid="{ERROR}"></button>',
    }
    drawn = {"type": "stat", "fieldConfig": {"defaults": {"noValue": "Not logged"}}}
    *shown, folded = (drawn | {"title": title} for title in bodies)
    row = {"type": "row", "title": "More", "collapsed": True, "panels": [folded]}
    *sections, hidden = (
        f'<section data-testid="{HEADER}{title}">{title}{body}</section>' for title, body in bodies.items()
    )
    with chromium() as browser:
        page = browser.new_page()
        page.set_content(
            f'{"".join(sections)}<details><summary data-testid="{ROW}More">More</summary>{hidden}</details>'
        )
        faults = drawing_faults(page, {"panels": [*shown, row]})
    assert faults == ["Values must be in ascending order", "Bad query"]
