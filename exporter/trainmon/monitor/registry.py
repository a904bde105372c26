"""The runs in memory, and their names."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from trainmon.model.push_protocol import Push
from trainmon.model.run import base_name
from trainmon.monitor.claims import Claims
from trainmon.monitor.options import Options
from trainmon.monitor.run.identity import has_result, relation
from trainmon.monitor.run.lifecycle import Ended
from trainmon.monitor.run.run import Run

MAX_ENDED = 200
SCRAPED_SECONDS = 30.0  # By then Prometheus has seen an end.
MIN_KEPT_SECONDS = 5.0  # A run is loaded from the history just before its news is applied.


class Moved(NamedTuple):
    """All that was kept under one name now belongs to another, whether or not that one exists."""

    old: str
    new: str


class Forgotten(NamedTuple):
    name: str


Entry = Moved | Forgotten | Run


def client_key(push: Push) -> str:
    """A launcher follows its run's name. A rank keeps its own, and a hand-made push may reuse an id under another."""
    return push.client if push.launcher else f"{push.client} {push.run}"


class Registry:
    def __init__(self, options: Options, started: float) -> None:
        self.runs: dict[str, Run] = {}
        # Only the history has these, and each is loaded before its name or its directory is used again.
        self.archived: set[str] = set()
        self.archived_homes: dict[str, set[str]] = {}
        self.clients: dict[str, Run] = {}  # Keyed by `client_key`, and by the ids of retired clients.
        self.claims = Claims()
        self.journal: list[Entry] | None = None  # The history drains it, where there is one.
        self.options, self._started = options, started
        self._undecided: dict[str, Run] = {}  # Keyed by the name of the run that each has set aside.

    def live(self) -> list[Run]:
        return [run for run in self.runs.values() if run.caught_up and not run.lifecycle.over]

    def get_or_create(self, name: str) -> Run:
        if name not in self.runs:
            if name in self.archived:  # The history could not be read, so what it has is kept out of the way.
                self.record(Moved(name, aside := self.free_name(name)))
                self.archived = self.archived - {name} | {aside}
            self.runs[name] = Run(name, self.options, self._started)
        return self.runs[name]

    def restore(self, run: Run) -> None:
        """Take a run from the history."""
        self.runs[run.name] = run
        self.archived.discard(run.name)
        self.clients |= dict.fromkeys(run.retired_clients, run)
        # Where runs have followed each other in one log, its name does not tell them apart.
        if run.files and (run.files.place.run != run.name or run.previous):
            self.claims.add(run.files.place.home, run, run.files_since)
        for directory, since in run.log_dirs.items():
            self.claims.add(directory, run, since)
        for details in (pusher.details for pusher in run.pushers):
            self.clients[client_key(details)] = run
            for directory in details.log_dirs:
                self.claims.add(directory, run, details.started)
        self._note_undecided(run)

    def take_in(self, run: Run, *, announced: bool) -> None:
        """Take a run that another exporter has watched to its end. The run that has its name must be loaded."""
        run.lifecycle.apply(Ended(run.lifecycle.last_progress or run.lifecycle.began or self._started))
        if run.launcher:
            run.launcher.details = replace(
                run.launcher.details, announced=announced or run.launcher.end is None
            )
        else:
            run.lifecycle.alertable = False
        run.name, run.previous, run.undecided = base_name(run.name), None, False
        if holder := self.runs.get(run.name):
            if holder.lifecycle.over and (holder.lifecycle.began or 0) < (run.lifecycle.began or 0):
                self.rename(holder, self.free_name(run.name))
                run.previous = holder.name
            else:
                run.name = self.free_name(run.name)
        run.caught_up = True
        self.restore(run)

    def free_name(self, name: str) -> str:
        names = (f"{base_name(name)}~{number}" for number in itertools.count(1))
        return next(each for each in names if each not in self.runs and each not in self.archived)

    def succeed(self, earlier: Run, since: float, *, undecided: bool) -> Run:
        """Set a run aside, and give its name to a new one. `since` is on the writer's clock."""
        name = earlier.name
        if earlier.files and not self.claims.holds(earlier.files.place.home, earlier):
            self.claims.add(earlier.files.place.home, earlier, earlier.files_since)
        if base_name(name) in self.runs or base_name(name) in self.archived:
            self.rename(earlier, self.free_name(name))
        else:  # The run that had set it aside was deleted.
            name = base_name(name)
        earlier.caught_up |= earlier.lifecycle.over  # Its result is shown, even if its files are gone.
        run = self.get_or_create(name)
        earlier.provisional = undecided
        run.previous, run.undecided, run.files_since = earlier.name, undecided, since
        run.earlier_counts = earlier.earlier_counts + earlier.lifecycle.findings.counts
        self._note_undecided(run)
        return run

    def keep_apart(self, run: Run) -> None:
        """Stop asking whether the launch that set this run aside is its next attempt."""
        if later := self._undecided.pop(run.name, None):
            later.undecided = run.provisional = False

    def settle(self, run: Run) -> None:
        """Join the run with the one that it set aside, or that set it aside, if they have turned out to be one."""
        later = run if run.undecided else self._undecided.get(run.name, run)
        while later.undecided and (earlier := self.runs.get(later.previous or "")):
            steps = later.primary.opening_steps if later.primary else []
            # A launch that died before its first step may be tried again, and only then show what it is.
            resumed = any(rank.details.resumed for rank in later.ranks.values())
            found = relation(earlier, steps, final=has_result(later), resumed=resumed)
            if found is None:
                return
            self.keep_apart(earlier)
            if found == "attempt":
                later.continue_from(earlier)
                self.absorb(earlier, later)

    def settle_all(self) -> None:
        for later in list(self._undecided.values()):
            if self.runs.get(later.name) is later:
                self.settle(later)

    def _note_undecided(self, run: Run) -> None:
        if run.undecided and run.previous:
            self._undecided[run.previous] = run

    def rename(self, run: Run, name: str) -> None:
        self.record(Moved(run.name, name))
        self.archived.discard(name)
        self.runs[name] = self.runs.pop(run.name)
        run.name = name

    def absorb(self, run: Run, into: Run) -> None:
        """Forget a run that has turned out to be a part of another."""
        self.record(Moved(run.name, into.name))
        self._remove(run)
        into.read |= run.read
        self._note_undecided(into)
        self.clients = {client: into if each is run else each for client, each in self.clients.items()}
        self.claims.transfer(run, into)

    def evict(self, runs: list[Run], now: float) -> None:
        """Leave these runs to the history."""
        for run in runs:
            run.lifecycle.apply(Ended(run.lifecycle.last_progress or run.lifecycle.began or now))
            self._remove(run)
            self.archived.add(run.name)
            self.note_archived_in(run.name, [run.files.place.home] if run.files else [])
            self.record(run)
        self._release(set(runs))

    def note_archived_in(self, name: str, homes: Iterable[str]) -> None:
        """If only the history has the run, it is loaded before a log in one of these is read."""
        for home in homes if name in self.archived else ():
            self.archived_homes.setdefault(home, set()).add(name)

    def forget(self, runs: list[Run]) -> None:
        """Remove these runs for good."""
        for run in runs:
            self.keep_apart(run)
            if run.undecided and (earlier := self.runs.get(run.previous or "")):
                self.keep_apart(earlier)
            self.record(Forgotten(run.name))
        self.drop(runs)
        names = {run.name for run in runs}
        for run in self.runs.values():
            if run.previous in names:
                run.previous = None

    def drop(self, runs: list[Run]) -> None:
        """Take these runs out of memory, and tell the history nothing."""
        for run in runs:
            self._remove(run)
        self._release(set(runs))

    def _release(self, gone: set[Run]) -> None:
        if gone:
            self.clients = {client: run for client, run in self.clients.items() if run not in gone}
            self.claims.release(gone)

    def evict_ended(self, now: float) -> None:
        """Evict the runs that are long over, or have lost their files. A run with a log would come back."""
        idle = [
            run
            for run in self.runs.values()
            if (not run.files or run.files.stale)
            and not (run.pushers and run.read)
            and (run.lifecycle.over or not run.caught_up)
            and run.name not in self._undecided
        ]
        idle.sort(key=lambda run: -(run.lifecycle.ended or math.inf))
        due = []
        for place, run in enumerate(idle):
            age = now - max(run.lifecycle.ended or 0, run.kept_since)
            awaits_logs = run.files or (run.pushers and run.consoles.paths)
            surplus = place >= MAX_ENDED and age > SCRAPED_SECONDS and run.caught_up and not awaits_logs
            if surplus or age > max(self.options.keep_ended, MIN_KEPT_SECONDS):
                due.append(run)
        self.evict(due, now)

    def _remove(self, run: Run) -> None:
        del self.runs[run.name]
        if self._undecided.get(run.previous or "") is run:
            del self._undecided[run.previous or ""]

    def record(self, entry: Entry) -> None:
        """Note a move, a deletion, or a run that must be saved with it."""
        if self.journal is not None:
            self.journal.append(entry)
