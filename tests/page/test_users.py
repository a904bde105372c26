"""Two real users share a host with an exporter that has no token."""

import contextlib
import json
import os
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

from support.bots import Bots
from support.exporter import TRAINMON, Exporter, free_port, request, wait_for
from support.programs import need
from support.pushes import Pusher, api
from support.scripts import script
from trainmon.sources.host.users import user_name

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
ALICE, BOB = 4001, 4002
JOB = """
    import sys
    for step in range(1, 11):
        print(f"step {step} loss {1 / step:.4f}")
    raise ValueError(f"PRIVATE {sys.argv[2]}")
"""
# It does what `ssh -L` does for its user.
TUNNEL = """
import asyncio, sys
async def copy(reader, writer):
    while data := await reader.read(2**16):
        writer.write(data)
    writer.close()
async def forward(reader, writer):
    answers, requests = await asyncio.open_connection("127.0.0.1", int(sys.argv[2]))
    await asyncio.gather(copy(reader, requests), copy(answers, writer), return_exceptions=True)
async def main():
    server = await asyncio.start_server(forward, "127.0.0.1", int(sys.argv[1]))
    print(flush=True)
    await server.serve_forever()
asyncio.run(main())
"""


def as_user(uid, home):
    """Python and the test's directory may lie where only root can go, so the user keeps that one right."""
    rights = ["--clear-groups", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    return [
        need("setpriv"),
        f"--reuid={uid}",
        f"--regid={uid}",
        *rights,
        "env",
        f"XDG_STATE_HOME={home / str(uid)}",
    ]


class User:
    def __init__(self, uid, directory, exporter, held):
        self.name, self._directory, self._prefix = user_name(uid), directory, as_user(uid, directory)
        self._exporter, port = exporter, free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [*self._prefix, sys.executable, "-c", TUNNEL, str(port), str(exporter.port)]
        tunnel = held.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        held.callback(tunnel.kill)
        tunnel.stdout.readline()

    def request(self, path, data=None, method=None):
        return request(self.url + path, data, method)

    def run(self, *command, env=None):
        env = os.environ | {"TRAINMON_URL": self._exporter.url} | (env or {})
        return subprocess.run(
            [*self._prefix, *map(str, command)], env=env, cwd=self._directory, capture_output=True, text=True
        )

    def crash(self, word):
        return self.run(
            *TRAINMON, "run", "--name=sft", sys.executable, script(self._directory, JOB), "--data", word
        )


@pytest.fixture
def host(serve, tmp_path):
    (tmp_path / "logs").mkdir()
    exporter = serve("--logdir", tmp_path / "logs")
    with contextlib.ExitStack() as held:
        yield exporter, *(User(uid, tmp_path, exporter, held) for uid in (ALICE, BOB))


def test_a_name_is_each_users_own_and_so_is_what_a_run_holds(host, visit):
    exporter, alice, bob = host
    alice.crash("apples")
    bob.run(*TRAINMON, "run", "--name=sft", "true")
    runs = {run["name"]: run for run in api(exporter, "status")["runs"]}
    assert {name: (run["user"], run["attempt"]) for name, run in runs.items()} == {
        "sft": (alice.name, 1),
        f"{bob.name}/sft": (bob.name, 1),
    }
    assert [each.run(*TRAINMON, "wait", "sft").returncode for each in (alice, bob)] == [1, 0]
    assert bob.run(*TRAINMON, "wait", f"{alice.name}/sft").returncode == 1

    hers = runs["sft"]["id"]
    reads = ["overview", "runs", "status", f"run?id={hers}", "run/alerts?name=sft", f"run/console?id={hers}"]
    for user, sees in ((alice, True), (exporter, True), (bob, False)):
        assert ["apples" in user.request(f"/api/{path}")[1] for path in reads] == [sees] * len(reads)
        assert ("apples" in user.request("/api/table", b'{"columns": ["setting:data"]}')[1]) == sees
    assert bob.request("/metrics")[0] == bob.request(f"/api/run/points?id={hers}&tag=loss")[0] == 200
    changes = [
        (f"/api/run/notes?id={hers}", b'{"title": "x"}', "PUT"),
        (
            "/api/dismiss",
            json.dumps([{"run": "", "id": hers, "kind": "failure", "raised": 1}]).encode(),
            "POST",
        ),
        ("/api/silences", b'{"labels": {"run": "sft"}, "seconds": 60}', "POST"),
        (f"/api/run?id={hers}", None, "DELETE"),
        ("/api/runs", json.dumps([hers]).encode(), "DELETE"),
    ]
    assert [bob.request(*change)[0] for change in changes] == [403] * len(changes)

    page = visit(alice.url, "#/run/sft")
    wait_for(lambda: "PRIVATE apples" in page.content())
    page.close()
    page = visit(bob.url, f"#/run/{alice.name}%2Fsft")
    expect(page.get_by_text("This is another user's run")).to_be_visible()
    assert "apples" not in page.content()
    page.close()
    assert bob.request("/api/run?name=sft", None, "DELETE")[0] == 200
    assert [run["id"] for run in api(exporter, "status")["runs"]] == [hers]


def test_nobody_gets_a_log_by_naming_it_or_a_run_by_naming_its_user(host, tmp_path):
    exporter, alice, bob = host
    log = tmp_path / "logs/hers.log"
    Pusher(bob, "thief", user=alice.name, log_dirs=[str(log)], started=time.time() - 60).train([1])
    alice.run("sh", "-c", f"{sys.executable} {script(tmp_path, JOB)} --data apples > {log} 2>&1")
    wait_for(lambda: "apples" in alice.request("/api/run/console?name=hers")[1])
    assert api(exporter, "run", name="thief")["user"] == bob.name
    assert "apples" not in bob.request("/api/run/console?name=thief")[1]
    assert bob.request("/api/run/console?name=hers")[0] == 403


@pytest.mark.parametrize("how", ["run", "client"])
def test_a_job_does_not_report_to_another_persons_exporter_by_chance(tmp_path, how):
    with Bots() as bots, contextlib.ExitStack() as held:
        hers = Exporter(tmp_path / "hers", env=bots.env("wecom"), prefix=as_user(ALICE, tmp_path))
        held.callback(hers.stop)
        bob = User(BOB, tmp_path, hers, held)
        start = f"from trainmon.client import exporter_client as e; e.DEFAULT_URL = {hers.url!r}; "
        command = {
            "run": [start + "from trainmon.cli.main import main; main()", "run", "false"],
            "client": [start + "import trainmon; trainmon.init('sft').log({'loss': 1.0}); 1 / 0"],
        }[how]
        done = bob.run(sys.executable, "-c", *command, env=bots.env("feishu") | {"TRAINMON_URL": ""})
        assert f"{user_name(ALICE)}'s, and TRAINMON_URL does not name it" in done.stderr
        bots.wait_about("Training failed", "feishu")
        assert api(hers, "status")["runs"] == []
    assert bots.texts["wecom"] == []


def test_where_nobody_can_be_told_apart_two_users_need_the_login(tmp_path, visit):
    """Behind compose's ports, the kernel sees no caller. This exporter stands in for that."""
    (tmp_path / "password").write_text("hush\n")
    blind = (
        "import sys; from trainmon.web import viewers; viewers.peer_uid = lambda *_: None; del sys.argv[1:4]"
    )
    prefix = [sys.executable, "-c", f"{blind}; from trainmon.cli.main import main; main()"]
    exporter = Exporter(tmp_path / "exporter", env={"TRAINMON_LOGIN_DIR": str(tmp_path)}, prefix=prefix)
    try:
        Pusher(exporter, "sft", "a", user="alice").train([1], about={"config": {"data": "apples"}})
        assert exporter.request("/api/run/console?name=sft")[0] == 200
        Pusher(exporter, "sft", "b", user="bob").train([1])
        for _ in range(2):
            assert exporter.request("/api/run/console?name=sft")[0] == 401
            assert "apples" not in exporter.request("/api/run?name=sft")[1]
            exporter.stop()
            exporter.start()
        assert (
            request(exporter.url.replace("//", "//trainmon:wrong@") + "/api/run/console?name=sft")[0] == 401
        )
        page = visit(exporter.url, http_credentials={"username": "trainmon", "password": "hush"})
        page.get_by_text("Log in to see").click()
        wait_for(
            lambda: "apples" in page.evaluate("fetch('api/run?name=sft').then((answer) => answer.text())")
        )
        page.close()
    finally:
        exporter.stop()
