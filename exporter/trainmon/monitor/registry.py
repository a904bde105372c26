"""The runs in memory: their names, and which logs are attached to each."""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from trainmon.model.logs import OUTPUT, RunFiles
from trainmon.model.push_protocol import Push
from trainmon.model.run import base_name
from trainmon.monitor.options import Options
from trainmon.monitor.run.lifecycle import Ended
from trainmon.monitor.run.log import Log
from trainmon.monitor.run.run import CERTAIN, Attachment, Reason, Run, is_same_path
from trainmon.sources.host.users import are_different


class Archived(NamedTuple):
    """Only the history holds this run. It is loaded before its name or one of its paths is used again."""

    id: str
    files: RunFiles


class Renamed(NamedTuple):
    id: str
    name: str


class Removed(NamedTuple):
    run: Run
    heir: str | None = None  # This run gets its stored points and its notes.


class Evicted(NamedTuple):
    run: Run
    files: RunFiles


Entry = Renamed | Removed | Evicted | Run


def new_id(*facts: object) -> str:
    """The same facts give the same id, so an old run that is only read from its files keeps its own."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def client_key(push: Push) -> str:
    """A launcher's run may change its name. A rank's key has the name, since a hand-made push may reuse an id."""
    return push.client if push.launcher else f"{push.client} {push.run}"


class Registry:
    def __init__(self, options: Options, started: float) -> None:
        self.runs: dict[str, Run] = {}  # These two are keyed by name.
        self.archived: dict[str, Archived] = {}
        self.archived_paths: dict[str, set[str]] = {}  # These names may be out of date.
        self.reserved_ids: dict[str, str] = {}  # Earlier releases kept notes for a name with no run.
        self.elsewhere: Counter[str] = Counter()  # Other histories hold so many runs of each name.
        self.clients: dict[str, Run] = {}  # Keyed by `client_key`, and by the ids of retired clients.
        self.undecided: dict[str, Run] = {}  # Keyed by the name of the run that each has set aside.
        self.journal: list[Entry] | None = None  # The history drains it, where there is one.
        self.options, self._started = options, started
        self._by_path: dict[str, list[Run]] = {}  # The latest comes first.
        self._relative: dict[str, set[str]] = {}  # Each relative path has the absolute ones that it may be.
        self._ids: set[str] = set()

    def live(self) -> list[Run]:
        return [run for run in self.runs.values() if run.caught_up and not run.lifecycle.over]

    def create(self, run_id: str, name: str, since: float = 0.0) -> Run:
        run_id = self.reserved_ids.pop(name, run_id)
        while run_id in self._ids:
            run_id = new_id(run_id)
        self._make_way(name)
        self.add(run := Run(run_id, name, since=since).prepare(self.options, self._started))
        return run

    def add(self, run: Run) -> None:
        """Take a new run, or one from the history."""
        self.runs[run.name] = run
        self._ids.add(run.id)
        self.archived.pop(run.name, None)
        self.clients |= dict.fromkeys(run.retired_clients, run)
        self.clients |= {client_key(each.details): run for each in run.pushers}
        for run_path in run.run_paths:
            self._index(run, run_path)
        if run.undecided and run.previous:
            self.undecided[run.previous] = run
        for earlier, later in self.undecided.items():
            if earlier in self.runs:
                self.runs[earlier].provisional = later.undecided

    def archive(self, name: str, entry: Archived) -> None:
        self.archived[name] = entry
        self._ids.add(entry.id)
        for run_path in entry.files.run_paths:
            self.archived_paths.setdefault(run_path, set()).add(name)

    def take_in(self, run: Run, *, announced: bool) -> None:
        """Take a run from the history of a `trainmon run`. Any run of the same name must be loaded first."""
        self._give_up(run, self._started)
        if launcher := run.launcher:
            announced |= launcher.end is None
            launcher.details = replace(launcher.details, announced=announced)
        else:
            run.lifecycle.alertable = False
        run.told_until = (run.lifecycle.ended or 0) if announced else 0
        run.name, run.previous, run.undecided = self.name_for(base_name(run.name), run.user), None, False
        if holder := self.runs.get(run.name):
            if (holder.lifecycle.began or 0) < (run.lifecycle.began or 0):
                self.rename(holder, self.free_name(run.name))
                run.previous = holder.name
            else:
                run.name = self.free_name(run.name)
        while run.id in self._ids:
            run.id = new_id(run.id)
        run.caught_up = True
        self.add(run)

    def names_of(self, keys: Iterable[str]) -> dict[str, str]:
        """Each key is a run's id or its name. Return the name of each run that exists, by its id."""
        names = {each.id: name for runs in (self.archived, self.runs) for name, each in runs.items()}
        ids = {name: key for key, name in names.items()} | {key: key for key in names}
        return {ids[key]: names[ids[key]] for key in keys if key in ids}

    def name_for(self, name: str, user: str) -> str:
        """Two users' runs are never one, so the second to use a name gets `USER/NAME`."""
        own = self.runs.get(f"{user}/{name}")
        if own and user and own.user == user:
            return own.name
        while name in self.runs and are_different(self.runs[name].user, user):
            name = f"{user}/{name}"
        return name

    def free_name(self, name: str) -> str:
        base = base_name(name)
        names = (f"{base}~{number}" for number in itertools.count(self.elsewhere[base] + 1))
        return next(each for each in names if each not in self.runs and each not in self.archived)

    def _make_way(self, name: str) -> None:
        if entry := self.archived.pop(name, None):  # The history could not be read.
            self.archive(free := self.free_name(name), entry)
            self.record(Renamed(entry.id, free))

    def rename(self, run: Run, name: str) -> None:
        self._make_way(name)
        del self.runs[run.name]
        run.name = self.free_name(name) if name in self.runs else name
        self.runs[run.name] = run
        self.record(Renamed(run.id, run.name))

    def succeed(self, earlier: Run, run_id: str, since: float, *, undecided: bool) -> Run:
        """Set a run aside as `NAME~N`, and give `NAME` to a new one. `since` is on the log writer's clock."""
        name = earlier.name
        if base_name(name) in self.runs or base_name(name) in self.archived:
            self.rename(earlier, self.free_name(name))
        else:  # The run that had set it aside was deleted.
            name = base_name(name)
        earlier.caught_up |= earlier.lifecycle.over  # Its result is shown, even if its files are gone.
        run = self.create(run_id, name, since)
        run.previous, run.undecided, earlier.provisional = earlier.name, undecided, undecided
        counts, before = earlier.lifecycle.findings.counts, earlier.earlier_counts
        run.earlier_counts = {kind: counts.get(kind, 0) + before.get(kind, 0) for kind in counts | before}
        if undecided:
            self.undecided[earlier.name] = run
        self.record(earlier)
        self.record(run)
        return run

    def keep_apart(self, run: Run) -> None:
        """Stop asking whether the launch that set this run aside is its next attempt."""
        if later := self.undecided.pop(run.name, None):
            later.undecided, later.held, run.provisional = False, [], False

    def give_up_name(self, run: Run, name: str | None) -> None:
        """The run takes another name, or leaves memory. The one that it had set aside gets its name back."""
        former, previous = run.name, self.runs.get(run.previous or "")
        if name:
            self.rename(run, name)
        else:
            self.drop([run])
        run.previous, run.earlier_counts = None, {}
        if previous and base_name(previous.name) == former:
            self.keep_apart(previous)
            self.rename(previous, former)

    def discard(self, run: Run, heir: Run) -> None:
        """Remove a run whose logs have all gone to another."""
        self.clients = {client: heir if each is run else each for client, each in self.clients.items()}
        self.record(Removed(run, heir.id))
        self.give_up_name(run, None)
        self.record(heir)

    def attach(self, run: Run, run_path: str, attachment: Attachment, after: Run | None = None) -> None:
        """A run keeps the time since which it has had the path. With `after`, it follows that run there."""
        if run_path in run.run_paths:
            attachment = attachment._replace(since=min(attachment.since, run.run_paths[run_path].since))
            self._by_path[run_path].remove(run)
        elif after and run_path in after.run_paths:
            since = math.nextafter(after.run_paths[run_path].since, math.inf)
            attachment = attachment._replace(since=max(attachment.since, since))
        run.run_paths[run_path] = attachment
        self._index(run, run_path)

    def _index(self, run: Run, run_path: str) -> None:
        self._by_path.setdefault(run_path, []).insert(0, run)
        for relative, spellings in self._relative.items() if run_path.startswith("/") else ():
            if is_same_path(run_path, relative):
                spellings.add(run_path)

    def _unindex(self, run: Run, run_path: str) -> None:
        self._by_path[run_path].remove(run)
        if not self._by_path[run_path]:
            del self._by_path[run_path]

    def detach(self, run: Run, run_path: str) -> None:
        """The run keeps what it has read there, and gets no more."""
        if run.run_paths.pop(run_path, None):
            self._unindex(run, run_path)

    def move_log(self, log: Log, source: Run, target: Run, now: float) -> None:
        """A log takes its findings along. A run that shows another log wants only the NaN that it has yet to see."""
        was_shown, findings = log is source.shown, target.lifecycle.findings
        source.logs.remove(log)
        source.choose_logs()
        if any((each.run_path, each.source) == (log.run_path, log.source) for each in target.logs):
            return
        target.logs.append(log)
        target.choose_logs()
        target.follow_plan()
        is_shown = log is target.shown and not target.pushes_loss
        if is_shown and was_shown:
            target.take_detectors(source)
        known = {*(findings.counts if is_shown else findings.open)}
        source.lifecycle.findings.hand_over(
            log.run_path,
            findings,
            lambda each: (
                each.finding.kind not in known
                and (
                    is_shown
                    or (each.finding.kind == "non_finite" and each.cleared is None and not target.ranks)
                )
            ),
            now,
        )

    def move_logs(self, source: Run, target: Run, now: float, reason: Reason | None = None) -> None:
        """Attach all of a run's logs to another run, for this reason or their own. Its earlier attempts go along."""
        for index, (run_path, attachment) in enumerate([*source.run_paths.items()]):
            # A certain reason holds only for the run's first log, and a guess for all.
            is_given = reason and (index == 0 or reason not in CERTAIN)
            self.attach(
                target, run_path, attachment._replace(reason=reason) if reason and is_given else attachment
            )
        if source.lifecycle.attempt > 1 and target.lifecycle.attempt == 1 and reason:
            target.lifecycle.follow_attempts(source.lifecycle, now)
            target.crashes = source.crashes
        for log in [each for each in source.logs if each.run_path != OUTPUT]:
            self.move_log(log, source, target, now)
            if log in target.shown_logs:
                target.read_until = max(target.read_until, source.read_until)
        target.checkpoints = target.checkpoints or source.checkpoints
        self.discard(source, heir=target)

    def attachments_at(self, run_path: str) -> Iterator[tuple[Run, Attachment]]:
        """Under compose a log's run path may be relative, while a job names its own in full."""
        spellings = [run_path]
        if not run_path.startswith("/"):
            if run_path not in self._relative:
                self._relative[run_path] = {
                    each for each in self._by_path if each != run_path and is_same_path(each, run_path)
                }
            spellings += self._relative[run_path]
        return ((run, run.run_paths[each]) for each in spellings for run in self._by_path.get(each, ()))

    def runs_in(self, run_path: str) -> list[Run]:
        ends = [each for each in self._relative if is_same_path(run_path, each)]
        return [*dict.fromkeys(run for each in (run_path, *ends) for run, _ in self.attachments_at(each))]

    def owner(self, run_path: str, time: float, path: str = "", user: str = "") -> Run | None:
        """Return the last run that had begun there by then. An event file stays with the run that has read it."""
        attachments = self.attachments_at(run_path)
        begun = [
            (run, each) for run, each in attachments if each.since <= time and run.may_have(user, each.reason)
        ]
        if len(begun) > 1:
            begun = [each for each in begun if _reads_events(each[0], path)] or begun
        return max(begun, key=lambda each: each[1].since)[0] if begun else None

    def evict(self, runs: dict[Run, RunFiles], now: float) -> None:
        """Leave these runs to the history."""
        for run, files in runs.items():
            self._give_up(run, now)
            self.record(Evicted(run, files))
        self.drop(runs)
        for run, files in runs.items():
            self.archive(run.name, Archived(run.id, files))

    def forget(self, runs: list[Run]) -> None:
        """Remove these runs for good."""
        for run in runs:
            self.keep_apart(run)
            if run.undecided and (earlier := self.runs.get(run.previous or "")):
                self.keep_apart(earlier)
            self.record(Removed(run))
        self.drop(runs)
        names = {run.name for run in runs}
        for run in self.runs.values():
            if run.previous in names:
                run.previous = None

    def drop(self, runs: Iterable[Run]) -> None:
        gone = set(runs)
        for run in gone:
            del self.runs[run.name]
            for run_path in run.run_paths:
                self._unindex(run, run_path)
        if gone:
            self.clients = {client: run for client, run in self.clients.items() if run not in gone}
            self.undecided = {name: run for name, run in self.undecided.items() if run not in gone}

    def _give_up(self, run: Run, now: float) -> None:
        """Nobody watches it from here on. The end is dated back, so that it is not announced."""
        run.lifecycle.apply(Ended(run.lifecycle.last_progress or run.lifecycle.began or now))

    def record(self, entry: Entry) -> None:
        """Note a change that the history must follow, or a run that it must save now."""
        if self.journal is not None:
            self.journal.append(entry)


def _reads_events(run: Run, path: str) -> bool:
    return not run.lifecycle.over and any(path in log.paths for log in run.logs if log.source == "events")
