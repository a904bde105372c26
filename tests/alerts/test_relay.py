"""`trainmon relay` as a process, with webhooks written here and a real exporter."""

import json
import os
import socket
import subprocess
import time
from datetime import datetime, timezone
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.exporter import TRAINMON, free_port, request, trainmon, wait_for
from support.scripts import python, script
from trainmon.notify.alert import Alert
from trainmon.notify.details import Exporters, exporter_choice
from trainmon.notify.message import Links
from trainmon.notify.prometheus import PrometheusLiveness
from trainmon.notify.targets import targets_in

CRASH = """
    import trainmon
    with trainmon.init(run="实验 a/b", config={"batch_size": 8}) as run:
        run.log({"loss": 1.0}, step=3)
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
"""


class Relay:
    def __init__(self, directory, env):
        self.port, self._log, self._env = free_port(), directory / "relay.txt", env
        self._command = [
            *TRAINMON,
            "relay",
            f"--listen=127.0.0.1:{self.port}",
            f"--state-file={directory}/state",
        ]
        self.start()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stderr=log, env=os.environ | self._env)
        wait_for(lambda: "/alerts" in self.output)

    @property
    def output(self):
        return self._log.read_text()

    def request(self, path, body=None, **headers):
        return request(f"http://127.0.0.1:{self.port}{path}", body, headers=headers)

    def post(self, *alerts, wait=True):
        body, token = json.dumps({"version": "4", "alerts": alerts}).encode(), self._env.get("TRAINMON_TOKEN")
        assert self.request("/alerts", body, Authorization=f"Bearer {token}")[0] == 200
        wait_for(lambda: not wait or 'waiting_messages{chat="wecom"} 0' in self.request("/metrics")[1])


@pytest.fixture
def relay(tmp_path, bots):
    started = []

    def start(*chats, **env):
        started.append(
            Relay(tmp_path, bots.env("wecom", *chats) | {f"TRAINMON_{k}": v for k, v in env.items()})
        )
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.wait()
        assert ("Traceback" in each.output, "hush" in each.output) == (False, False), each.output


