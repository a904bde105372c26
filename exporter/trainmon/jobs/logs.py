"""Which log directories a job writes.

An event file names its process, or is held open by it, and so is a tracker's file. A Trainer's JSON files and
Lightning's table do neither. They are the job's if they are new and lie in the output directory that the command
names. Otherwise it is only a guess: no other trainer works there, or they hold the losses that the job printed.
"""

import contextlib
import math
import os
import re
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath

import psutil

from trainmon.detect.same_points import LossSample
from trainmon.jobs.command import settings_of
from trainmon.model.host import ProcessRef
from trainmon.model.run import OUTPUT_KEY, Mode
from trainmon.sources.host.jobs import is_scheduled, may_train_in, written_by
from trainmon.sources.logs.directory import OPENED_AT
from trainmon.sources.logs.formats import is_log
from trainmon.sources.logs.layout import layout_of, local_writer
from trainmon.sources.logs.plans import plan_from_texts
from trainmon.sources.logs.tail import Tail
from trainmon.sources.logs.trackers.places import RUN_FILE, run_path_of
from trainmon.sources.logs.tree import CHECKPOINT, SKIPPED

MAX_ENTRIES = 20_000  # A search stops after this many, since a working directory may hold a data set.
MAX_IN_A_FOLDER = 1000
MAX_ROOTS = 2000
START_SLACK = 0.02  # A file's time comes from a coarser clock than ours.
CLOCK_SLACK = 2.0
VERSION = re.compile(r"version_\d+")  # Lightning numbers its trainings so.
GUESSED = re.compile(r".*/(?:version_\d+/metrics\.csv|trainer_state\.json|trainer_log\.jsonl|logging\.jsonl)")


