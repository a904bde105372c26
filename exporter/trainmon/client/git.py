"""The commit that a job's code is at. It is read from files, since a trainer should start no process for us."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

COMMIT = re.compile(r"[0-9a-f]{40,64}")


def commit_of(command: Sequence[str]) -> str | None:
    """Look in the repository of the command's script, or else in that of the working directory."""
    scripts = [word for word in command if word.endswith((".py", ".sh")) and os.path.isfile(word)]
    with suppress(OSError, ValueError):
        for start in (*(Path(each).resolve().parent for each in scripts[:1]), Path.cwd()):
            if folder := next((each for each in (start, *start.parents) if (each / ".git").exists()), None):
                found = _head(folder / ".git")
                return found if COMMIT.fullmatch(found) else None
    return None


def _head(own: Path) -> str:
    if own.is_file():  # A worktree or a submodule names its real directory.
        own = own.parent / _text(own).removeprefix("gitdir: ")
    head = _text(own / "HEAD")
    if not head.startswith("ref: "):
        return head
    branch = head.removeprefix("ref: ")
    shared = own / _text(own / "commondir") if (own / "commondir").exists() else own
    if (shared / branch).exists():
        return _text(shared / branch)
    packed = (line.partition(" ") for line in _text(shared / "packed-refs").splitlines())
    return next((commit for commit, _, name in packed if name == branch), "")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip()
