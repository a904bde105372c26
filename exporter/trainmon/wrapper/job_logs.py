"""Which log directories a job writes.

An event file names its process, or is held open by it. A Trainer's JSON files do neither. They are the job's
if they are new and lie in the output directory that the command names, or hold the losses that the job printed.
A tracker's run file is held open too, and belongs to the training that is under way.
"""

import contextlib
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath

import psutil

from trainmon.model.host import ProcessRef
from trainmon.model.run import Mode, Setting
from trainmon.sources.logs.directory import OPENED_AT
from trainmon.sources.logs.formats import is_log
from trainmon.sources.logs.layout import layout_of, local_writer
from trainmon.sources.logs.plans import plan_from_texts
from trainmon.sources.logs.tail import Tail
from trainmon.sources.logs.trackers.places import RUN_FILE, home_of
from trainmon.sources.logs.tree import CHECKPOINT, SKIPPED
from trainmon.wrapper.lightning_tables import is_own_table

MAX_ENTRIES = 20_000  # A search stops after this many, since a working directory may hold a data set.
MAX_IN_A_FOLDER = 1000
CLOCK_SLACK = 2.0
MATCHED_LOSSES = 3
MAX_PRINTED_LOSSES = 100_000
OUTPUT_KEY = re.compile(
    r"(?:.*\.)?(?:out(?:put)?|(?:out(?:put)?|save|ckpt|checkpoint|work|exp)_?(?:dir|path|folder))"
)
PRINTED_LOSS = re.compile(rb"loss': '?(\d+\.?\d*(?:e-?\d+)?)")


