"""One watched directory: what is new in it, run by run."""

import contextlib
import errno
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path, PurePosixPath

from trainmon.model.errors import SourceError
from trainmon.model.host import ProcessRef
from trainmon.model.logs import (
    COPY_SECONDS,
    SOURCES,
    CaughtUp,
    Checkpoints,
    Idle,
    LogChunk,
    LogsGone,
    LogUpdate,
    ParsedBatch,
    RunLocation,
    Unreadable,
)
from trainmon.model.run import run_name
from trainmon.sources.host.jobs import OutputWriters, holder_of
from trainmon.sources.logs.console import ConsoleTail
from trainmon.sources.logs.formats import CONSOLE, Format, format_of
from trainmon.sources.logs.layout import Layout, layout_of, likely_run_path, local_writer
from trainmon.sources.logs.plans import plan_from_texts
from trainmon.sources.logs.skipped import SkippedFiles
from trainmon.sources.logs.tables.columns import NotALogError, UnreadableTableError
from trainmon.sources.logs.tail import Tail
from trainmon.sources.logs.trackers import places
from trainmon.sources.logs.tree import CHECKPOINT, Tree

LIVE_LOGS = 512
HUGE_BYTES = 2**25  # A log of this size takes a second to read.
OPENED_AT = re.compile(r"(?:tfevents|vdlrecords)\.(\d{1,12})")


