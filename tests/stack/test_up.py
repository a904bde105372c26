"""`trainmon up` as a supervisor, with real Prometheus and Alertmanager."""

import json
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from support.exporter import free_port, trainmon, wait_for
from support.programs import need, need_stack
from support.stack import TIMEOUT, Up, listening
from trainmon.cli.serve import serve
from trainmon.cli.up import exporter_for, up
from trainmon.settings.options import Settings
from trainmon.up.programs import grafana_command

EXPORTER = "The exporter"


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def path_with(directory, *programs):
    """An environment whose PATH holds only these programs."""
    (directory / "bin").mkdir(exist_ok=True)
    for program in map(Path, programs):
        (directory / "bin" / program.name).symlink_to(program)
    return {"PATH": str(directory / "bin")}


def failure_of(stack):
    with stack:
        assert stack.process.wait(TIMEOUT) != 0
    assert "Traceback" not in stack.output
    return stack.output.splitlines()[-1]


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name
)
def test_no_child_outlives_it(tmp_path, number):
    need_stack()
    with Up(tmp_path) as stack:
        stack.wait_until_ready()
        children = stack.children()
        stack.process.send_signal(number)
        assert stack.process.wait(TIMEOUT) == (-number if number == signal.SIGKILL else 0)
        assert len(children) >= 3
        wait_for(lambda: all(map(has_ended, children)), timeout=TIMEOUT)


def test_a_child_that_dies_is_started_again_with_a_growing_pause(tmp_path):
    need_stack()
    with Up(tmp_path) as stack:
        stack.wait_until_ready()
        for name in ("exporter", "prometheus", "alertmanager", "alertmanager"):
            victim = stack.listener(name)
            victim.kill()
            victim.wait(TIMEOUT)
            wait_for(lambda name=name: stack.listener(name), timeout=TIMEOUT)
        assert "Prometheus was killed by signal 9; starting it again in 1 s" in stack.output
        assert "Alertmanager was killed by signal 9; starting it again in 2 s" in stack.output


def test_children_stay_on_loopback_and_show_no_secret(tmp_path):
    need_stack()
    secrets = {"TRAINMON_TOKEN": "hush-1", "TRAINMON_WEBHOOK_URL": "http://127.0.0.1:1/hush-2"}
    with Up(tmp_path, env=secrets) as stack:
        stack.wait_until_ready()
        shown = stack.output + str([child.cmdline() for child in stack.children()])
        assert "hush" not in shown and stack.password not in shown
        for name in ("prometheus", "alertmanager"):
            assert listening(stack.listener(name)) == {("127.0.0.1", stack.ports[name])}
            assert "hush" not in str(stack.listener(name).environ())
        assert stack.listener("exporter").environ()["TRAINMON_TOKEN"] == "hush-1"
        assert stack.listener("exporter").cmdline()[-2:] == ["--notify", "off"]
        assert stack.api("status/flags")["storage.tsdb.retention.time"] == "90d"
        # Any site's page could read it otherwise.
        assert stack.api("status/flags")["web.cors.origin"] == "none"


def test_the_exporter_gets_the_same_settings(tmp_path, monkeypatch):
    config = tmp_path / "trainmon.yml"
    config.write_text("interval: 0.25\nstall-after: 7\nprometheus-port: 1234\n")
    monkeypatch.setenv("TRAINMON_CONFIG", str(config))
    args = [
        "--logdir",
        "a b:c",
        "--logdir=-d",
        "--listen",
        "[::1]:1",
        "--token",
        " t 1",
        "--stall-after",
        "9",
    ]
    given = up.make_context("up", args).params
    settings = Settings(**{name: given[name] for name in Settings.__dataclass_fields__.keys() & given})
    assert (settings.interval, settings.stall_after, len(settings.logdir)) == (0.25, 9, 2)

    exporter = exporter_for(settings, up.params)
    monkeypatch.setattr("os.environ", exporter.env)
    passed = serve.make_context("serve", exporter.command[3:]).params
    assert (
        Settings(**{name: passed[name] for name in Settings.__dataclass_fields__.keys() & passed}) == settings
    )


def test_own_rules_survive_a_restart_and_a_broken_one_is_named(tmp_path):
    need_stack()
    with Up(tmp_path) as stack:
        stack.wait_until_ready()
        assert str(stack.data_dir / "rules") in stack.output
    mine = stack.data_dir / "rules/mine.yml"
    mine.write_text("groups: [{name: mine, rules: [{alert: Mine, expr: training_loss > 9}]}]")
    with Up(tmp_path) as stack:
        stack.wait_until_ready()
        assert {"mine", "gpu-alerts"} <= {group["name"] for group in stack.api("rules")["groups"]}

    mine.write_text("groups: [{name: mine, rules: [{alert: Mine, expr: training_loss >}]}]")
    stack = Up(tmp_path)
    assert "Prometheus exited" in failure_of(stack)
    assert "mine.yml" in stack.output


@pytest.mark.parametrize("option", ["--listen", "--prometheus-port", "--alertmanager-port"])
def test_a_taken_port_is_one_clear_line(tmp_path, option):
    need_stack()
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        stack = Up(tmp_path, option, f"127.0.0.1:{port}" if option == "--listen" else port)
        line = failure_of(stack)
    assert f"127.0.0.1:{port}: the port is taken" in line
    assert line.endswith(option)
    assert stack.output == line + "\n"


