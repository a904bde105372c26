"""The bundle's files, as the programs that read them see them."""

import configparser
import json
import os
import subprocess

import pytest
import yaml

from support.programs import need
from trainmon.up.bundle import BUNDLE
from trainmon.up.login import write_login


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_prometheus_accepts_its_configuration_and_rules():
    checked = output_of(need("promtool"), "check", "config", BUNDLE / "prometheus/prometheus.yml")
    assert "rules/gpu.yml" in checked


@pytest.mark.parametrize("path", sorted(BUNDLE.glob("prometheus/tests/*.yml")), ids=lambda path: path.name)
def test_rules_pass_their_unit_tests(path):
    assert "SUCCESS" in output_of(need("promtool"), "test", "rules", path)


@pytest.mark.parametrize(
    ("label", "receiver"),
    [
        ("severity=critical", "chat"),
        ("severity=warning", "nobody"),
        ("team=x", "chat"),
        ("alertname=Heartbeat", "heartbeat"),
    ],
)
def test_everything_but_a_warning_is_sent(label, receiver):
    config = f"--config.file={BUNDLE}/alertmanager/alertmanager.yml"
    assert output_of(need("amtool"), "config", "routes", "test", config, label).strip() == receiver


def test_grafana_files_refer_to_each_other():
    grafana = BUNDLE / "grafana"
    (source,) = yaml.safe_load((grafana / "provisioning/datasources/prometheus.yml").read_text())[
        "datasources"
    ]
    scraping = yaml.safe_load((BUNDLE / "prometheus/prometheus.yml").read_text())["global"]
    assert source["jsonData"]["timeInterval"] == scraping["scrape_interval"]

    ini = configparser.ConfigParser()
    ini.read(grafana / "grafana.ini")
    home = grafana / os.path.relpath(ini["dashboards"]["default_home_dashboard_path"], "/etc/grafana")
    (provider,) = yaml.safe_load((grafana / "provisioning/dashboards/trainmon.yml").read_text())["providers"]
    assert home.parent == grafana / os.path.relpath(provider["options"]["path"], "/etc/grafana")
    assert json.loads(home.read_text())["uid"] == "trainmon-overview"


def grafana_environment(data, bind="127.0.0.1", **variables):
    data.mkdir(exist_ok=True)
    write_login(data / "login", None)
    env = {"PATH": os.defpath, "GF_PATHS_DATA": str(data), "TRAINMON_LOGIN_DIR": str(data / "login")}
    env |= {"TRAINMON_BIND": bind, **variables}
    lines = output_of("sh", BUNDLE / "grafana/start.sh", "env", env=env).splitlines()
    return dict(line.split("=", 1) for line in lines)


def test_grafana_password_is_generated_once_and_kept_private(tmp_path):
    first, again, other = (
        grafana_environment(tmp_path / name)["GF_SECURITY_ADMIN_PASSWORD"] for name in "aab"
    )
    assert first == again != other
    assert len(first) == 32
    assert (tmp_path / "a/admin-password").stat().st_mode & 0o777 == 0o600


def test_grafana_takes_the_users_password_as_typed(tmp_path):
    env = grafana_environment(tmp_path, TRAINMON_GRAFANA_PASSWORD="a $b 'c\\n")
    assert env["GF_SECURITY_ADMIN_PASSWORD"] == "a $b 'c\\n"


@pytest.mark.parametrize(
    ("bind", "variables"),
    [
        ("0.0.0.0", {}),
        ("10.0.0.5", {"TRAINMON_GRAFANA_URL": "http://localhost:3000"}),
        ("::1", {}),
        ("127.0.0.1", {"TRAINMON_HAS_TOKEN": "1"}),
        ("127.0.0.1", {"TRAINMON_GRAFANA_URL": "https://gpu-box/grafana"}),
        ("127.0.0.1", {"TRAINMON_GRAFANA_URL": "http://127.0.0.1.example"}),
    ],
)
def test_grafana_needs_a_login_once_others_may_reach_it(tmp_path, bind, variables):
    env = grafana_environment(tmp_path, bind, **variables)
    assert (env["GF_AUTH_ANONYMOUS_ENABLED"], "GF_SERVER_ENFORCE_DOMAIN" in env) == ("false", False)


@pytest.mark.parametrize(
    ("variables", "domain", "root"),
    [
        ({"TRAINMON_GRAFANA_PORT": "3300"}, "127.0.0.1", "http://127.0.0.1:3300"),
        ({"TRAINMON_GRAFANA_URL": "http://localhost:3001/"}, "localhost", "http://localhost:3001/"),
    ],
)
def test_grafana_with_no_login_answers_to_one_name(tmp_path, variables, domain, root):
    env = grafana_environment(tmp_path, **variables)
    assert env["GF_AUTH_ANONYMOUS_ENABLED"] == env["GF_SERVER_ENFORCE_DOMAIN"] == "true"
    assert (env["GF_SERVER_DOMAIN"], env["GF_SERVER_ROOT_URL"]) == (domain, root)


@pytest.mark.parametrize("kind", ["alerting", "dashboards", "datasources", "plugins"])
def test_grafana_finds_every_provisioning_directory_that_it_reads(kind):
    files = (BUNDLE / "grafana/provisioning" / kind).glob("*.yml")
    assert {yaml.safe_load(path.read_text())["apiVersion"] for path in files} == {1}
