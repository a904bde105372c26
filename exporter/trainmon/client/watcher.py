"""A process beside the job that tells its user's chats, where no exporter does. The client sends it a copy.

One watcher serves all of a user's jobs that have the same settings, and leaves soon after the last of them.
"""

import fcntl
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from trainmon.client.outcomes import make_private, state_directory
from trainmon.model.chats import all_addresses, chat_key
from trainmon.sources.host.namespace import pid_space

# A watcher lives and dies with the scheduler's job that has started it.
OTHER_SETTINGS = ("TZ", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
OF_ONE_RUN = ("TRAINMON_RUN", "TRAINMON_PARENT")
PATHS = ("TRAINMON_CONFIG", "XDG_STATE_HOME")
RESTART_SECONDS = 30.0


class Watcher:
    def __init__(self, addresses: list[str]) -> None:
        self._addresses = addresses
        self._started_at = -RESTART_SECONDS
        # A notebook may set other chats for its next run, and a job may change its directory.
        self._environment = {
            name: os.path.abspath(os.path.expanduser(value)) if name in PATHS and value else value
            for name, value in os.environ.items()
        }

    @classmethod
    def if_wanted(cls, rank: int) -> "Watcher | None":
        """`trainmon run` tells the chats itself. Of a job on many nodes, only the first node does."""
        local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or str(rank)
        is_off = os.environ.get("TRAINMON_NOTIFY") == "off" or "TRAINMON_PARENT" in os.environ
        # A frozen program's `sys.executable` would start the training again.
        if is_off or local_rank != str(rank) or getattr(sys, "frozen", False):
            return None
        return cls(addresses) if (addresses := all_addresses(os.environ)) else None

    @property
    def keys(self) -> set[str]:
        return {*map(chat_key, self._addresses)}

    def url(self) -> str:
        """Start it unless it runs. Its port is open at once, so a push waits for it. Raises OSError."""
        space = pid_space().split("/")[: 2 if sys.platform == "linux" else 1]
        settings = [
            (name, value)
            for name, value in self._environment.items()
            if name in OTHER_SETTINGS or (name.startswith("TRAINMON_") and not name.startswith(OF_ONE_RUN))
        ]
        name = chat_key(ascii([*space, *sorted(settings)]))
        path = state_directory() / "watchers" / name
        make_private(path.parent)
        with path.open("a+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # The watcher holds it.
                for _ in range(50):
                    if url := path.read_text():
                        return url
                    time.sleep(0.01)
                raise
            if time.monotonic() < self._started_at + RESTART_SECONDS:
                raise OSError(f"it has stopped; see {path}.log")
            self._started_at = time.monotonic()
            with socket.create_server(("127.0.0.1", 0)) as server:
                path.write_text(url := f"http://127.0.0.1:{server.getsockname()[1]}")
                _start(path, server.fileno(), lock.fileno(), self._environment)
            return url


def _start(path: Path, server: int, lock: int, environment: dict[str, str]) -> None:
    """The shell exits at once, so the job has no child that it did not start, and no pipe of its stays open."""
    command = [sys.executable, "-m", "trainmon", "clients", str(server), str(path)]
    environment = environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path[1:]))}
    with open(f"{path}.log", "w") as log:
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=(server, lock),
            cwd="/",
            env=environment,
            start_new_session=True,
            check=False,
        )
