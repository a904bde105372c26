"""`trainmon up` as a user runs it, and a webhook for it to call."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode

import psutil
import yaml

from support.exporter import TRAINMON, free_port, request, wait_for
from trainmon.up.bundle import BUNDLE, PARTS

TIMEOUT = 60


class Up:
    """Starts at once, on free ports, with its files in `directory`. Use it in a `with` block."""

    def __init__(self, directory, *args, env=None, trainmon=TRAINMON):
        self.ports = {name: free_port() for name in ("exporter", "prometheus", "alertmanager", "grafana")}
        self.data_dir = directory / "data [1]"  # a name that a shell or a glob would trip over
        self._log = directory / f"up-{self.ports['exporter']}.log"
        command = [
            *trainmon,
            "up",
            f"--data-dir={self.data_dir}",
            f"--listen=127.0.0.1:{self.ports['exporter']}",
        ]
        command += [f"--{name}-port={port}" for name, port in self.ports.items() if name != "exporter"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, args)],
                cwd=directory,
                env=os.environ | (env or {}),
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        self.process.terminate()
        self.process.wait(TIMEOUT)
        print(self.output)  # pytest shows it when the test fails

    @property
    def output(self):
        return self._log.read_text()

    def wait_until_ready(self, names=("The exporter", "The relay", "Prometheus", "Alertmanager")):
        def ready():
            assert self.process.poll() is None, self.output
            return all(f"{name} is at" in self.output for name in names)

        wait_for(ready, timeout=TIMEOUT)

    @property
    def password(self):
        return (self.data_dir / "login/password").read_text().strip()

    def bare_url(self, name):
        return f"http://127.0.0.1:{self.ports[name]}"

    def url(self, name):
        """With the login, for a server that needs it."""
        login = f"trainmon:{self.password}@" if name in ("prometheus", "alertmanager") else ""
        return f"http://{login}127.0.0.1:{self.ports[name]}"

    def request(self, path, data=None):
        """To the exporter."""
        return request(self.url("exporter") + path, data)

    def get(self, name, path, **query):
        status, text = request(f"{self.url(name)}{path}?{urlencode(query)}")
        assert status == 200, text
        return text

    def api(self, path, **query):
        return json.loads(self.get("prometheus", f"/api/v1/{path}", **query))["data"]

    def query(self, expression, by=None, **options):
        """Prometheus's answer, as values by one label."""
        result = self.api("query", query=expression, **options)["result"]
        values = {series["metric"].get(by): float(series["value"][1]) for series in result}
        assert len(values) == len(result), result
        return values

    def children(self):
        return psutil.Process(self.process.pid).children()

    def listener(self, name):
        """The child that listens on this server's port, or None."""
        for child in self.children():
            with suppress(psutil.Error):
                if any(port == self.ports[name] for _host, port in listening(child)):
                    return child
        return None


def listening(process):
    return {tuple(each.laddr) for each in process.net_connections() if each.status == psutil.CONN_LISTEN}


class Webhook(HTTPServer):
    """Keeps the alerts that the relay posts to `url`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _KeepAlerts)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.alerts = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_error):
        self.shutdown()
        self.server_close()


class _KeepAlerts(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.alerts += json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"]
        self.send_response(200)
        self.end_headers()


def hurried_trainmon(directory, keep=()):
    """The command for a trainmon whose bundle is a copy with short waits. Memory keeps its five quiet minutes."""
    for part in PARTS:
        shutil.copytree(BUNDLE / part, directory / part)
    for path in (each for each in (directory / "prometheus").rglob("*.yml") if each.name not in keep):
        text = re.sub(r"\b(for|scrape_interval|evaluation_interval): \w+", r"\1: 500ms", path.read_text())
        path.write_text(
            text.replace("offset 5s", "offset 1s").replace("keep_firing_for: 90s", "keep_firing_for: 1s")
        )
    path = directory / "alertmanager/alertmanager.yml"
    config = yaml.safe_load(path.read_text())
    route = config["route"]
    route["routes"][-1]["group_interval"] = "1s"
    route["routes"].append(
        {"matchers": ['alertname="GpuMemoryHigh"'], "group_interval": route["group_interval"]}
    )
    route |= {"group_wait": "1s", "group_interval": "1s"}
    path.write_text(yaml.safe_dump(config))
    start = (
        "import pathlib, sys; from trainmon.up import bundle; bundle.BUNDLE = pathlib.Path(sys.argv.pop(1))"
    )
    return [sys.executable, "-c", f"{start}; from trainmon.cli.main import main; main()", directory]
