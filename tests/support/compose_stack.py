"""The compose stack as a project of its own, on free loopback ports, and its Grafana."""

import json
import os
import subprocess
import sys

from support.dashboards import Prometheus, panels
from support.exporter import free_port, request
from support.programs import need_compose
from trainmon.up.bundle import BUNDLE

# Grafana's own selectors for end-to-end tests.
HEADER = "data-testid Panel header "
ROW = "data-testid dashboard-row-title-"
ERROR = "data-testid Panel status error"
MESSAGE = "data-testid Panel data error message"


def set_up(service, directory, user=None, prefix=()):
    """Run the command of the service `setup`, with its volumes as folders of `directory`."""
    *shell, line, own_user = service["command"]
    (directory / "data").mkdir(exist_ok=True)
    for old, new in {" /": f" {directory}/", "$$": "$", "python ": f"{sys.executable} "}.items():
        line = line.replace(old, new)
    env = os.environ | {name: value for name, value in service["environment"].items() if value}
    subprocess.run([*prefix, *shell, line, user or own_user], env=env, check=True)


class ComposeStack:
    """It reads no .env, so nothing of the user's stack or chats is touched."""

    def __init__(self):
        names = ("PORT", "GRAFANA_PORT", "PROMETHEUS_PORT", "ALERTMANAGER_PORT", "DEMO_PORT")
        self._ports = {f"TRAINMON_{name}": str(free_port()) for name in names}
        self._command = [
            *need_compose(),
            f"--project-name=trainmon-test-{os.getpid()}",
            f"--env-file={os.devnull}",
        ]
        self._command += [f"--file={BUNDLE / 'docker-compose.yml'}", "--profile=demo"]
        self.grafana, self.demo = (
            f"http://127.0.0.1:{self._ports[f'TRAINMON_{name}_PORT']}" for name in ("GRAFANA", "DEMO")
        )

    def compose(self, *arguments):
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TRAINMON_", "COMPOSE_"))
        }
        done = subprocess.run(
            [*self._command, *arguments], env=env | self._ports, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def dashboard(self, name):
        status, text = request(f"{self.grafana}/api/dashboards/uid/trainmon-{name}")
        assert status == 200, text
        return json.loads(text)["dashboard"]

    def prometheus(self, uid):
        return Prometheus(f"{self.grafana}/api/datasources/proxy/uid/{uid}")


def drawing_faults(page, dashboard):
    """Panels that show an error, or a message other than their own reason for being empty."""
    for row in dashboard["panels"]:
        if row.get("collapsed"):  # Grafana draws its panels only once it is opened.
            page.get_by_test_id(ROW + row["title"]).click()
    for panel in panels(dashboard):
        if "$" not in panel["title"]:
            page.get_by_test_id(HEADER + panel["title"]).first.wait_for()
    page.wait_for_load_state("networkidle")
    reasons = {panel["fieldConfig"]["defaults"]["noValue"] for panel in panels(dashboard)}
    faults = [text for text in page.get_by_test_id(MESSAGE).all_inner_texts() if text not in reasons]
    failed = page.locator(f'[data-testid^="{HEADER}"]', has=page.get_by_test_id(ERROR))
    return faults + [each.get_attribute("data-testid").removeprefix(HEADER) for each in failed.all()]
