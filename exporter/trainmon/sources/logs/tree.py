"""Finding log files and their changes by polling, which also works where there are no change notices.

Paths are plain strings: pathlib would cost more than the system calls, and this runs over every old run.
"""

import contextlib
import heapq
import os
import re
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from trainmon.sources.logs.formats import VERL, format_of, is_log
from trainmon.sources.logs.tables.json_lines import is_verl_log
from trainmon.sources.logs.trackers.places import ROOTS, within_trackers

CHECKPOINT = re.compile(r"checkpoint-\d+")
SKIPPED = re.compile(r"\..*|wandb|lost\+found|__pycache__|node_modules|site-packages|tmp-checkpoint-\d+")
# A folder is looked at in every poll if it, or a log in it, changed this recently. The others take turns.
BUSY_SECONDS, BUSY_LOG_SECONDS = 60.0, 3600.0
QUIET_PER_POLL = 200
MAX_HUBS = 200  # A hub is a folder of many runs. New runs appear there, so it is listed in every poll.
SETTLE_SECONDS = 3.0  # Some file systems keep times to the nearest second or two.


class FileState(NamedTuple):
    size: int
    modified: float
    inode: int


@dataclass(slots=True)
class Folder:
    identity: tuple[int, int] | None = None
    modified: float | None = None
    settled_at: float = 0.0
    busy_until: float = 0.0
    holds_logs: bool = False  # The logs may be here or below.
    folders: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    data_sets: frozenset[str] = frozenset()  # These `.jsonl` files turned out to be no logs.


