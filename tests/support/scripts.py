"""Training scripts in child processes."""

import os
import subprocess
import sys
import textwrap

from support.exporter import free_port


def script(directory, text, name="train.py"):
    path = directory / name
    path.write_text(textwrap.dedent(text))
    return path


def python(path, *arguments, env=None):
    command = [sys.executable, *map(str, (path, *arguments))]
    return subprocess.run(
        command, cwd=path.parent, env=os.environ | (env or {}), capture_output=True, text=True, timeout=180
    )


def torchrun(path, *arguments):
    """The command for two gloo ranks on loopback."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return [
        "env",
        "GLOO_SOCKET_IFNAME=lo",
        sys.executable,
        *launch,
        f"--master-port={free_port()}",
        str(path),
        *arguments,
    ]