class LogDirectory:
    def __init__(
        self,
        root: Path,
        shown_as: str = "",
        label: str = "",
        excluded: Collection[str] = (),
        *,
        final: bool = False,
        tree: Tree | None = None,
    ) -> None:
        """`shown_as` is the path on the host, and `label` tells this directory from other watched ones."""
        self._root = Path(os.path.abspath(root))  # It is not resolved, so a link keeps its name.
        self.name = shown_as or str(self._root)
        self._run_path = PurePosixPath(shown_as or self._root.resolve())
        self._own_name = PurePosixPath(self.name).name or "logs"
        self._label = label or self._own_name
        self._tree = tree or Tree(str(self._root), excluded)
        self._prefix = str(self._root).rstrip("/") + "/"
        self.skipped = SkippedFiles(self._prefix, self._run_path)
        self._writers = None if final else OutputWriters()
        self._final = final  # It is read only once.
        self._tails: dict[str, Tail] = {}
        self._locations: dict[str, RunLocation] = {}  # Keyed by `_location_key`.
        self._not_logs: set[str] = set()  # These files are named like logs, but are none.
        self._tracker_locations: dict[str, RunLocation] = {}  # Keyed by run path.
        self._has_peers = len(excluded) > 1
        # These have an unsupported format, so they are tried again only if they change.
        self._refused: set[str] = set()
        self._emptied: dict[str, str] = {}  # Each run path maps to a folder whose logs were deleted.
        self._consoles: dict[str, ConsoleTail] = {}
        self._holders: dict[str, ProcessRef | None] = {}
        self._pending: set[str] = set()
        self._rotated: set[PurePosixPath] = set()  # A checkpoint has come or gone in these folders.
        self._unreadable_files: dict[str, str] = {}
        self._reported: dict[str, str] = {}

    @property
    def progress(self) -> tuple[int, int]:
        """Return the bytes read, and bytes found."""
        return sum(tail.offset for tail in self._tails.values()), sum(
            f.size for f in self._tree.files.values()
        )

    def poll(self, budget: float = math.inf) -> Iterator[LogUpdate]:
        """Stop after `budget` seconds, so that months of old runs do not hold up a live one."""
        try:
            self._tree.scan(time.time())
        except OSError as error:
            self._forget(self._tree.take_changes() - self._tree.files.keys())
            yield from self._report_gone()
            raise SourceError(f"cannot read {self.name}: {error.strerror or error}") from None
        changed = self._tree.take_changes()
        closed, reopened = self.skipped.update(changed, self._tree.files)
        self._close(closed)
        for run in reopened:
            changed.update(files := self.skipped.files_of(run))
            if self._tree.files.keys().isdisjoint(files):
                self._emptied |= dict.fromkeys(run.run_paths, ".")
        self._forget(changed - self._tree.files.keys())
        self._queue(changed | (self._unreadable_files.keys() - self._refused))
        stop = time.monotonic() + budget
        yield from self._read_jobs(stop)
        consoles = self._pending_consoles()
        jobs_wait = len(consoles) < len(self._pending)
        if not jobs_wait:
            yield from self._report_checkpoints()
            yield from self._report_gone()
        yield from self._read_consoles(consoles, stop, only_live=jobs_wait)
        if all(_format(file).source not in ("console", "tracker") for file in self._pending):
            yield Idle(self.name, self._prefix, all_read=not self._pending)
        if not self._pending:
            yield from self._report_unreadable()

    def _queue(self, files: set[str]) -> None:
        """A skipped checkpoint is queued too, so that an older one is not taken for the newest."""
        snapshots = {file for file in files if _format(file).snapshot}
        self._rotated |= {likely_run_path(PurePosixPath(file).parent) for file in snapshots}
        self._pending |= {
            file
            for file in files
            if file in self._tree.files and (file in snapshots or file not in self.skipped.files)
        }

    def _close(self, files: Iterable[str]) -> None:
        """Let go of all that was read of these files, so that a next reading starts again."""
        for file in files:
            self._tails.pop(_log_of(file), None)
            self._consoles.pop(file, None)
            self._locations.pop(_location_key(file), None)

    def _read_jobs(self, stop: float) -> Iterator[LogUpdate]:
        for files in self._jobs():
            for update in self._read_job(files):
                yield update
                if time.monotonic() > stop and isinstance(update, LogChunk):
                    return

    def _jobs(self) -> list[list[str]]:
        """Return the files with news, the liveliest job first and each job's in the order they were begun."""
        jobs = defaultdict(list)
        for file in self._pending - self._pending_consoles():
            jobs[_job_of(file)].append(file)
        ordered = [sorted(files, key=self._begun) for files in jobs.values()]
        return sorted(ordered, key=lambda files: -max(self._tree.files[file].modified for file in files))

    def _pending_consoles(self) -> set[str]:
        return {file for file in self._pending if _format(file) is CONSOLE}

    def _read_consoles(self, consoles: set[str], stop: float, *, only_live: bool) -> Iterator[LogChunk]:
        """Console logs are read after the runs that they may belong to, and a backlog after what is live."""
        for file in sorted(consoles, key=self._console_order):
            _, is_old, modified, _ = self._console_order(file)
            if is_old and (time.monotonic() > stop or only_live):
                continue
            if file not in self._consoles:
                name = run_name(str(PurePosixPath(file).with_suffix("")))
                self._consoles[file] = ConsoleTail(
                    self._root / file, str(self._run_path / file), name, self._writers
                )
            with self._noting_faults(file):
                for text in self._consoles[file].read(modified):
                    yield text
                    if time.monotonic() > stop and not text.at_end:
                        return
            self._pending.discard(file)

    def _console_order(self, file: str) -> tuple[bool, bool, float, str]:
        """Return a console log's sort key: live ones first, then by age, and a huge one after all others."""
        size, modified, _ = self._tree.files[file]
        unread = size - (self._consoles[file].tail.offset if file in self._consoles else 0)
        return unread > HUGE_BYTES, time.time() - modified > COPY_SECONDS, modified, file

    @contextlib.contextmanager
    def _noting_faults(self, file: str) -> Iterator[None]:
        self._unreadable_files.pop(file, None)
        self._not_logs.discard(file)
        try:
            yield
        except NotALogError as error:
            self._not_logs.add(file)
            if isinstance(error, UnreadableTableError):
                self._unreadable_files[file] = str(error)
        except FileNotFoundError:
            pass  # The next scan drops it.
        except OSError as error:
            self._unreadable_files[file] = error.strerror or str(error)
            (self._refused.add if error.errno == errno.ENOTSUP else self._refused.discard)(file)

    def _begun(self, file: str) -> tuple[float, float, str]:
        match = OPENED_AT.search(os.path.basename(file))
        order = SOURCES.index(_format(file).source)
        if _format(file).source == "tracker":
            return order, places.launch_order(PurePosixPath(file)), file
        return order, int(match[1]) if match else self._tree.files[file].modified, file

    def _read_job(self, files: list[str]) -> Iterator[LogUpdate]:
        states = [file for file in files if _format(file).snapshot]
        # Copies have their times in any order, so among the recent ones the step decides.
        recent = max((self._tree.files[file].modified for file in states), default=0) - COPY_SECONDS
        newest_state = max(
            (file for file in states if self._tree.files[file].modified >= recent),
            key=_state_step,
            default=None,
        )
        for file in files:
            with self._noting_faults(file):
                if (file not in states or file == newest_state) and file not in self.skipped.files:
                    yield from self._read_file(file)
        self._pending.difference_update(files)
        found = [self._locations[key] for key in set(map(_location_key, files)) if key in self._locations]
        yield from map(CaughtUp, {location.run_path for location in found})

    def _read_file(self, file: str) -> Iterator[LogChunk]:
        snapshot, log = _format(file).snapshot, _log_of(file)
        if log not in self._tails:
            self._tails[log] = Tail(self._root / file, final=self._final)
        elif snapshot:
            self._tails[log].move_to(self._root / file)
        modified, writer = self._tree.files[file].modified, local_writer(os.path.basename(file))
        for content, written, _, part, grown, at_end in self._tails[log].read():
            # A tracker's file is held by its service, which exits with 0 also when its job is killed.
            has_holder = not (snapshot or self._final or content.tracker)
            is_live = content.series and has_holder and time.time() - modified < COPY_SECONDS
            # With no PID in the file's name, the kernel is asked who holds it open.
            if is_live and not writer and (content.rewritten or file not in self._holders):
                self._holders[file] = holder_of(self._prefix + file)
            content.plan = content.plan or plan_from_texts(content.texts)
            if location := self._location(file, content):
                yield LogChunk(
                    location,
                    self._prefix + log,
                    content,
                    written,
                    modified,
                    file=self._prefix + file,
                    part=part,
                    grown=grown,
                    writer=writer or self._holders.get(file),
                    at_end=at_end,
                    user=self._tails[log].user,
                )

    def _logs_in(self, folder: PurePosixPath) -> list[str]:
        return [name for name in self._tree.logs_in(str(folder)) if str(folder / name) not in self._not_logs]

    def _location(self, file: str, content: ParsedBatch) -> RunLocation | None:
        if content.tracker:
            return None if content.first_tag is None else self._tracker_location(file, content.tracker.name)
        key = _location_key(file)
        if key not in self._locations and content.first_tag is not None:
            path = PurePosixPath(file)
            run_path, prefix, suffix = (
                Layout(path.with_suffix(""))
                if key == file
                else layout_of(path, content.first_tag, content.plan, self._logs_in)
            )
            self._locations[key] = RunLocation(
                source=self.name,
                run=run_name(str(run_path) if run_path.name else self._own_name),
                long_name=run_name(str(self._label / run_path)),
                run_path=str(self._run_path / run_path),
                dir=str(path.parent),
                tag_prefix=prefix,
                tag_suffix=suffix,
            )
        return self._locations.get(key)

    def _tracker_location(self, file: str, name: str) -> RunLocation:
        """Locate a tracker's run by its file and not its folder, since a person may gather run files in one folder."""
        if file not in self._locations:
            label = self._label if self._has_peers else ""
            location = places.locate(self.name, self._run_path, PurePosixPath(file), name, label)
            # A directory's own logs have the first claim to its name.
            if os.path.isdir(self._root / location.run):
                location = replace(location, run=location.long_name)
            # A resume need not give the name again.
            first = self._tracker_locations.setdefault(location.run_path, location)
            self._locations[file] = replace(first, dir=location.dir)
        return self._locations[file]

    def _forget(self, files: set[str]) -> None:
        for file in files:
            self._pending.discard(file)
            self._tails.pop(file, None)
            if console := self._consoles.pop(file, None):
                self._emptied[console.location.run_path] = console.location.dir
            self._unreadable_files.pop(file, None)
            self._refused.discard(file)
            self._holders.pop(file, None)
            self._not_logs.discard(file)
            key = _location_key(file)
            if not self._logs_in(PurePosixPath(key)) and (location := self._locations.pop(key, None)):
                self._emptied[location.run_path] = location.dir

    def _report_checkpoints(self) -> Iterator[Checkpoints]:
        while self._rotated:
            run_path = self._rotated.pop()
            saved = [
                each
                for each in self._tree.folders_in(str(run_path))
                if CHECKPOINT.fullmatch(os.path.basename(each))
            ]
            if location := next(filter(None, map(self._locations.get, (*saved, str(run_path)))), None):
                yield Checkpoints(
                    location.run_path, tuple(sorted(int(each.rpartition("-")[2]) for each in saved))
                )

    def _report_gone(self) -> Iterator[LogsGone]:
        """This comes after the new files are read, since a new checkpoint may have replaced the only old one."""
        emptied, self._emptied = self._emptied, {}
        remaining = {location.run_path for location in self._locations.values()} if emptied else set()
        for gone, folder in emptied.items():
            if gone not in remaining:
                run_path = likely_run_path(PurePosixPath(folder))
                self._tails = {
                    log: tail
                    for log, tail in self._tails.items()
                    if log in self._tree.files or PurePosixPath(log).parent != run_path
                }
                yield LogsGone(gone)

    def _report_unreadable(self) -> Iterator[Unreadable]:
        unreadable = self._tree.unreadable | self._unreadable_files
        if unreadable != self._reported:
            self._reported = unreadable
            yield Unreadable(self.name, unreadable)
        if unreadable and not self._locations:
            path, reason = min(unreadable.items())
            raise SourceError(f"no run could be read in {self.name}: {path}: {reason}")


# These are called about a dozen times a poll for each live log, and pathlib is slow.
@lru_cache(maxsize=LIVE_LOGS)
def _format(file: str) -> Format:
    return format_of(os.path.basename(file)) or CONSOLE


@lru_cache(maxsize=LIVE_LOGS)
def _log_of(file: str) -> str:
    """A job's trainer_state.json is one log that moves from checkpoint to checkpoint."""
    path = PurePosixPath(file)
    return str(likely_run_path(path.parent) / path.name) if _format(file).snapshot else file


@lru_cache(maxsize=LIVE_LOGS)
def _location_key(file: str) -> str:
    found = _format(file)
    return file if found.own_run or found.source == "tracker" else str(PurePosixPath(file).parent)


@lru_cache(maxsize=LIVE_LOGS)
def _job_of(file: str) -> str:
    path = PurePosixPath(file)
    run_path = places.run_path_of(path) if _format(file).source == "tracker" else likely_run_path(path.parent)
    return str(run_path.parent if run_path.name == "runs" else run_path)


def _state_step(file: str) -> float:
    folder = PurePosixPath(file).parent.name
    return int(folder.rpartition("-")[2]) if CHECKPOINT.fullmatch(folder) else math.inf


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