class Tree:
    """Paths are relative to the root, which is itself "."."""

    def __init__(self, root: str, excluded: Collection[str] = ()) -> None:
        self.files: dict[str, FileState] = {}
        self.unreadable: dict[str, str] = {}  # Each path has its reason.
        self._root = root
        self._excluded = excluded
        self._folders = {".": Folder()}
        self._identities: dict[tuple[int, int], str] = {}
        self._turns = {True: deque[str](), False: deque[str]()}  # Keyed by `holds_logs`.
        self._changed: set[str] = set()
        self._hubs: list[str] | None = None

    def scan(self, now: float) -> None:
        """Raises OSError if the root cannot be read."""
        due = [path for path, folder in self._folders.items() if folder.busy_until > now]
        for holds_logs, turns in self._turns.items():
            if not turns:
                turns.extend(path for path, each in self._folders.items() if each.holds_logs == holds_logs)
            due.extend(turns.popleft() for _ in range(min(len(turns), QUIET_PER_POLL)))
        if self._hubs is None:
            holding = ((path, each) for path, each in self._folders.items() if each.holds_logs)
            sizes = (
                (sum(not CHECKPOINT.search(name) for name in each.folders), path) for path, each in holding
            )
            self._hubs = [path for size, path in heapq.nlargest(MAX_HUBS, sizes) if size > 1]
        queue = deque(dict.fromkeys([".", *self._hubs, *due]))
        while queue:
            path = queue.popleft()
            if path in self._folders:
                queue.extend(self._visit(path, now))

    def take_changes(self) -> set[str]:
        """Return the log files that appeared, changed or vanished since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def folders_in(self, path: str) -> set[str]:
        return self._folders[path].folders if path in self._folders else set()

    def logs_in(self, path: str) -> list[str]:
        folder = self._folders.get(path)
        return list(filter(is_log, map(os.path.basename, folder.files))) if folder else []

    def _visit(self, path: str, now: float) -> list[str]:
        """Returns the folders that are new."""
        folder = self._folders[path]
        try:
            new = self._refresh(path, folder, now)
        except OSError as error:
            missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            if missing:
                self._empty(folder)
            if path == ".":
                raise
            if not missing:
                self.unreadable[path] = error.strerror or str(error)
            return []
        self.unreadable.pop(path, None)
        return new

    def _refresh(self, path: str, folder: Folder, now: float) -> list[str]:
        status = os.stat(f"{self._root}/{path}")
        identity = (status.st_dev, status.st_ino)
        first_path = self._identities.setdefault(identity, path)
        if first_path != path and self._is(first_path, identity):
            return []  # Links have led here twice.
        self._identities[identity] = path
        new: list[str] = []
        changed = (identity, status.st_mtime) != (folder.identity, folder.modified)
        if changed or folder.settled_at:
            new = self._list(path, folder)
            if changed and (folder.modified is not None or abs(now - status.st_mtime) < BUSY_SECONDS):
                folder.settled_at = now + SETTLE_SECONDS
                folder.busy_until = max(folder.busy_until, now + BUSY_SECONDS)
            elif now > folder.settled_at:
                folder.settled_at = 0.0
            folder.identity, folder.modified = identity, status.st_mtime
        for file in folder.files:
            self._check(file, folder, now)
        return new

    def _is(self, path: str, identity: tuple[int, int]) -> bool:
        try:
            status = os.stat(f"{self._root}/{path}")
        except OSError:
            return False  # It was renamed, or its inode has been used again.
        return (status.st_dev, status.st_ino) == identity

    def _list(self, path: str, folder: Folder) -> list[str]:
        prefix = "" if path == "." else path + "/"
        descend = not CHECKPOINT.fullmatch(os.path.basename(path))
        folders, files, data_sets = set(), set(), set()
        with os.scandir(f"{self._root}/{path}") as entries:
            for entry in entries:
                if descend and self._leads_on(entry):
                    folders.add(prefix + entry.name)
                elif (
                    (found := format_of(entry.name))
                    and (descend or found.source not in ("console", "table"))
                    and os.path.isfile(entry.path)
                ):
                    file = prefix + entry.name
                    unproven = found is VERL and file not in folder.files
                    if unproven and (file in folder.data_sets or _is_data_set(entry.path)):
                        data_sets.add(file)
                    else:
                        files.add(file)
        folders, files = within_trackers(os.path.normpath(f"{self._root}/{path}"), path, folders, files)
        self._remove(folder.folders - folders, folder.files - files)
        new = sorted(folders - folder.folders)
        self._folders.update((each, Folder()) for each in new)
        if not all(map(CHECKPOINT.search, new)):
            self._hubs = None
        folder.folders, folder.files, folder.data_sets = folders, files, frozenset(data_sets)
        while files and not self._folders[path].holds_logs:
            self._folders[path].holds_logs = True
            path = os.path.dirname(path) or "."
        return new

    def _leads_on(self, entry: os.DirEntry[str]) -> bool:
        skipped = SKIPPED.fullmatch(entry.name) and entry.name not in ROOTS
        if skipped or os.path.normpath(entry.path) in self._excluded:
            return False
        if not entry.is_symlink():
            return entry.is_dir()
        # A link such as `latest` names what is found anyway, and one to a parent is a loop.
        target, root = os.path.realpath(entry.path), os.path.realpath(self._root)
        return os.path.isdir(target) and os.path.commonpath([target, root]) not in (target, root)

    def _check(self, file: str, folder: Folder, now: float) -> None:
        try:
            status = os.stat(f"{self._root}/{file}")
        except FileNotFoundError:
            return  # The next listing drops it.
        state = FileState(status.st_size, status.st_mtime, status.st_ino)
        known = self.files.get(file)
        if state != known:
            self.files[file] = state
            self._changed.add(file)
            folder.busy_until = max(folder.busy_until, (now if known else state.modified) + BUSY_LOG_SECONDS)

    def _empty(self, folder: Folder) -> None:
        self._remove(folder.folders, folder.files)
        folder.folders, folder.files, folder.modified = set(), set(), None

    def _remove(self, folders: set[str], files: set[str]) -> None:
        for file in files:
            self.files.pop(file, None)
            self._changed.add(file)
        for path in folders:
            folder = self._folders.pop(path)
            self._empty(folder)
            self.unreadable.pop(path, None)
            if folder.identity and self._identities.get(folder.identity) == path:
                del self._identities[folder.identity]


class ListedFiles(Tree):
    """It holds only the files that its owner lists, and searches no directory. Its root is that of the file system."""

    def __init__(self) -> None:
        super().__init__("")
        self.listed: Collection[str] = ()

    def scan(self, now: float) -> None:
        found = {}
        for path in self.listed:
            with contextlib.suppress(OSError):
                status = os.stat(path)
                found[path.lstrip("/")] = FileState(status.st_size, status.st_mtime, status.st_ino)
        self._changed.update(file for file, _ in found.items() ^ self.files.items())
        self.files = found

    def folders_in(self, path: str) -> set[str]:
        return {folder for folder in map(os.path.dirname, self.files) if os.path.dirname(folder) == path}

    def logs_in(self, path: str) -> list[str]:
        return [name for folder, name in map(os.path.split, self.files) if folder == path and is_log(name)]


def _is_data_set(path: str) -> bool:
    """An empty file may yet become a log."""
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(64)
    except OSError:
        return True
    return bool(head) and not is_verl_log(head)
