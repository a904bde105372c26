"""From a job to the chats, through real Prometheus and Alertmanager. Only the waits are shortened."""

import json
import re
import socket
import sys
import time
from contextlib import ExitStack

import pytest

from support.bots import BOTS, Bots
from support.exporter import request, trainmon, wait_for
from support.gpus import StandInGpus
from support.programs import need, need_stack
from support.scripts import script
from support.stack import TIMEOUT, Up, hurried_trainmon

GPUS, FLAPS = 20, 10
JOB = """
    import sys, trainmon
    with trainmon.init(total_steps=5, config={"batch_size": 8}) as run:
        for step in range(1, 6):
            if step == 4 and "crash" in sys.argv:
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
            run.log({"loss": 1 / step}, step=step)
"""


def test_what_matters_reaches_the_chats_once(tmp_path):
    """One stack serves every case, and the cases run side by side."""
    need_stack()
    need("cc")
    gpus = StandInGpus(tmp_path / "gpus", GPUS)
    job = script(tmp_path, JOB)
    with ExitStack() as held:
        bots, alone = held.enter_context(Bots()), held.enter_context(Bots())
        env = gpus.env | bots.env(*BOTS, "heartbeat") | {"TRAINMON_TOKEN": "hush", "TRAINMON_HOSTNAME": "box"}
        command = hurried_trainmon(tmp_path / "bundle")
        stack = held.enter_context(Up(tmp_path, "--interval=0.2", env=env, trainmon=command))

        def run(name, env):
            return trainmon("run", f"--name={name}", sys.executable, job, name, env=env).returncode

        assert run("crash", alone.env() | {"TRAINMON_HOSTNAME": "box"}) == 1
        stack.wait_until_ready()
        add_a_rule_of_ones_own(stack)
        wait_for(
            lambda: stack.query("min(up)") == {None: 1} and stack.query("dcgm_fb_used", by="gpu"), TIMEOUT
        )
        wait_for(lambda: stack.api("alertmanagers")["activeAlertmanagers"], TIMEOUT)
        wait_for(lambda: stack.query("trainmon_chats_configured") == {None: 3}, TIMEOUT)

        # The jobs know the chats too, and must leave the sending to the stack.
        reporting = bots.env() | {"TRAINMON_URL": stack.url("exporter"), "TRAINMON_TOKEN": "hush"}
        assert (run("crash", reporting), run("healthy", reporting)) == (1, 0)
        flap_memory(stack, gpus)
        check_inhibitions(stack)
        for word in ("crash", "healthy", "LossIsLow", "nearly full"):
            bots.wait_about(word)
        assert not [
            rule
            for group in stack.api("rules")["groups"]
            for rule in group["rules"]
            if rule["health"] == "err"
        ]

        with keeping_down(stack):
            bots.wait_about("The exporter is down")
        bots.wait_about("All clear: The exporter is down")
        # It may have fired before Prometheus had found Alertmanager, and is repeated only each minute.
        post(
            stack,
            [{"labels": stack.api("query", query='ALERTS{alertname="Heartbeat"}')["result"][0]["metric"]}],
        )
        bots.wait_about("alive", "heartbeat")

    for chat in BOTS:
        titles = [
            re.sub(r" \(\d+\)$", "", text.split("\n")[0][len("[trainmon] ") :]) for text in bots.texts[chat]
        ]
        assert sorted(titles) == [
            "A GPU's memory is nearly full",
            "All clear: The exporter is down",
            "LossIsLow · healthy",
            "The exporter is down",
            "Training failed · crash",
            "Training finished · healthy",
        ]
        (crash,), (same,) = bots.about("Training failed", chat), alone.texts[chat]
        assert "Next: batch_size is 8: try 4" in crash and "Tried to allocate 2.00 GiB" in crash
        assert timeless(crash) == timeless(same)
    assert "127.0.0.1" not in bots.about("Training failed")[0]
    assert "Value: 0.2\nRule: last_over_time(training_loss[5m]) < 0.25" in bots.about("LossIsLow")[0]
    assert all(part in bots.about("The exporter is down")[0] for part in ("Host: box", "journalctl"))
    assert not bots.refusals and "hush" not in stack.output and "Traceback" not in stack.output


def timeless(text):
    return re.sub(r" · 2\d.*|It ran for .*\n", "", text)


