"""`trainmon doctor`, against stand-in GPUs and servers that the tests start."""

import os
import re
import signal
import socket
import time

import pynvml
import pytest

from support.events import EventFile
from support.exporter import free_port, trainmon, wait_for
from support.gpus import GEFORCE, HANG, StandInGpus, failing
from support.programs import need_stack
from support.stack import TIMEOUT, Up
from trainmon.doctor import files
from trainmon.doctor.chats import check_chats
from trainmon.doctor.servers import check_prometheus
from trainmon.model.translations import translated
from trainmon.sources.gpu.source import NO_GPU, outage_of

ENGLISH = re.compile(r"\b(?:the|is|it|no|not|and|with|for)\s")


@pytest.fixture
def gpus(tmp_path):
    return StandInGpus(tmp_path / "gpus", 3, card=GEFORCE)


@pytest.fixture
def doctor(gpus):
    """Returns the exit status and the report, with its white space folded. Ports not given are free ones."""

    def run(*arguments, env=None, **given):
        ports = {name: free_port() for name in ("exporter", "prometheus", "alertmanager", "grafana")} | given
        flags = [f"--listen=127.0.0.1:{ports.pop('exporter')}"]
        flags += [f"--{name}-port={port}" for name, port in ports.items()]
        done = trainmon("doctor", *flags, *arguments, env=gpus.env | {"TRAINMON_URL": ""} | (env or {}))
        assert (done.stderr, "check failed" in done.stdout) == ("", False), done
        return done.returncode, " ".join(done.stdout.split())

    return run


def test_a_webhook_given_as_a_flag_counts_as_a_chat(doctor):
    _, report = doctor("--webhook-url", "http://127.0.0.1:1/hush")
    assert "webhook gets the alerts" in report and "hush" not in report


def test_a_sound_host_has_no_problem_and_hears_what_its_cards_lack(doctor, gpus, tmp_path):
    EventFile(tmp_path / "runs/a", time.time())
    gpus.set(1, events=None, fan=failing(pynvml.NVML_ERROR_NO_PERMISSION))
    gpus.partition(2, {"id": 9, "profile": "1g.10gb"})
    status, report = doctor("--logdir", tmp_path / "runs")

    assert (status, report.endswith("Problems: none")) == (0, True), report
    _, first, second, third = report.partition("Files")[0].split("ok GPU ")
    assert first.startswith(f"0, Stand-in GeForce, {gpus.uuid(0)}")
    assert "the card does not report it: DCGM_FI_DEV_MEMORY_TEMP" in first
    assert "only Hopper and newer cards: DCGM_FI_PROF_GR_ENGINE_ACTIVE" in first
    assert not any(name in first for name in ("FAN_SPEED", "XID_ERRORS", "POWER_USAGE"))
    assert "it needs privileges: DCGM_FI_DEV_FAN_SPEED" in second
    assert "no events for it: DCGM_FI_DEV_XID_ERRORS" in second
    assert "MIG 1g.10gb with id 9" in third and "FB_USED" not in third
    assert f"ok log files in {tmp_path / 'runs'}: 1," in report
    assert "note no trainmon answers" in report and "note no Prometheus" in report


def test_each_fault_comes_with_its_fix(doctor, gpus, tmp_path):
    gpus.set(0, error=pynvml.NVML_ERROR_GPU_IS_LOST)
    gpus.set(1, GET_GPU_RECOVERY_ACTION=1, REMAPPED_FAILURE=1)
    (tmp_path / "file").touch()
    arguments = ["--logdir", tmp_path / "typo", "--data-dir", tmp_path / "file/data"]
    env = {"TRAINMON_URL": f"http://127.0.0.1:{free_port()}", "TRAINMON_WECOM_URL": "hush"}
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        status, report = doctor(*arguments, env=env, alertmanager=port, grafana=port)

    problems = [
        "GPU 0 cannot be read: it has fallen off the bus; reboot",
        "GPU 1 needs the action reset; to reset it",
        "GPU 1 could not remap a bad memory row; have the card replaced",
        "typo does not exist; correct --logdir",
        "choose another directory with --data-dir",
        "meant for Alertmanager; stop it, or choose another with --alertmanager-port",
        f"both given port {port}; choose another with --grafana-port",
        "or correct TRAINMON_URL",
        "TRAINMON_WECOM_URL: it must start with http",
    ]
    assert [each for each in problems if each not in report] == [], report
    assert (status, report.endswith(f"Problems: {len(problems)}"), "hush" in report) == (1, True, False)


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, 0, "note no NVIDIA driver was found"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, 1, "differ in version; reboot"),
        (HANG, 1, "problem no answer in time; the driver hangs"),
    ],
)
def test_a_driver_that_gives_nothing(doctor, gpus, error, status, said):
    gpus.fail_driver(error)
    found, report = doctor(*(["--patience", "1"] if error == HANG else []))
    assert (found, said in report, "Chats" in report) == (status, True, True), report


