"""dcgm-exporter's job-mapping directory: a file named GPU or GPU.INSTANCE holds one job a line."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from trainmon.model.errors import SourceError

FILE_NAME = re.compile(r"\d+(\.\d+)?")
MAX_JOBS = 64  # Each job repeats all of its GPU's series.
MAX_CHARACTERS = 16_384


def poll_jobs(directory: Path) -> Iterator[dict[str, list[str]]]:
    jobs = {}
    try:
        for path in directory.iterdir():
            if FILE_NAME.fullmatch(path.name) and path.is_file():
                with contextlib.suppress(FileNotFoundError):  # Its job has just ended.
                    jobs[path.name] = _jobs_in(path)
    except OSError as error:
        raise SourceError(f"cannot read {error.filename or directory}: {error.strerror}") from None
    yield jobs


def _jobs_in(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(MAX_CHARACTERS).splitlines()
    # A job named twice would be a duplicate series.
    return list(dict.fromkeys(filter(None, map(str.strip, lines))))[:MAX_JOBS]
