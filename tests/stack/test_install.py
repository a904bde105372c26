"""The package as users get it: installed in a clean environment, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest
import yaml

from support.bots import Bots
from support.events import EventFile
from support.exporter import free_port, wait_for
from support.programs import need, need_stack
from support.scripts import script
from support.stack import TIMEOUT, Up
from trainmon.up.bundle import BUNDLE, PARTS


@pytest.fixture
def env(tmp_path):
    """The environment of a shell in which a new, empty virtual environment is active."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip = tmp_path / "venv/bin/pip"  # Installing a pip of its own would take five seconds.
    pip.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m pip --python "{pip.parent}/python" "$@"\n')
    pip.chmod(0o755)
    # Compiling every dependency would double the time. pip reads its `no-` variables inverted.
    lazily = {"PIP_NO_COMPILE": "0", "PYTHONDONTWRITEBYTECODE": ""}
    return os.environ | {"PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}"} | lazily


def copy(name, target):
    if (BUNDLE / name).is_dir():
        shutil.copytree(BUNDLE / name, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(BUNDLE / name, target)


def build_wheel(source):
    subprocess.run([sys.executable, "-m", "build", "--outdir", source.parent, source], check=True)
    (wheel,) = source.parent.glob("*.whl")
    return wheel


def commit_to_git(source):
    git = [
        need("git"),
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        subprocess.run([*git, *arguments], cwd=source, check=True)
    return f"git+{source.as_uri()}"


def test_the_installed_package_runs_the_stack(tmp_path, env):
    """From a wheel and from git, in one environment so that the dependencies are installed once."""
    need_stack()
    for publish in (build_wheel, commit_to_git):
        install_and_run(tmp_path / publish.__name__, env, publish, tmp_path / "venv/bin/trainmon")
        subprocess.run(["pip", "uninstall", "--quiet", "--yes", "trainmon"], env=env, check=True)


def install_and_run(tmp_path, env, publish, command):
    source = tmp_path / "source"
    for name in ("exporter", *PARTS):
        copy(name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        copy(name, source)
    subprocess.run(["pip", "install", "--quiet", publish(source)], env=env, check=True)
    shutil.rmtree(source)
    # The list of commands imports each of them, so it fails for a dependency that is not declared.
    assert "doctor" in subprocess.check_output([command, "--help"], env=env, text=True)

    with Up(tmp_path, env=env, trainmon=[command]) as stack:
        stack.wait_until_ready()
        wait_for(lambda: stack.query("up", by="job").get("trainmon") == 1, timeout=TIMEOUT)
        rules = {rule["name"] for group in stack.api("rules")["groups"] for rule in group["rules"]}
        assert {"GpuTemperatureHigh", "GpuMemoryHigh", "dcgm_fb_used"} <= rules
        assert (stack.data_dir / "generated/grafana/dashboards/overview.json").is_file()
        assert all(stack.get("exporter", path) for path in ("/monitor", "/monitor/main.js", "/runbooks"))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the image reads pyproject.toml with tomllib")
def test_the_dockerfiles_install_and_command_pass_the_compose_health_check(tmp_path, env):
    """Follows the Dockerfile's COPY, pip and CMD lines by hand, with a loopback port for its own."""
    dockerfile = (BUNDLE / "exporter/Dockerfile").read_text()

    def lines(keyword):
        return re.findall(rf"^{keyword} (.*)", dockerfile, flags=re.MULTILINE)

    for keyword, line in re.findall(r"^(COPY|RUN) (.*)", dockerfile, flags=re.MULTILINE):
        *names, target = line.split()
        for name in names if keyword == "COPY" else ():
            assert f"!{name}" in (BUNDLE / ".dockerignore").read_text().splitlines()
            copy(name, tmp_path / "src" / target)
        if "pip " in line:
            # Once the code is there, nothing is downloaded.
            assert ("--no-index" in line) == (tmp_path / "src/exporter").exists()
            subprocess.run(line, shell=True, cwd=tmp_path / "src", env=env, check=True)
    assert lines("USER") == ["1000:1000"]

    address = f"127.0.0.1:{free_port()}"
    env |= dict(pair.split("=") for line in lines("ENV") for pair in line.split())
    env |= {"TRAINMON_LISTEN": address, "TRAINMON_DATA_DIR": str(tmp_path / "data")}
    service = yaml.safe_load((BUNDLE / "docker-compose.yml").read_text())["services"]["exporter"]
    check = [word.replace("127.0.0.1:9400", address) for word in service["healthcheck"]["test"][1:]]

    def healthy():
        return subprocess.run(check, env=env, capture_output=True).returncode == 0

    assert not healthy()
    with subprocess.Popen(json.loads(*lines("CMD")), cwd=tmp_path, env=env) as exporter:
        try:
            wait_for(healthy, timeout=TIMEOUT)
        finally:
            exporter.terminate()
    assert exporter.returncode == 0


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest releases have no wheels for this Python")
def test_installing_beside_the_oldest_dependencies_changes_none_and_the_main_job_runs(tmp_path, env):
    def run(*command):
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    declared = (BUNDLE / "pyproject.toml").read_text().partition("dependencies = [")[2].partition("]")[0]
    floors = [each.replace(">=", "==") for each in re.findall(r'"(.+?)"', declared)]
    run("pip", "install", "--quiet", "--only-binary=:all:", *floors)
    before = set(run("pip", "freeze").stdout.splitlines())
    for name in ("exporter", *PARTS):
        copy(name, tmp_path / "source" / name)
    for name in ("pyproject.toml", "README.md"):
        copy(name, tmp_path / "source")
    run("pip", "install", "--quiet", "./source")
    changes = before ^ set(run("pip", "freeze").stdout.splitlines())
    assert [each.split()[0] for each in changes] == ["trainmon"]

    job = """
        import trainmon
        run = trainmon.init("old", log_dir="events")
        for step in range(5):
            run.log({"loss": 2.0}, step)
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    """
    with Bots() as bots:
        env |= bots.env("wecom", "apprise")
        command = ["trainmon", "run", "python", script(tmp_path, job)]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, "cuda_oom" in done.stderr) == (1, True), done.stderr
        assert 'pip install "trainmon[tensorboard]"' in done.stderr
        assert bots.about("Training failed · old") and bots.about("Training failed · old", "apprise")

    events = EventFile(tmp_path / "logs", time.time()).text("args", '{"max_steps": 3000}', time.time())
    for step in range(1, 3001):
        events.log(step, time.time(), {"train/loss": 2.0 if step < 3000 else float("nan")})
    assert "The loss is nan at step 3000" in run("trainmon", "inspect", "logs").stdout
    refused = subprocess.run(["trainmon", "serve", "--kubernetes"], env=env, capture_output=True, text=True)
    assert (refused.returncode, "trainmon[kubernetes]" in refused.stderr, "Traceback" in refused.stderr) == (
        1,
        True,
        False,
    )
