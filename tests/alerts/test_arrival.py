"""However a job is started, and wherever a chat is set, each right chat gets exactly one message."""

import asyncio
import itertools
import os
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from support.exporter import TRAINMON, free_port, trainmon, wait_for
from support.scripts import python, script
from trainmon.client.outcomes import state_directory
from trainmon.notify.alert import Alert
from trainmon.notify.chat_settings import usable_chats
from trainmon.notify.message import Links
from trainmon.notify.notifier import Notifier
from trainmon.notify.unsent import files_of

JOB = """
    import os, signal, sys, time
    if "client" in sys.argv:
        import trainmon
        trainmon.init("job")
    for step in range(1, 11):
        print(f"step {step} loss {1 / step:.4f}", flush=True)
        if "client" in sys.argv:
            trainmon.log({"loss": 1 / step}, step)
    open("ready", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
    if "kill" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    raise ValueError("bad row")
"""
# Each has the chats of the job's shell, and those of the exporter. None stands for `--notify off`.
CHATS = {
    "the job's": (["wecom"], []),
    "the job's, and the exporter sends nothing": (["wecom"], None),
    "the exporter's": ([], ["wecom"]),
    "the same": (["wecom"], ["wecom"]),
    "one shared and one each": (["wecom", "feishu"], ["wecom", "dingtalk"]),
}
STARTS = ("run", "client", "watch")
CASES = [
    *itertools.product(STARTS, CHATS, ["up"], ["up"]),
    *itertools.product(STARTS, ["the job's"], ["never up"], ["up", "down"]),
    *itertools.product(STARTS, ["one shared and one each"], ["up"], ["down"]),
    *itertools.product(["run", "client"], ["the same"], ["away at the end"], ["up"]),
]


def start_job(held, directory, how, env, *arguments):
    """Return the processes that the user has started, once the job has trained."""
    command = [sys.executable, script(directory, JOB), how, *arguments]

    def start(*words, log):
        output = held.enter_context((directory / log).open("w"))
        process = psutil.Popen(words, cwd=directory, env=os.environ | env, stdout=output, stderr=output)
        held.callback(process.wait)
        held.callback(lambda: process.poll() is None and process.kill())
        return process

    started = [start(*([*TRAINMON, "run", "--name=job"] if how == "run" else []), *command, log="job.txt")]
    wait_for((directory / "ready").exists)
    if how == "watch":
        started += [
            start(*TRAINMON, "watch", str(started[0].pid), "--name=job", "--interval=0.1", log="watch.txt")
        ]
        wait_for(lambda: "/monitor" in (directory / "watch.txt").read_text())
    return started


def stop_watchers(directory):
    """Each sends what it still has as it stops."""
    watchers = [
        each
        for each in psutil.process_iter(["cmdline"])
        if str(directory / "state") in str(each.info["cmdline"])
    ]
    for each in watchers:
        each.terminate()
    wait_for(lambda: not any((directory / "state/trainmon/watchers").glob("*.log")))
    return len(watchers)


@pytest.mark.parametrize(("how", "chats", "exporter_is", "chat_is"), CASES)
def test_each_right_chat_gets_one_message(bots, serve, tmp_path, how, chats, exporter_is, chat_is):
    own, exporters = CHATS[chats]
    exporter, env = None, bots.env(*own) if own else {}
    if exporter_is != "never up":
        exporter = serve(
            *["--notify=off"] * (exporters is None), env=bots.env(*exporters) if exporters else {}
        )
        env["TRAINMON_URL"] = exporter.url
    right = {*own, *(exporters or ())}
    for chat in right if chat_is == "down" else ():
        bots.script[chat] += [(503, "")] * 2
    with ExitStack() as held:
        started = start_job(held, tmp_path, how, env)
        if exporter:
            wait_for(lambda: exporter.value("training_step", run="job") == 10)
        if exporter_is == "away at the end":
            exporter.stop()
        (tmp_path / "go").touch()
        assert [each.wait(60) for each in started] == [1] * len(started)
    for chat in right:
        bots.wait_about("bad row", chat)
    if exporter_is == "away at the end":
        exporter.start()
        exporter.wait_value(1, "training_run_state", run="job", state="failed")
    has_all = exporter_is == "up" and {*own} <= {*(exporters or ())}
    assert stop_watchers(tmp_path) == (how == "client" and not has_all)
    if exporter:
        exporter.stop()
        assert "hush" not in exporter.output
    assert {chat: len(texts) for chat, texts in bots.texts.items() if texts} == dict.fromkeys(right, 1), (
        bots.texts
    )


def test_a_killed_client_is_reported_by_its_watcher(bots, tmp_path):
    with ExitStack() as held:
        (job,) = start_job(held, tmp_path, "client", bots.env("wecom") | {"TRAINMON_INTERVAL": "0.1"}, "kill")
        address = wait_for(
            lambda: [each.read_text() for each in tmp_path.glob("state/*/watchers/*") if not each.suffix]
        )
        wait_for(lambda: '"step":10' in trainmon("status", "--json", f"--url={address[0]}").stdout)
        assert job.children() == []
        (tmp_path / "go").touch()
        (text,) = bots.wait_about("Training failed · job")
    assert "step 10" in text and stop_watchers(tmp_path) == 1


