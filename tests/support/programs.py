"""System programs that tests need. A missing one skips the test, but under CI it fails it."""

import os
import shutil
import subprocess

import pytest


def need(*names):
    """The path of a program that goes by any of these names."""
    for name in names:
        if path := shutil.which(name):
            return path
    return _missing(names[0])


def need_stack():
    return need("prometheus"), need("alertmanager", "prometheus-alertmanager")


def need_compose():
    """The command for Docker Compose, which is a plugin of Docker's or a program of its own."""
    docker = shutil.which("docker")
    if docker and subprocess.run([docker, "compose", "version"], capture_output=True).returncode == 0:
        return [docker, "compose"]
    return [need("docker-compose")]


def _missing(name):
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    stop(f"{name} is not on PATH; `make test` installs it or says how")
