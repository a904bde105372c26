"""Who gets into real Prometheus and Alertmanager under `trainmon up`, and at the relay."""

import json
import subprocess
import time

import pytest
import yaml

from support.exporter import request, trainmon, wait_for
from support.programs import need, need_stack
from support.stack import TIMEOUT, Up, Webhook, hurried_trainmon, listening
from trainmon.sources.login import Endpoint, basic_auth
from trainmon.sources.prometheus_api import Prometheus
from trainmon.up.bundle import BUNDLE
from trainmon.up.login import write_login

TOKEN = " 口令 $a:'b\" #" + "x" * 80
RULE = "groups: [{name: mine, rules: [{alert: Mine, expr: trigger}]}]"


@pytest.fixture(scope="module")
def webhook():
    with Webhook() as started:
        yield started


@pytest.fixture(scope="module")
def stack(tmp_path_factory, webhook):
    """Its data directory is from an earlier start, which had no token."""
    need_stack()
    directory = tmp_path_factory.mktemp("login")
    command = hurried_trainmon(directory / "bundle")
    (directory / "bundle/prometheus/rules/mine.yml").write_text(RULE)
    (directory / "data [1]").mkdir()
    earlier = write_login(directory / "data [1]/login", None)
    env = {"TRAINMON_TOKEN": TOKEN, "TRAINMON_WEBHOOK_URL": webhook.url}
    with Up(directory, env=env, trainmon=command) as started:
        started.wait_until_ready()
        assert started.password == earlier
        yield started


def test_an_alert_passes_every_login_on_its_way_to_the_chat(stack, webhook):
    # An alert that fires before Prometheus has found Alertmanager is sent a minute later.
    wait_for(lambda: stack.api("alertmanagers")["activeAlertmanagers"], TIMEOUT)
    prometheus = Prometheus(stack.bare_url("prometheus"), stack.data_dir)
    prometheus.write([({"__name__": "trigger"}, [(int(1000 * time.time()), 1)])])
    wait_for(lambda: any(each["labels"]["alertname"] == "Mine" for each in webhook.alerts), TIMEOUT)
    wait_for(lambda: stack.query("sum(up)") == {None: 3}, TIMEOUT)


@pytest.mark.parametrize("headers", [{}, {"Authorization": basic_auth("trainmon", "guess")}])
def test_another_user_is_refused_everywhere(stack, headers):
    (relay,) = (child for child in stack.children() if child.cmdline()[-1] == "relay")
    ((_, port),) = listening(relay)
    prometheus, alertmanager, exporter = map(stack.bare_url, ("prometheus", "alertmanager", "exporter"))
    reads = [f"{prometheus}/api/v1/query?query=up", f"{prometheus}/federate", f"{alertmanager}/api/v2/alerts"]
    writes = [f"{prometheus}/api/v1/write", f"{exporter}/api/silences", f"http://127.0.0.1:{port}/alerts"]
    writes += [f"{alertmanager}/{path}" for path in ("api/v1/alerts", "api/v2/alerts", "api/v2/silences")]
    assert {request(url, headers=headers)[0] for url in reads} == {401}
    assert {request(url, b"[]", headers=headers)[0] for url in writes} == {401}
    assert {path.stat().st_mode & 0o777 for path in (stack.data_dir / "login").iterdir()} == {0o600}


def test_promql_needs_no_password_typed(stack):
    def query(*arguments):
        url = stack.bare_url("prometheus")
        return trainmon("query", "--prometheus-url", url, "--data-dir", stack.data_dir, *arguments)

    assert query('label_replace(vector(2), "run", "训练", "", "")').stdout == '{run="训练"} 2\n'
    assert query("vector(2)[1s:1s]").stdout.startswith("{} 2 @")
    assert json.loads(query("--json", "1 + 1").stdout)["result"][1] == "2"
    assert query("no_such_series").stderr == "No series matches.\n"
    broken = query("1 +")
    assert (broken.returncode, "parse error" in broken.stderr) == (1, True)


def test_a_missing_login_is_named_and_a_wrong_one_is_not_shown(stack):
    url = stack.bare_url("prometheus").replace("//", "//trainmon:hush@")
    done = trainmon("query", "up", "--prometheus-url", url)
    assert (done.returncode, "needs a login" in done.stderr, "hush" in done.stderr) == (1, True, False)


@pytest.mark.parametrize(("name", "port"), [("prometheus", 9090), ("alertmanager", 9093)])
def test_composes_health_check_passes_only_on_a_closed_server(stack, name, port):
    """The images have BusyBox's wget."""
    check = yaml.safe_load((BUNDLE / "docker-compose.yml").read_text())["services"][name]["healthcheck"][
        "test"
    ]

    def healthy(server):
        command = check.replace(str(port), str(stack.ports[server]))
        return subprocess.run(f"{need('busybox')} {command}", shell=True).returncode == 0

    assert (healthy(name), healthy("grafana")) == (True, False)


@pytest.mark.parametrize(
    ("host", "sent"),
    [("127.0.0.1", True), ("prometheus", True), ("prometheus.example", False), ("10.0.0.5", False)],
)
def test_the_password_is_only_for_the_stacks_own_hosts(tmp_path, host, sent):
    password = write_login(tmp_path / "login", None)
    assert Endpoint(f"http://{host}:9090", tmp_path)._login() == (
        basic_auth("trainmon", password) if sent else None
    )


def test_an_emptied_password_file_gets_a_new_password(tmp_path):
    first = write_login(tmp_path, None)
    (tmp_path / "password").write_text("")
    assert write_login(tmp_path, None) not in ("", first)