def test_a_running_stack_is_recognised_and_its_faults_are_found(doctor, gpus, tmp_path):
    need_stack()
    token = {"TRAINMON_TOKEN": "hush"}
    with Up(tmp_path, "--logdir=later", "--interval=0.2", env=gpus.env | token) as stack:
        stack.wait_until_ready()
        wait_for(lambda: stack.query("trainmon_build_info"), timeout=TIMEOUT)

        status, report = doctor(env={"TRAINMON_TOKEN": "wrong"}, **stack.ports)
        assert "needs a login that --data-dir does not have" in report and "note Prometheus at" in report
        assert (status, "set the same TRAINMON_TOKEN" in report) == (1, True), report
        assert "cannot read its source logdir" in report

        (tmp_path / "later").mkdir()
        wait_for(lambda: 'later"} 0' not in "".join(up_lines(stack)))
        status, report = doctor("--data-dir", stack.data_dir, env=token, **stack.ports)
        assert (status, "hush" in report) == (0, False), report
        assert f"ok it scrapes trainmon at 127.0.0.1:{stack.ports['exporter']}" in report
        assert all(f"ok {name} is on" in report for name in ("the exporter", "Prometheus", "Alertmanager"))

        config = stack.data_dir / "generated/prometheus/prometheus.yml"
        config.write_text(config.read_text().replace(str(stack.ports["exporter"]), str(free_port())))
        stack.listener("prometheus").send_signal(signal.SIGHUP)

        def down():
            return [
                each for each in check_prometheus(stack.url("prometheus"), True) if "is down" in each.text.en
            ]

        (verdict,) = wait_for(down, timeout=TIMEOUT)
        assert (verdict.level, "refused" in verdict.details[0].en) == ("problem", True)


def up_lines(stack):
    return [
        line
        for line in stack.get("exporter", "/metrics").split("\n")
        if line.startswith("trainmon_source_up")
    ]


def test_a_log_that_may_not_be_read_is_named(tmp_path, monkeypatch):
    closed = EventFile(tmp_path / "a", time.time()).path
    monkeypatch.setattr(os, "access", lambda path, _mode: path != closed)  # root may read anything

    problem, *_ = files._log_directory(tmp_path)
    assert (problem.level, problem.details) == ("problem", ((f"a/{closed.name}",) * 2,))


@pytest.mark.parametrize(
    ("name", "value", "level"),
    [
        ("FEISHU_URL", "https://open.feishu.cn/open-apis/bot/v2/hook/hush-1234\n", "ok"),
        ("FEISHU_URL", "https://open.larksuite.com/open-apis/bot/v2/hook/hush", "ok"),
        ("FEISHU_URL", "https://open.feishu.cn/open-apis/bot/v2/hook/", "problem"),
        ("FEISHU_URL", "https://oapi.dingtalk.com/robot/send?access_token=hush", "problem"),
        ("FEISHU_SECRET", "hush", "problem"),
        ("DINGTALK_URL", "https://oapi.dingtalk.com/robot/send?access_token=hush", "ok"),
        ("DINGTALK_URL", '"https://oapi.dingtalk.com/robot/send?access_token=hush"', "problem"),
        ("DINGTALK_SECRET", "hush", "problem"),
        ("WECOM_URL", "https://qyapi.weixin.qq.com/cgi-bin/webhook/send?key=hush", "ok"),
        ("WECOM_URL", "qyapi.weixin.qq.com/cgi-bin/webhook/send?key=hush", "problem"),
        (
            "APPRISE_URLS",
            "tgram://123456789:hush/1, mailto://me:hush@example.com?to=a@example.com,b@example.com",
            "ok",
        ),
        ("APPRISE_URLS", "tgram://123456789:hush/1 hush", "problem"),
        ("APPRISE_URLS", "", "note"),
    ],
)
def test_chat_settings_are_judged_by_shape_and_never_shown(name, value, level):
    verdicts = list(check_chats({f"TRAINMON_{name}": value}))
    assert (verdicts[0].level, "hush" in repr(verdicts)) == (level, False)
    assert all(each.text.zh != each.text.en for each in verdicts)


def test_every_fault_of_the_driver_has_its_chinese():
    outages = [outage_of(pynvml.NVMLError(code)).reason for code in range(1, 30)]
    unknown = outage_of(pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)).reason
    for text in (*outages, unknown, NO_GPU.reason):
        assert not ENGLISH.search(translated(text).zh), text


def test_the_report_in_chinese_has_no_english_sentence(doctor, gpus, tmp_path):
    EventFile(tmp_path / "runs/a", time.time()).log(1, time.time(), {"loss": 1})
    gpus.set(0, error=pynvml.NVML_ERROR_GPU_IS_LOST)
    gpus.set(1, events=None, GET_GPU_RECOVERY_ACTION=1, REMAPPED_FAILURE=1)
    arguments = [f"--logdir={tmp_path / name}" for name in ("runs", "typo")]
    status, report = doctor(*arguments, env={"TRAINMON_LANGUAGE": "zh", "TRAINMON_BIND": "10.0.0.5"})
    assert (status, "GPU 0 无法读取：已掉卡" in report, report.endswith("发现 5 个问题")) == (
        1,
        True,
        True,
    ), report
    assert ENGLISH.findall(report) == []