def test_a_watcher_that_starts_after_its_job_has_gone_tells_the_end_at_once(bots, tmp_path):
    slow = script(
        tmp_path,
        f'#!/bin/sh\nuntil [ -e {tmp_path}/gone ]; do sleep 0.05; done; exec {sys.executable} "$@"',
        "python",
    )
    slow.chmod(0o700)
    job = (
        f"import sys, trainmon; sys.executable = '{slow}'; trainmon.init('job'); raise ValueError('bad row')"
    )
    try:
        assert python(script(tmp_path, job), env=bots.env("wecom")).returncode == 1
    finally:
        (tmp_path / "gone").touch()
    bots.wait_about("bad row")
    assert stop_watchers(tmp_path) == 1 and len(bots.texts["wecom"]) == 1


def test_each_crash_of_a_script_reaches_the_jobs_own_chat(bots, serve, tmp_path):
    exporter, job = serve(), f"{sys.executable} {script(tmp_path, JOB)}"
    (tmp_path / "go").touch()
    env = bots.env("webhook") | {"TRAINMON_URL": exporter.url}
    trainmon(
        "run", "--name=loop", "bash", "-c", f"{job} client 1; {job} client 2; true", env=env, cwd=tmp_path
    )
    alerts = [alert for body in bots.bodies["webhook"] for alert in body["alerts"]]
    assert len({alert["annotations"]["run_id"] for alert in alerts}) == len(alerts) == 2


def test_a_message_outlasts_an_outage_that_outlasts_its_command(bots, serve, tmp_path):
    """The host is shut down meanwhile, and the next exporter of this user sends it."""
    bots.script["wecom"] += [(503, "")] * 1000
    hurried = "from trainmon.notify import direct; direct.SHUTDOWN_TIMEOUT = 0.1; from trainmon.cli.main import main; main()"
    command = [sys.executable, "-c", hurried, "run", "--name=job", "--stop-on=stall", "false"]
    with psutil.Popen(
        command, env=os.environ | bots.env("wecom"), stderr=subprocess.PIPE, text=True
    ) as wrapper:
        assert any("waits up to 400 s more" in line for line in wrapper.stderr)
        # A request that is under way at the kill would be taken after the outage, and so arrive twice.
        left = len(bots.script["wecom"])
        wait_for(lambda: len(bots.script["wecom"]) < left)
        for each in (*wrapper.children(), wrapper):
            each.kill()
    bots.script.clear()
    exporter = serve(f"--data-dir={tmp_path / 'state/trainmon'}", env=bots.env("wecom"))
    bots.wait_about("Training failed · job")
    exporter.wait_value(1, "training_run_state", run="job", state="failed")
    exporter.stop()
    assert bots.texts["wecom"][1:] == [] and not any(tmp_path.glob("state/*/unsent/*.json"))


def test_a_waiting_message_is_on_disk_at_once_and_left_to_others_only_when_its_sender_goes(bots, monkeypatch):
    bots.script["wecom"] += [(503, "")] * 1000
    for name, value in bots.env("wecom").items():
        monkeypatch.setenv(name, value)

    async def send():
        notifier = Notifier(chats := usable_chats(), "en", Links(None), transient=True)
        notifier.tell([(Alert({"alertname": "Own"}), None)])
        assert len([*state_directory().glob("unsent/*.json")]) == 1 and not files_of(chats[0])
        await notifier.close(0)
        return files_of(chats[0])

    assert len(asyncio.run(send())) == 1


def test_a_crash_that_its_command_has_told_is_not_told_again_at_the_relaunch(bots, serve, tmp_path):
    exporter = serve(env=bots.env("wecom"))
    env = bots.env("wecom") | {"TRAINMON_URL": exporter.url}
    with ExitStack() as held:
        (wrapper,) = start_job(held, tmp_path, "run", env)
        exporter.wait_value(10, "training_step", run="job")
        exporter.stop()
        (tmp_path / "go").touch()
        wrapper.wait(60)
    exporter.start()
    trainmon("run", "--name=job", "true", env=env)
    exporter.stop()
    assert [text.split(" ·")[0] for text in bots.texts["wecom"]] == [
        "[trainmon] Training failed",
        "[trainmon] Training finished",
    ]


def test_doctor_says_where_a_message_would_go(bots, serve):
    exporter = serve(env=bots.env("wecom"))
    ports = [f"--{name}-port={free_port()}" for name in ("prometheus", "alertmanager", "grafana")]
    (rules := exporter.directory / "data/rules").mkdir()
    (rules / "mine.yml").write_text(
        "groups: [{name: a, rules: [{alert: Mine, expr: up, labels: {severity: warning}}]}]"
    )
    env = bots.env("wecom", "feishu") | {"TRAINMON_URL": exporter.url}
    said = trainmon(
        "doctor", f"--listen=127.0.0.1:{exporter.port}", f"--data-dir={rules.parent}", *ports, env=env
    ).stdout
    assert "wecom is one of them" in said and "the running exporter does not send to feishu" in said
    assert "Mine has `severity: warning`" in said and "hush" not in said
