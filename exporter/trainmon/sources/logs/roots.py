"""The directories that the user has named, and what each is called."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from trainmon.sources.logs.directory import LogDirectory


def watch_directories(roots: Sequence[Path], host_path: str | None = None) -> list[LogDirectory]:
    """`host_path` is where the first of them lies on the host, when we run in a container."""
    unique = list({root.resolve(): Path(os.path.abspath(root)) for root in roots}.values())
    # What comes before a `~` or `..` cannot be known from inside the container.
    on_host = re.sub(r"^(~[^/]*|\.\.)(/\.\.)*(/|$)", "", os.path.normpath(host_path)) if host_path else ""
    return [
        LogDirectory(root, on_host if root is unique[0] else "", _label(root, unique), set(map(str, unique)))
        for root in unique
    ]


def _label(root: Path, roots: list[Path]) -> str:
    """Return as much of the path's end as no other root shares."""
    for length in range(1, len(root.parts)):
        if sum(other.parts[-length:] == root.parts[-length:] for other in roots) == 1:
            return "/".join(root.parts[-length:])
    return str(root)
