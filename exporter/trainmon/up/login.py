"""Writes the files that close Prometheus and Alertmanager. Compose runs this module before it starts them."""

import os
import re
import secrets
import sys
from pathlib import Path

import bcrypt

from trainmon.sources.login import PASSWORD, USER

WEB_CONFIG = "web.yml"
# The password is random, so a slow hash would protect nothing, and each wrong guess would take CPU from the training.
BCRYPT_ROUNDS = 4


def write_login(directory: Path, token: str | None, mode: int = 0o600) -> str:
    """Return the password, which is made once and kept. It is not the token, which every trainer knows."""
    directory.mkdir(exist_ok=True)
    saved = directory / PASSWORD
    password = saved.read_text("utf-8", "replace").strip() if saved.exists() else ""
    if not re.fullmatch(r"[0-9a-f]{32}", password):
        password = secrets.token_hex(16)
    hashed = bcrypt.hashpw(password.encode(), bcrypt.gensalt(BCRYPT_ROUNDS)).decode()
    _write(saved, password, mode)
    _write(directory / WEB_CONFIG, f"basic_auth_users:\n  {USER}: {hashed}", mode)
    _write(directory / "relay-token", token or "none", mode)  # A relay with no token ignores what is sent.
    return password


def _write(path: Path, text: str, mode: int) -> None:
    """Replace the file in one step: a running server reads it at each request, and an empty web.yml is open."""
    draft = path.with_suffix(".new")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        os.fchmod(file.fileno(), mode)
        file.write(os.fsencode(text + "\n"))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


if __name__ == "__main__":
    # Each container has a user of its own. On the host, only root can enter Docker's volumes.
    write_login(Path(sys.argv[1]), os.environ.get("TRAINMON_TOKEN"), mode=0o644)