def test_it_speaks_chinese(tmp_path):
    env = path_with(tmp_path) | {"TRAINMON_LANGUAGE": "zh"}
    with Up(tmp_path, env=env) as stack:
        wait_for(lambda: f"Exporter 已就绪：{stack.url('exporter')}" in stack.output, timeout=TIMEOUT)
        assert "PATH 中没有 Prometheus" in stack.output
        wait_for(lambda: "监控页面" in stack.output, timeout=TIMEOUT)
        assert "另一个 `trainmon up` 正在使用" in failure_of(Up(tmp_path, env=env))
        assert "请先启动" in trainmon("reload", "--data-dir", stack.data_dir, env=env).stderr
        refused = trainmon("backfill", tmp_path, "--prometheus-url", stack.url("grafana"), env=env)
        assert "上没有 Prometheus" in refused.stderr


def test_a_bad_webhook_address_is_refused_without_showing_it(tmp_path):
    line = failure_of(Up(tmp_path, env={"TRAINMON_WEBHOOK_URL": "example.org/hush"}))
    assert "must start with http" in line
    assert "hush" not in line


def test_without_the_programs_it_runs_embedded_and_keeps_its_directory_to_itself(tmp_path):
    env = path_with(tmp_path)
    with Up(tmp_path, env=env) as stack:
        stack.wait_until_ready([EXPORTER])
        assert "runs embedded" in stack.output
        assert "apt-get install" in stack.output
        assert [child.cmdline()[-2:] for child in stack.children()] == [["--notify", "direct"]]
        assert "trainmon_source_up" in stack.get("exporter", "/metrics")
        assert "another `trainmon up` uses" in failure_of(Up(tmp_path, env=env))


def test_without_alertmanager_prometheus_still_runs(tmp_path):
    webhook = f"--webhook-url=http://127.0.0.1:{free_port()}/"
    with Up(tmp_path, webhook, env=path_with(tmp_path, need("prometheus"))) as stack:
        stack.wait_until_ready([EXPORTER, "Prometheus"])
        assert "Alertmanager is not on PATH" in stack.output
        assert "alertmanager:9093" not in stack.api("status/config")["yaml"]
        assert stack.listener("exporter").cmdline()[-2:] == ["--notify", "direct"]
        assert "trainmon_chats_configured 1" in stack.get("exporter", "/metrics")


def test_grafana_is_given_the_bundle_and_its_failure_stops_nothing(tmp_path):
    """The stand-in Grafana writes down how it was started, and exits."""
    env = path_with(tmp_path, *need_stack(), *map(need, ["mkdir", "od", "tr", "cat"]))
    started = tmp_path / "started.json"
    script = f"import json, os, sys; json.dump([sys.argv, dict(os.environ)], open({str(started)!r}, 'x'))"
    (tmp_path / "bin/grafana").write_text(f"#!{sys.executable}\n{script}\n")
    (tmp_path / "bin/grafana").chmod(0o755)
    with Up(tmp_path, env=env) as stack:
        wait_for(lambda: "Grafana exited with status 0; starting it again" in stack.output, timeout=TIMEOUT)
        stack.wait_until_ready()

    argv, seen = json.loads(started.read_text())
    config = Path(seen["TRAINMON_GRAFANA_CONFIG"])
    assert argv[1:] == ["server", f"--homepath={tmp_path}", f"--config={config}/grafana.ini"]
    assert (seen["GF_SERVER_HTTP_ADDR"], seen["GF_SERVER_HTTP_PORT"]) == (
        "127.0.0.1",
        str(stack.ports["grafana"]),
    )
    assert len(seen["GF_SECURITY_ADMIN_PASSWORD"]) == 32
    provisioning = Path(seen["GF_PATHS_PROVISIONING"])
    (source,) = yaml.safe_load((provisioning / "datasources/prometheus.yml").read_text())["datasources"]
    assert (source["url"], source["basicAuthUser"]) == (stack.bare_url("prometheus"), "trainmon")
    assert seen[source["secureJsonData"]["basicAuthPassword"].removeprefix("$")] == stack.password
    assert seen["GF_SERVER_ROOT_URL"] == stack.url("grafana")
    assert (
        "path: ${TRAINMON_GRAFANA_CONFIG}/dashboards\n"
        in (provisioning / "dashboards/trainmon.yml").read_text()
    )
    assert (config / "dashboards/overview.json").is_file()


def test_a_packaged_grafana_runs_without_its_wrapper_and_finds_its_data_source(tmp_path):
    wrapper, home = tmp_path / "usr/sbin/grafana", tmp_path / "usr/share/grafana"
    for program in (wrapper, home / "bin/grafana"):
        program.parent.mkdir(parents=True)
        program.touch(0o755)
    plain = [str(home / "bin/grafana"), "server", f"--homepath={home}", "--config=a.ini"]
    assert grafana_command(wrapper, Path("a.ini")) == plain

    plugins = tmp_path / "var/lib/grafana/plugins-bundled"
    plugins.mkdir(parents=True)
    assert grafana_command(wrapper, Path("a.ini")) == [*plain, f"cfg:default.paths.bundled_plugins={plugins}"]


def test_a_script_named_like_a_library_is_not_imported(tmp_path):
    (tmp_path / "click.py").write_text("raise SystemExit('a training script ran')")
    with Up(
        tmp_path, env=path_with(tmp_path), trainmon=[Path(sys.executable).with_name("trainmon")]
    ) as stack:
        stack.wait_until_ready([EXPORTER])
        assert "PYTHONSAFEPATH" not in stack.listener("exporter").environ()  # Python 3.10 ignores it


def test_a_data_directory_that_cannot_be_made_names_the_option(tmp_path):
    (tmp_path / "file").touch()
    line = failure_of(Up(tmp_path, "--data-dir", tmp_path / "file/data"))
    assert f"cannot write in {tmp_path}/file/data" in line
    assert line.endswith("--data-dir")