def alert(name, status="firing", later=0, annotations=None, **labels):
    began = datetime.fromtimestamp(time.time() + later, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.123456789Z")
    return {
        "status": status,
        "labels": {"alertname": name, **labels},
        "annotations": annotations or {},
        "startsAt": began,
        "endsAt": "0001-01-01T00:00:00Z",
    }


def hot(gpu, status="firing", later=0):
    return alert(
        "GpuTemperatureHigh", status, later, {"value": "91", "run": "job"}, gpu=str(gpu), Hostname="box"
    )


def test_only_news_is_told_and_a_standing_condition_gets_one_all_clear(relay, bots):
    relay = relay()
    relay.post(hot(0))
    relay.post(hot(0))
    relay.post(hot(0), hot(1), hot(2, "resolved"))
    relay.post(hot(0, "resolved"), hot(1))
    relay.post(hot(0, "resolved"), hot(1))
    relay.post(hot(1, later=3600))  # its end was silenced
    relay.post(
        alert("GpuMemoryElevated", severity="warning"), alert("TrainingFinished", "resolved", run="job")
    )
    first, second, clear, again = bots.texts["wecom"]
    assert all(
        part in first for part in ("Run: job", "Host: box", "GPU 0 is at 91 °C.", "Next: Check the fans")
    )
    assert ("GPU 1" in second, "GPU 0" in second, "GPU 2" in second) == (True, False, False)
    assert clear.startswith("[trainmon] All clear: A GPU is too hot") and "gpu 0" in clear
    assert "GPU 1" in again

    relay.post(*map(hot, range(10, 210)))
    assert "(200)" in bots.texts["wecom"][4] and "177 more" in bots.texts["wecom"][4]
    assert len(bots.texts["wecom"]) == 5

    for body in (b"", b"[]", b'{"alerts": [{"labels": {"a": 1}}]}', b"\xff"):
        assert relay.request("/alerts", body)[0] == 400
    assert relay.request("/alerts", b'{"alerts": []}', Origin="http://other.example")[0] == 403


def test_a_restart_neither_repeats_nor_loses(relay, bots):
    relay = relay("feishu")
    bots.script["feishu"] += [(503, "")] * 100
    relay.post(hot(0))
    wait_for(lambda: 'trainmon_chat_failing{chat="feishu"} 1' in relay.request("/metrics")[1])
    metrics = relay.request("/metrics")[1]
    assert ("trainmon_chats_configured 2" in metrics, "hush" in metrics) == (True, False)
    relay.process.kill()
    relay.process.wait()
    bots.script.clear()
    relay.start()
    relay.post(hot(0))
    assert (len(bots.wait_about("GPU 0", "feishu")), len(bots.texts["wecom"])) == (1, 1)


def test_a_webhook_written_by_hand_may_leave_out_all_but_the_labels(relay, bots):
    relay = relay()
    disks = [{"labels": {"mount": f"/d{n}"}, "annotations": None} for n in range(5)]
    disks[0]["startsAt"], disks[1]["startsAt"] = "0001-01-01T00:00:00Z", "9999-12-31T23:59:59-08:00"
    group = {"commonLabels": {"alertname": "Disk"}, "commonAnnotations": {"summary": "Full"}, "alerts": disks}
    for status in ("firing", "resolved"):
        assert relay.request("/alerts", json.dumps(group | {"status": status}).encode("utf-8-sig"))[0] == 200
    relay.post(alert("Heartbeat"), alert("GpuSeriousXid", gpu="0", xid="9" * 5000))
    full, clear, xid = bots.texts["wecom"]
    assert all(f"mount=/d{n}" in text for n in range(5) for text in (full, clear))
    assert ("Full" in full, "No longer firing: Disk (5)" in clear, "serious fault" in xid) == (True,) * 3


def ended(alert, later=0):
    return alert | {"status": "resolved", "endsAt": hot(0, later=later)["startsAt"]}


def test_an_alert_that_lapses_while_prometheus_is_away_gets_no_all_clear(relay, bots):
    relay = relay()
    relay.request("/metrics", **{"X-Prometheus-Scrape-Timeout-Seconds": "5"})
    relay.post(hot(0, later=-3600), hot(1, later=-3600))
    relay.post(ended(hot(0, later=-3600), later=200), ended(hot(1, later=-3600), later=10))
    relay.post(hot(0, later=500))  # Prometheus is back
    relay.post(ended(hot(0, later=500), later=900))
    _, *clear = bots.texts["wecom"]
    assert [("All clear" in text, "gpu 0" in text, "gpu 1" in text) for text in clear] == [
        (True, False, True),
        (True, True, False),
    ]


def test_an_absence_of_prometheus_is_remembered_after_it_is_back():
    scrapes = PrometheusLiveness()
    assert not scrapes.may_have_lapsed(200)
    for now in (*range(0, 101, 5), *range(290, 700, 5)):
        scrapes.note(now)
    assert [scrapes.may_have_lapsed(end) for end in (100, 280, 340, 690)] == [False, True, True, False]


def test_with_no_record_of_the_past_what_began_then_gets_its_one_all_clear(relay, bots):
    relay = relay()
    disk = ended(alert("DiskFull", later=-3600, mountpoint="/data"))
    relay.post(disk)
    relay.post(disk)
    (text,) = bots.texts["wecom"]
    assert "No longer firing: DiskFull" in text and "mountpoint=/data" in text


def test_a_finding_is_told_once_however_often_it_is_raised(relay, bots, serve, tmp_path):
    exporter = serve("--notify=off")
    relay = relay(EXPORTERS=f"127.0.0.1:{exporter.port}")
    for _ in range(2):
        python(script(tmp_path, CRASH), env={"TRAINMON_URL": exporter.url})

    def failed(episode):
        said = {"instance": f"127.0.0.1:{exporter.port}"}
        return alert("TrainingFailed", annotations=said, run="实验 a/b", severity="critical", episode=episode)

    relay.post(failed("1"))  # the exporter is a crash ahead of Prometheus
    relay.post(failed("2"))
    assert ["the same way once before" in text for text in bots.texts["wecom"]] == [True]
    relay.post(failed("3"))  # on another node
    assert len(bots.texts["wecom"]) == 2


def test_with_no_exporter_to_ask_a_failure_still_gets_its_causes_advice(relay, bots):
    said = {"cause": "cuda_oom", "description": "Step 70."}
    relay(LANGUAGE="zh").post(alert("TrainingFailed", annotations=said, run="job"))
    assert all(part in bots.texts["wecom"][0] for part in ("显存不足。", "Step 70.", "梯度检查点"))


def test_details_come_only_from_a_configured_exporter_that_does_not_send_them_itself(
    relay, bots, serve, tmp_path
):
    token = {"TRAINMON_TOKEN": "hush-token"}
    quiet = serve("--notify=off", "--hostname=box", env=token)
    direct = serve(env=token | bots.env("webhook"))
    for exporter in (quiet, direct):
        python(script(tmp_path, CRASH), env=token | {"TRAINMON_URL": exporter.url})
    assert (quiet.value("trainmon_chats_configured"), direct.value("trainmon_chats_configured")) == (None, 1)
    assert [quiet.request(path)[0] for path in ("/api/runs", "/api/run?name=x", "/runbooks")] == [
        401,
        401,
        200,
    ]
    bearer = {"Authorization": "Bearer hush-token"}
    assert [quiet.request(path, headers=bearer)[0] for path in ("/api/run", "/api/run?name=x")] == [400, 404]
    assert [run["name"] for run in json.loads(quiet.request("/api/runs", headers=bearer)[1])["runs"]] == [
        "实验 a/b"
    ]

    relay = relay(
        EXPORTERS=f"127.0.0.1:{quiet.port} 127.0.0.1:{direct.port}",
        TOKEN="hush-token",
        LANGUAGE="zh",
        PUBLIC_URL="https://box.example/tm/",
    )
    with socket.create_server(("127.0.0.1", 0)) as unlisted:
        for episode, port in enumerate([quiet.port, direct.port, unlisted.getsockname()[1]]):
            said = {"instance": f"127.0.0.1:{port}", "description": "It failed."}
            relay.post(
                alert(
                    "TrainingFailed",
                    annotations=said,
                    run="实验 a/b",
                    severity="critical",
                    episode=str(episode),
                )
            )
        unlisted.setblocking(False)
        with pytest.raises(BlockingIOError):
            unlisted.accept()
    detailed, plain = bots.texts["wecom"]
    for part in (
        "训练失败 · 实验 a/b",
        "主机：box",
        "Tried to allocate 2.00 GiB",
        "建议：batch_size 当前为 8",
    ):
        assert part in detailed
    assert f"https://box.example/tm/monitor#/run/{quote('实验 a/b', safe='')}?id=" in detailed
    assert "It failed." in plain and "trainmon diagnose" in plain


def test_a_rule_of_ones_own_names_the_host(relay, bots, serve):
    instance = f"127.0.0.1:{serve('--hostname=box', env=bots.env('webhook')).port}"
    relay(EXPORTERS=instance).post(alert("LossIsLow", run="job", instance=instance))
    assert "Host: box" in bots.texts["wecom"][0]


@pytest.mark.parametrize(
    ("instance", "asked"),
    [("10.0.0.7:9400", True), ("node1:9400", True), ("10.0.1.7:9400", False), ("10.0.0.7:80", False),
     ("node1:9400@other:9400", False), ("10.0.0.7.example:9400", False), ("", False)],
)  # fmt: skip
def test_which_exporters_may_be_asked(instance, asked):
    exporters = Exporters([exporter_choice("10.0.0.0/24:9400"), exporter_choice("node1:9400")], None)
    assert bool(exporters.find(instance)) == asked


def test_targets_files_are_read_as_prometheus_reads_them(tmp_path):
    (tmp_path / "tabs.json").write_text(json.dumps([{"targets": ["a:9400"]}], indent="\t"))
    (tmp_path / "emptied.yml").write_text("- targets:\n  # - old:9400\n- targets: [b:9400]\n")
    (tmp_path / "broken.json").write_text("[")
    assert targets_in(tmp_path) == {"a:9400", "b:9400"}


def test_links_lead_to_grafana_where_it_runs():
    links, run, gpu = Links("http://p", "http://g/"), Alert({"run": "a&b"}), Alert({"gpu": "0"})
    assert [links.to(each) for each in ([run], [gpu], [run, gpu])] == [
        "http://g/d/trainmon-run?var-run=a%26b",
        "http://g/d/trainmon-gpus",
        "http://g/d/trainmon-overview",
    ]


@pytest.mark.parametrize("command", ["serve", "relay"])
def test_a_public_url_without_a_scheme_is_an_error(command):
    done = trainmon(command, "--public-url", "box.example:9400", f"--listen=127.0.0.1:{free_port()}")
    assert (done.returncode, "--public-url" in done.stderr, "must start with http" in done.stderr) == (
        2,
        True,
        True,
    )


def test_the_relay_serves_its_process_series(relay):
    families = text_string_to_metric_families(relay().request("/metrics")[1])
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["process_resident_memory_bytes"] > 2**20
    assert values["process_cpu_seconds_total"] > 0
