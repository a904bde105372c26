"""The last push of a job that ended while no exporter answered. It waits on disk for the exporter."""

import contextlib
import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

MAX_OUTCOMES = 200
LOOPBACK = ("127.0.0.1", "localhost", "::1")


def state_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "trainmon"


def make_private(folder: Path) -> None:
    """The folder lies in the state directory. No other user may look into either."""
    folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    folder.mkdir(exist_ok=True, mode=0o700)


def write_private(path: Path, body: bytes) -> None:
    """No reader ever sees half of the file."""
    make_private(path.parent)
    draft = path.with_suffix(".new")
    draft.write_bytes(body)
    draft.replace(path)


def leave_outcome(url: str, client: str, body: bytes) -> Path | None:
    """Return the file, or None if the disk will not have it. Only the exporter at `url` takes it."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        address, directory = urlsplit(url), state_directory() / "outcomes"
        # A home directory may be shared by many hosts, so the name says which exporter is meant.
        host = socket.gethostname() if address.hostname in LOOPBACK else address.hostname or ""
        path = directory / f"{_prefix(host, address.port or 80)}{client}.json"
        write_private(path, body)
        for old in _oldest_first(directory, "")[:-MAX_OUTCOMES]:
            discard_outcome(old)
        return path
    return None


def read_outcomes(port: int) -> list[tuple[Path, bytes]]:
    """Return what was left for this host's exporter on that port, the oldest first."""
    found = []
    with contextlib.suppress(OSError, RuntimeError):
        for path in _oldest_first(state_directory() / "outcomes", _prefix(socket.gethostname(), port)):
            with contextlib.suppress(OSError):
                found.append((path, path.read_bytes()))
    return found


def discard_outcome(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _prefix(host: str, port: int) -> str:
    return f"{host.lower()}-{port}-"


def _oldest_first(directory: Path, prefix: str) -> list[Path]:
    times = {}
    for path in directory.glob("*.json"):
        if path.name.startswith(prefix):
            with contextlib.suppress(FileNotFoundError):  # Another process has taken it meanwhile.
                times[path] = path.stat().st_mtime
    return sorted(times, key=times.__getitem__)