class JobLogs:
    def __init__(
        self, command: Sequence[str], settings: Mapping[str, Setting], output: Callable[[], bytes]
    ) -> None:
        """Call it just before the launch. `output` gives the end of what the job has printed."""
        self._roots = [*map(str, settings.values()), *command, "."]
        named = (str(value) for key, value in settings.items() if value and OUTPUT_KEY.fullmatch(key))
        self._output_dirs = set(map(os.path.realpath, named))
        self._output = output
        self._since = time.time()
        self._pids: set[int] = set()
        self._jobs: list[dict[PurePosixPath, ProcessRef]] = []  # Each directory has its first writer.
        self._directory = PurePosixPath(os.path.realpath("."))
        self._seen_trackers: set[str] = set()
        self._trackers: dict[int, str] = {}  # Each training, by its index, has one such file at most.
        self._tables: dict[str, bool] = {}  # Each is judged once, since a rival may be gone later.
        self._printed: set[str] = set()
        self._homes: dict[str, PurePosixPath] = {}  # Keyed by file.
        self._scores: dict[str, tuple[str, Mode | None]] = {}  # Keyed by file, in the order found.
        # Each JSON file has its time and its last losses.
        self._losses: dict[str, tuple[float, set[str]]] = {}

    def find(self, processes: Iterable[psutil.Process], job_pid: int) -> list[list[str]]:
        """Return the directories of each training that the command has begun, in their order."""
        files = []
        self._pids.add(job_pid)  # It may be gone already.
        for process in processes:
            self._pids.add(process.pid)
            files += _written_by(process)
        held_open = set(files)
        if len(self._printed) < MAX_PRINTED_LOSSES:
            self._printed.update(_rounded(float(each)) for each in PRINTED_LOSS.findall(self._output()))
        roots = dict.fromkeys(os.path.realpath(root) for root in self._roots if os.path.isdir(root))
        for root in roots:
            files += [entry.path for entry in islice(_entries(root), MAX_ENTRIES) if self._is_ours(entry)]
        trackers = {file for file in files if RUN_FILE.fullmatch(os.path.basename(file))}
        for file in sorted({*files} - trackers, key=lambda file: (_opened(file).alive_at or math.inf, file)):
            if home := self._home(file):
                self._add(home, _opened(file))
        for file in sorted(trackers - self._seen_trackers):
            self._add_tracker(file, held_open)
        found = [[*map(str, job)] for job in self._jobs]
        for index, file in self._trackers.items():
            found[index].append(str(home_of(PurePosixPath(file))))
        return found

    @property
    def score(self) -> tuple[str, Mode | None]:
        """The latest training keeps its best checkpoint by this metric, which its output does not name."""
        homes = self._jobs[-1] if self._jobs else {}
        own = (each for file, each in reversed(self._scores.items()) if self._homes.get(file) in homes)
        return next(own, ("", None))

    def folder_of(self, home: str) -> str:
        """Return the directory to watch. A tracker's home names its run, and is no directory."""
        files = (PurePosixPath(file) for file in reversed(self._trackers.values()))
        return next((str(file.parent) for file in files if str(home_of(file)) == home), home)

    def _add_tracker(self, file: str, held_open: set[str]) -> None:
        """One that opens after the last has closed is the next training. One beside it is a rank's, or a copy."""
        self._seen_trackers.add(file)
        last = self._trackers.get(len(self._jobs) - 1)
        if last in held_open:
            return
        if not self._jobs or (last and home_of(PurePosixPath(last)) != home_of(PurePosixPath(file))):
            self._jobs.append({})
        self._trackers[len(self._jobs) - 1] = file

    def _add(self, home: PurePosixPath, writer: ProcessRef) -> None:
        """A training may keep its checkpoints apart from its event files, or open several writers at its start."""
        known = [(each, self._is_aside(each, first)) for job in self._jobs for each, first in job.items()]
        if any(home == each or (home.is_relative_to(each) and not aside) for each, aside in known):
            return
        last = self._jobs[-1] if self._jobs else {}
        others = [first for each, first in last.items() if not self._is_aside(each, first)]
        same_kind = [each for each in others if bool(each.pid) == bool(writer.pid)]
        together = (
            each.pid == writer.pid != 0 and writer.alive_at - each.alive_at <= CLOCK_SLACK
            for each in same_kind
        )
        is_next = not all(together) or (others and self._has_checkpoints_of_its_own(writer))
        if not self._jobs or (is_next and not self._is_aside(home, writer)):
            self._jobs.append({})
        self._jobs[-1][home] = writer

    def _is_aside(self, home: PurePosixPath, writer: ProcessRef) -> bool:
        """A table in the working directory says nothing of where one training ends, or of what lies below."""
        return home == self._directory and not writer.pid

    def _has_checkpoints_of_its_own(self, writer: ProcessRef) -> bool:
        """Whether these are JSON files, and the last training has some beside its event files already."""
        return not writer.pid and any(
            home in self._jobs[-1] and home != self._directory and not _opened(file).pid
            for file, home in self._homes.items()
        )

    def _is_ours(self, entry: os.DirEntry[str]) -> bool:
        if not is_log(entry.name):
            return False
        if writer := local_writer(entry.name):
            return writer.pid in self._pids and writer.alive_at >= self._since - CLOCK_SLACK
        with contextlib.suppress(OSError):
            if (modified := entry.stat().st_mtime) >= self._since - CLOCK_SLACK:
                named = str(self._home(entry.path)) in self._output_dirs and modified >= self._since
                if entry.path not in self._tables and modified >= self._since:
                    self._tables[entry.path] = is_own_table(entry.path, self._since, self._pids)
                return named or self._tables.get(entry.path) or self._was_printed(entry.path, modified)
        return False

    def _was_printed(self, file: str, modified: float) -> bool:
        if not self._printed:
            return False
        if file not in self._losses or self._losses[file][0] != modified:
            series = (each for stretch in Tail(Path(file)).read() for each in stretch.content.series)
            # A loss of 0 or NaN is the same in every broken job, so it proves nothing.
            losses = [
                value
                for each in series
                if each.tag.rpartition("/")[2] in ("loss", "train_loss")
                for value in each.values
                if 0 < value < math.inf
            ]
            self._losses[file] = modified, set(map(_rounded, losses[-MATCHED_LOSSES:]))
        return bool(last := self._losses[file][1]) and last <= self._printed

    def _home(self, file: str) -> PurePosixPath | None:
        """Return the directory that the exporter takes for the file's job, once the file has a first record."""
        if file not in self._homes:
            with contextlib.suppress(OSError):
                for content, *_ in islice(Tail(Path(file)).read(), 1):
                    if content.first_tag is not None:
                        if content.plan and content.plan.score:
                            self._scores[file] = content.plan.score, content.plan.mode
                        plan = plan_from_texts(content.texts)
                        self._homes[file] = layout_of(
                            PurePosixPath(file), content.first_tag, plan, _logs_in
                        ).home
        return self._homes.get(file)


def _opened(file: str) -> ProcessRef:
    """Return who opened an event file, and when. The process is 0 for a JSON file, and -1 if it is not named."""
    name = os.path.basename(file)
    opened = OPENED_AT.search(name)
    return local_writer(name) or (ProcessRef(-1, alive_at=int(opened[1])) if opened else ProcessRef(0))


def _rounded(loss: float) -> str:
    """Transformers 5 prints four significant digits of the value that it saves."""
    return f"{loss:.4g}"


def _logs_in(folder: PurePosixPath) -> list[str]:
    with contextlib.suppress(OSError):
        return list(filter(is_log, os.listdir(folder)))
    return []


def _written_by(process: psutil.Process) -> list[str]:
    with contextlib.suppress(psutil.Error):
        files = process.open_files()
        return [
            each.path
            for each in files
            if is_log(os.path.basename(each.path)) and getattr(each, "mode", "") != "r"
        ]
    return []


def _entries(root: str) -> Iterator[os.DirEntry[str]]:
    """Yield the nearest first."""
    folders = deque([root])
    while folders:
        folder = folders.popleft()
        descend = not CHECKPOINT.fullmatch(os.path.basename(folder))
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, MAX_IN_A_FOLDER):
                yield entry
                if descend and entry.is_dir(follow_symlinks=False) and not SKIPPED.fullmatch(entry.name):
                    folders.append(entry.path)