class JobLogs:
    def __init__(self, printed: LossSample, running: psutil.Process | None = None) -> None:
        """Call it just before the launch, unless the job is `running`. `printed` gets the losses that the job prints."""
        self.files: dict[str, None] = {}  # These are all that were found.
        # The run paths whose files the job holds open. A file with no record yet gives "".
        self.held_open: set[str] = set()
        self.saved_at = 0.0  # A table or a checkpoint, which has no clock of its own, was last written then.
        self._caller = running or psutil.Process()
        self._roots: list[str] = []
        self._output_dirs: set[str] = set()
        self._printed = printed
        self._known: set[str] = set()  # These directories are the job's for certain.
        self.since = running.create_time() - CLOCK_SLACK / 2 if running else time.time() - START_SLACK
        self._pids: set[int] = set()
        # A file server may change the owner of a launched job's files. For a job that we only found, they must be our
        # own.
        self._owners = [os.geteuid()] if running else range(2**32)
        # Each training maps its directories to their first writers.
        self._trainings: list[dict[PurePosixPath, ProcessRef]] = []
        self._directory = PurePosixPath(running.cwd() if running else os.path.realpath("."))
        self._seen_trackers: set[str] = set()
        self._trackers: dict[int, str] = {}  # Each training, by its index, has one such file at most.
        # Each file is judged once, since another trainer may be gone later.
        self._is_alone: dict[str, bool] = {}
        self._run_paths: dict[str, PurePosixPath] = {}  # Keyed by file.
        self._scores: dict[str, tuple[str, Mode | None]] = {}  # Keyed by file, in the order found.
        self._samples: dict[str, tuple[float, LossSample]] = {}  # Each JSON file has its time and its losses.

    def add_program(self, command: Sequence[str], pid: int) -> None:
        """Search the directories that its options name. They are relative to its own working directory."""
        directory = str(self._directory)
        with contextlib.suppress(psutil.Error):
            directory = psutil.Process(pid).cwd() or directory
        settings = settings_of(command, directory)
        words = (*map(str, settings.values()), *command, ".")
        self._roots = [*dict.fromkeys([*(os.path.join(directory, each) for each in words), *self._roots])][
            :MAX_ROOTS
        ]
        named = (str(value) for key, value in settings.items() if value and OUTPUT_KEY.fullmatch(key))
        self._output_dirs = self._output_dirs | {
            os.path.realpath(os.path.join(directory, each)) for each in named
        }
        self._pids.add(pid)

    def find(self, pids: Collection[int]) -> list[list[str]]:
        """Return the directories of each training that the command has begun, in their order."""
        self._pids.update(pids)
        files = [file for pid in pids for file in written_by(pid) if is_log(os.path.basename(file))]
        held_open = set(files)
        roots = dict.fromkeys(os.path.realpath(root) for root in self._roots if os.path.isdir(root))
        for root in roots:
            files += [entry.path for entry in islice(_entries(root), MAX_ENTRIES) if self._is_ours(entry)]
        self.files = self.files | dict.fromkeys(files)  # Another thread may be reading the old one.
        trackers = {file for file in files if RUN_FILE.fullmatch(os.path.basename(file))}
        for file in sorted({*files} - trackers, key=lambda file: (_opened(file).alive_at or math.inf, file)):
            if run_path := self._run_path(file):
                self._add(run_path, _opened(file))
                if file in held_open or file not in self._is_alone:
                    self._known.add(str(run_path))
        for file in sorted(trackers - self._seen_trackers):
            self._add_tracker(file, held_open)
        self.held_open = {str(self._run_paths.get(file, "")) for file in held_open - trackers}
        for file in (each for each in files if not _opened(each).pid):
            with contextlib.suppress(OSError):
                self.saved_at = max(self.saved_at, os.path.getmtime(file))
        found = [[*map(str, training)] for training in self._trainings]
        for index, file in self._trackers.items():
            found[index].append(str(run_path_of(PurePosixPath(file))))
        return found

    @property
    def score(self) -> tuple[str, Mode | None]:
        """The latest training keeps its best checkpoint by this metric, which its output does not name."""
        run_paths = self._trainings[-1] if self._trainings else {}
        own = (
            each for file, each in reversed(self._scores.items()) if self._run_paths.get(file) in run_paths
        )
        return next(own, ("", None))

    def is_guessed(self, run_path: str) -> bool:
        return run_path not in self._known and self.folder_of(run_path) == run_path

    def folder_of(self, run_path: str) -> str:
        """Return the directory to watch. A tracker's run path names its run, and is no directory."""
        files = (PurePosixPath(file) for file in reversed(self._trackers.values()))
        return next((str(file.parent) for file in files if str(run_path_of(file)) == run_path), run_path)

    def _add_tracker(self, file: str, held_open: set[str]) -> None:
        """A tracker's file that opens after the last has closed is the next training's. Otherwise it is a rank's or a copy."""
        self._seen_trackers.add(file)
        last = self._trackers.get(len(self._trainings) - 1)
        if last in held_open:
            return
        if not self._trainings or (
            last and run_path_of(PurePosixPath(last)) != run_path_of(PurePosixPath(file))
        ):
            self._trainings.append({})
        self._trackers[len(self._trainings) - 1] = file

    def _add(self, run_path: PurePosixPath, writer: ProcessRef) -> None:
        """A training may keep its checkpoints apart from its event files, or open several writers at its start."""
        known = [
            (each, self._is_table_in_cwd(each, first))
            for training in self._trainings
            for each, first in training.items()
        ]
        if any(run_path == each or (run_path.is_relative_to(each) and not in_cwd) for each, in_cwd in known):
            return
        last = self._trainings[-1] if self._trainings else {}
        others = [first for each, first in last.items() if not self._is_table_in_cwd(each, first)]
        same_kind = [each for each in others if bool(each.pid) == bool(writer.pid)]
        together = (
            each.pid == writer.pid != 0 and writer.alive_at - each.alive_at <= CLOCK_SLACK
            for each in same_kind
        )
        is_next_version = any(
            VERSION.fullmatch(run_path.name) and each.parent == run_path.parent for each in last
        )
        is_next = (
            is_next_version or not all(together) or (others and self._has_checkpoints_of_its_own(writer))
        )
        if not self._trainings or (is_next and not self._is_table_in_cwd(run_path, writer)):
            self._trainings.append({})
        self._trainings[-1][run_path] = writer

    def _is_table_in_cwd(self, run_path: PurePosixPath, writer: ProcessRef) -> bool:
        """A table in the working directory says nothing of where one training ends, or of what lies below."""
        return run_path == self._directory and not writer.pid

    def _has_checkpoints_of_its_own(self, writer: ProcessRef) -> bool:
        """Whether these are JSON files, and the last training has some beside its event files already."""
        return not writer.pid and any(
            run_path in self._trainings[-1] and run_path != self._directory and not _opened(file).pid
            for file, run_path in self._run_paths.items()
        )

    def _is_ours(self, entry: os.DirEntry[str]) -> bool:
        if not is_log(entry.name):
            return False
        if writer := local_writer(entry.name):
            return writer.pid in self._pids and writer.alive_at >= self.since - CLOCK_SLACK
        with contextlib.suppress(OSError):
            if (modified := entry.stat().st_mtime) < self.since or entry.stat().st_uid not in self._owners:
                return False
            if str(self._run_path(entry.path)) in self._output_dirs:
                return True
            if GUESSED.fullmatch(entry.path):
                if entry.path not in self._is_alone:
                    self._is_alone[entry.path] = self._has_no_other_writer(Path(entry.path))
                return self._is_alone[entry.path] or self._was_printed(entry.path, modified)
        return False

    def _has_no_other_writer(self, file: Path) -> bool:
        """A scheduler's other jobs may write here from hosts that we cannot see."""
        with contextlib.suppress(OSError):
            if file.with_name("hparams.yaml").stat().st_mtime < self.since:
                return False
        family = set(self._pids)
        with contextlib.suppress(psutil.Error):
            family.update(each.pid for each in self._caller.parents())
        return not (is_scheduled() or may_train_in(file, Path(self._directory), family))

    def _was_printed(self, file: str, modified: float) -> bool:
        if self._samples.get(file, (None,))[0] != modified and self._printed.steps:
            self._samples[file] = modified, (sample := LossSample())
            for series in (each for stretch in Tail(Path(file)).read() for each in stretch.content.series):
                if series.tag == "train/loss":
                    sample.add(series)
        return file in self._samples and self._samples[file][1].compare(self._printed).is_same

    def _run_path(self, file: str) -> PurePosixPath | None:
        """Return the directory that the exporter takes for the file's job, once the file has a first record."""
        if file not in self._run_paths:
            with contextlib.suppress(OSError):
                for content, *_ in islice(Tail(Path(file)).read(), 1):
                    if content.first_tag is not None:
                        if content.plan and content.plan.score:
                            self._scores[file] = content.plan.score, content.plan.mode
                        plan = plan_from_texts(content.texts)
                        self._run_paths[file] = layout_of(
                            PurePosixPath(file), content.first_tag, plan, _logs_in
                        ).run_path
        return self._run_paths.get(file)


def _opened(file: str) -> ProcessRef:
    """Return who opened an event file, and when. The process is 0 for a JSON file, and -1 if it is not named."""
    name = os.path.basename(file)
    opened = OPENED_AT.search(name)
    return local_writer(name) or (ProcessRef(-1, alive_at=int(opened[1])) if opened else ProcessRef(0))


def _logs_in(folder: PurePosixPath) -> list[str]:
    with contextlib.suppress(OSError):
        return list(filter(is_log, os.listdir(folder)))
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
