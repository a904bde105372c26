"""A real `trainmon serve` in a child process, and ways to wait on it."""

import contextlib
import itertools
import os
import random
import socket
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from support.forked import TRAINMON, launch
from trainmon.sources.login import basic_auth

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# A port may lie unused for long, so each worker has its own, below those that the system gives to connections.
_first_port = 10_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8 * 2500
_ports = itertools.cycle(random.Random().sample(range(_first_port, _first_port + 2500), 2500))


def free_port():
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


def wait_for(condition, timeout=30, what=None):
    """Returns the condition's first true value. It asks ever less often, since each scrape costs two processes' time."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s for {what or condition}"
        time.sleep(pause := min(1.3 * pause, 0.25))
    return value


def request(url, data=None, method=None, headers=None):
    """The status and the text of the answer. The address may hold a login."""
    if (parts := urlsplit(url)).username:
        headers = {"Authorization": basic_auth(parts.username, parts.password)} | (headers or {})
        url = url.replace(f"{parts.username}:{parts.password}@", "")
    try:
        with _direct.open(
            urllib.request.Request(url, data, headers or {}, method=method), timeout=30
        ) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def trainmon(*arguments, timeout=120, **options):
    """Run a command to its end. Its outputs are pipes."""
    readers, writers = zip(os.pipe(), os.pipe(), strict=True)
    with open(writers[0], "w") as stdout, open(writers[1], "w") as stderr:
        process = launch(arguments, stdout, stderr, **options)
    with open(readers[0]) as stdout, open(readers[1]) as stderr, ThreadPoolExecutor() as threads:
        texts = threads.map(lambda stream: stream.read(), (stdout, stderr))
        try:
            return subprocess.CompletedProcess(arguments, process.wait(timeout), *texts)
        finally:
            process.kill()


class Exporter:
    def __init__(self, directory, *arguments, env=None, prefix=(), fork=False):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env, self.process = env or {}, None
        self._program, self._fork = [*prefix, *TRAINMON], fork and not prefix
        self._arguments = [
            *("serve", "--listen", f"127.0.0.1:{self.port}", "--interval", "0.2"),
            *("--data-dir", str(self.directory / "data"), *map(str, arguments)),
        ]
        self.start()

    def restart(self):
        self.stop()
        self.start()

    def start(self):
        assert self.process is None or self.process.poll() is not None, "the last one still runs"
        with (self.directory / "exporter.txt").open("a") as output:
            if self._fork:
                self.process = launch(self._arguments, output, output, env=self.env)
            else:
                command, env = [*self._program, *self._arguments], os.environ | self.env
                self.process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
        wait_for(self._listening, what="the exporter to listen")

    def _listening(self):
        assert self.process.poll() is None, self.output
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(10)
        finally:
            self.kill()

    @property
    def output(self):
        return (self.directory / "exporter.txt").read_text()

    def request(self, path, data=None, method=None, headers=None):
        return request(self.url + path, data, method, headers)

    def scrape(self):
        status, text = self.request("/metrics")
        assert status == 200, text
        return text

    def samples(self, name, **labels):
        """The samples of that exact name that have those labels."""
        lines = "".join(line + "\n" for line in self.scrape().split("\n") if line.startswith(name))
        return [
            sample
            for family in text_string_to_metric_families(lines)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def value(self, name, **labels):
        """The one matching sample's value, or None."""
        samples = self.samples(name, **labels)
        assert len(samples) <= 1, samples
        return samples[0].value if samples else None

    def wait_value(self, expected, name, **labels):
        try:
            wait_for(lambda: self.value(name, **labels) == expected)
        except AssertionError:
            raise AssertionError(
                f"{name}{labels} is not {expected}: {self.samples(name)}\n{self.output}"
            ) from None
