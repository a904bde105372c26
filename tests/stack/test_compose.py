"""The compose files as `docker-compose config` resolves them. No container is started."""

import os
import re
from pathlib import Path

import pytest

from support.compose_stack import set_up
from trainmon.cli.backfill import backfill
from trainmon.cli.relay import relay
from trainmon.cli.serve import serve
from trainmon.notify.chat_settings import ADDRESSES
from trainmon.up.bundle import BUNDLE
from trainmon.up.services import RETENTION


def example(*uncommented):
    text = (BUNDLE / ".env.example").read_text()
    return re.sub(rf"^#(?=({'|'.join(uncommented)})=)", "", text, flags=re.MULTILINE)


def published(services):
    return {
        name: {port["host_ip"] for port in service.get("ports", ())} for name, service in services.items()
    }


def logs_mount(services):
    (mount,) = (each for each in services["exporter"]["volumes"] if each["target"] == "/logs")
    return mount


def test_plain_up_needs_no_gpu_and_no_env_file(services, tmp_path):
    plain = services()
    assert plain == services(example())
    assert plain.pop("setup")["restart"] == "no"
    for name, service in plain.items():
        assert published(plain)[name] == (set() if name == "relay" else {"127.0.0.1"})
        assert not {"deploy", "gpus", "runtime"} & service.keys()
        assert service["restart"] == "unless-stopped"
        assert service["healthcheck"]["test"]
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert any(mount["type"] == "volume" for mount in service["volumes"])
        for mount in (mount for mount in service["volumes"] if mount["type"] == "bind"):
            assert mount["read_only"]
            assert (BUNDLE / Path(mount["source"]).relative_to(tmp_path)).is_dir()
    assert not any(value for name, value in plain["grafana"]["environment"].items() if "PASSWORD" in name)
    assert f"--storage.tsdb.retention.time={RETENTION}" in plain["prometheus"]["command"]


def test_the_login_is_written_before_the_servers_that_read_it(services, tmp_path):
    resolved = services("TRAINMON_TOKEN=hush\n")
    volume = resolved["setup"]["volumes"][0]
    set_up(resolved["setup"], tmp_path, user=f"{os.getuid()}:{os.getgid()}")
    assert (tmp_path / "login/relay-token").read_text() == "hush\n"
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "login").iterdir()} == {0o644}

    for name in ("exporter", "relay", "prometheus", "alertmanager", "grafana"):
        (mount,) = (each for each in resolved[name]["volumes"] if each["source"] == volume["source"])
        assert (mount["target"], mount["read_only"]) == ("/login", True)
        assert resolved[name]["depends_on"]["setup"]["condition"] == "service_completed_successfully"
    for name in ("prometheus", "alertmanager"):
        assert "--web.config.file=/login/web.yml" in resolved[name]["command"]
    assert "hush" not in str(resolved["grafana"])
    assert resolved["grafana"]["environment"]["TRAINMON_HAS_TOKEN"] == "1"
    assert services("")["grafana"]["environment"]["TRAINMON_HAS_TOKEN"] == ""


def test_exporter_is_not_root_and_knows_its_host(services):
    exporter = services()["exporter"]
    assert (exporter["user"], exporter["uts"]) == ("1000:1000", "host")
    assert exporter["environment"]["TRAINMON_NOTIFY"] == "off"
    read = {param.name for command in (serve, backfill) for param in command.params}
    assert {name.removeprefix("TRAINMON_").lower() for name in exporter["environment"]} <= {
        *read,
        "login_dir",
    }


def test_only_the_relay_is_given_the_chats(services):
    resolved = services("".join(f"{name}='https://a.example/?k=1&hush=$#'\n" for name in ADDRESSES))
    assert [name for name, service in resolved.items() if "hush" in str(service)] == ["relay"]
    given = resolved["relay"]["environment"].keys()
    secrets = {"TRAINMON_FEISHU_SECRET", "TRAINMON_DINGTALK_SECRET"}
    assert given - {param.envvar for param in relay.params} == {
        *ADDRESSES,
        *secrets,
        "TZ",
        "TRAINMON_LOGIN_DIR",
    }


def test_two_lines_name_the_mirrors(services):
    plain, mirrored = (
        services(f"COMPOSE_PROFILES=demo\n{more}")
        for more in ("", example("TRAINMON_REGISTRY", "PIP_INDEX_URL"))
    )
    for name, service in mirrored.items():
        if "build" in service:
            assert service["build"]["args"] == {
                "BASE": f"mirror.example/library/{plain[name]['build']['args']['BASE']}",
                "PIP_INDEX_URL": "https://mirror.example/pypi/simple",
            }
            assert service["pull_policy"] == "build"
        else:
            assert service["image"] == f"mirror.example/{plain[name]['image']}"


def test_no_mount_is_nested_and_selinux_relabels_only_the_projects_own(services):
    resolved = services("COMPOSE_PROFILES=demo\n")
    for service in resolved.values():
        targets = [
            Path(each["target"]) for each in (*service.get("volumes", ()), *service.get("configs", ()))
        ]
        assert not [each for each in targets if set(each.parents) & set(targets)]
        for mount in (each for each in service.get("volumes", ()) if each["type"] == "bind"):
            assert mount["bind"].get("selinux") == (None if mount["target"] == "/logs" else "z")
    assert (resolved["exporter"]["pid"], "label:disable" in resolved["exporter"]["security_opt"]) == (
        "host",
        True,
    )


def test_one_line_turns_the_gpus_on(services):
    (device,) = services(example("COMPOSE_FILE"))["exporter"]["deploy"]["resources"]["reservations"][
        "devices"
    ]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu", "utility"])


@pytest.mark.parametrize("typed", ["~/runs", "/data/my runs", "runs", "../训练"])
def test_one_line_names_the_log_directory(services, tmp_path, typed):
    resolved = services(f"TRAINMON_LOGDIR={typed}\n")
    assert Path(logs_mount(resolved)["source"]) == Path(os.path.normpath(tmp_path / Path(typed).expanduser()))
    assert logs_mount(resolved)["read_only"]
    assert resolved["exporter"]["environment"]["TRAINMON_HOST_LOGDIR"] == typed


def test_widening_exposes_only_the_exporter_and_grafana(services):
    widened = services(example("TRAINMON_BIND") + "TRAINMON_TOKEN=secret\n")
    exposed = {name for name, hosts in published(widened).items() if hosts - {"127.0.0.1"}}
    assert exposed == {"exporter", "grafana"}
    assert {widened[name]["environment"]["TRAINMON_BIND"] for name in exposed} == {"0.0.0.0"}
    assert widened["exporter"]["environment"]["TRAINMON_TOKEN"] == "secret"
    assert "--web.cors.origin=none" in widened["prometheus"]["command"]


def test_every_line_of_the_example_has_an_effect(services):
    plain = services()
    for name, value in re.findall(r"^#(TRAINMON_\w+)=(.*)", example(), flags=re.MULTILINE):
        assert services(f"{name}={'1' if name.endswith(('PORT', 'USER')) else value or 'x'}\n") != plain, name


def test_nothing_stands_in_the_way_of_the_snap_of_apparmor_or_of_older_compose(services):
    assert "no-new-privileges" not in str(services())
    assert "apparmor:unconfined" in services()["exporter"]["security_opt"]
    text = (Path(__file__).parents[2] / "docker-compose.yml").read_text()
    assert re.findall(r"\$\{\w+\}", text) == []  # Compose 2.26 warns of each, even inside `:+`.