def add_a_rule_of_ones_own(stack):
    mine, data_dir = stack.data_dir / "rules/mine.yml", f"--data-dir={stack.data_dir}"
    mine.write_text("groups: [{name: mine, rules: [{alert: LossIsLow, expr: training_loss <}]}]")
    done = trainmon("reload", data_dir)
    assert (done.returncode, "mine.yml" in done.stderr, "nothing was reloaded" in done.stderr) == (
        1,
        True,
        True,
    )
    mine.write_text(
        "groups: [{name: mine, rules: [{alert: LossIsLow, expr: 'last_over_time(training_loss[5m]) < 0.25'}]}]"
    )
    mine.with_name("other.yml.txt").touch()
    done = trainmon("reload", data_dir)
    assert (done.returncode, "other.yml.txt is left out" in done.stderr) == (0, True)
    assert (
        done.stdout == "The rules are sound, and Prometheus is loading them.\n"
        and "WARNING" not in done.stderr
    )
    wait_for(lambda: "mine" in {group["name"] for group in stack.api("rules")["groups"]})


def flap_memory(stack, gpus):
    """Prometheus sees each of 20 GPUs cross the threshold ten times. Then 200 alerts flap in Alertmanager."""
    for flap in range(FLAPS):
        for used in (80_000, 60_000):
            for gpu in range(GPUS):
                gpus.set(gpu, used_mib=used)
            wait_for(lambda used=used: stack.query(f"count(DCGM_FI_DEV_FB_USED == {used})") == {None: GPUS})
            if flap == 0 and used == 80_000:
                wait_for(
                    lambda: (
                        stack.query('count(ALERTS{alertname="GpuMemoryHigh",alertstate="firing"})')
                        == {None: GPUS}
                    )
                )
    assert stack.query('count(ALERTS{alertname="GpuMemoryHigh",alertstate="firing"})') == {None: GPUS}
    for ending in ({}, {"endsAt": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}, {}):
        post(
            stack, [{"labels": {"alertname": "GpuMemoryHigh", "UUID": str(n)}, **ending} for n in range(200)]
        )


def post(stack, alerts):
    url, headers = f"{stack.url('alertmanager')}/api/v2/alerts", {"Content-Type": "application/json"}
    assert request(url, json.dumps(alerts).encode(), headers=headers)[0] == 200


def check_inhibitions(stack):
    """As warnings, so that the chats hear nothing of them."""
    pairs = [
        ("TrainingFailed", "TrainingStalled", "run"),
        ("TrainingCutOff", "TrainingStalled", "run"),
        ("TrainingStalled", "TrainingSlowdown", "run"),
        ("ExporterDown", "GpuTemperatureHigh", "instance"),
        ("GpuLost", "GpuThrottled", "instance"),
        ("GpuMemoryOnlyCache", "GpuMemoryHigh", "UUID"),
    ]
    for cause, symptom, label in pairs:
        for name, value in ((cause, cause), (symptom, cause), (symptom, f"not {cause}")):
            role = "symptom" if name == symptom else "cause"
            post(stack, [{"labels": {"alertname": name, label: value, "severity": "warning", "role": role}}])

    def silenced():
        alerts = json.loads(stack.get("alertmanager", "/api/v2/alerts", filter='role="symptom"'))
        held_back = (alert["labels"] for alert in alerts if alert["status"]["inhibitedBy"])
        return {
            (labels["alertname"], labels.get("run") or labels.get("instance") or labels["UUID"])
            for labels in held_back
        }

    wait_for(lambda: silenced() == {(symptom, cause) for cause, symptom, _ in pairs})


def keeping_down(stack):
    """Kill the exporter, and hold its port so that `up` cannot bring it back."""
    exporter = stack.listener("exporter")
    exporter.kill()
    exporter.wait(TIMEOUT)
    return socket.create_server(("127.0.0.1", stack.ports["exporter"]))


@pytest.mark.parametrize("fault", ["away", "mistyped"])
def test_a_bad_chat_neither_stops_nor_changes_a_job(bots, tmp_path, fault):
    env = bots.env("wecom")
    if fault == "away":
        bots.script["wecom"].append((503, ""))
    else:
        env["TRAINMON_FEISHU_URL"] = "open.feishu.cn/hush"
    done = trainmon("run", "--name=job", sys.executable, "-c", "raise SystemExit(3)", env=env)
    assert (done.returncode, "hush" in done.stderr, len(bots.about("Training failed"))) == (3, False, 1)


def test_reload_names_the_directory_when_no_stack_runs(tmp_path):
    done = trainmon("reload", f"--data-dir={tmp_path}")
    assert (done.returncode, f"runs Prometheus from {tmp_path}" in done.stderr) == (1, True)
