"""Works out what the history lacks of the monitor's runs, as writes. Whoever asks for them must hand them on."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trainmon.model.logs import OUTPUT, RunFiles
from trainmon.model.point import Series
from trainmon.model.push_protocol import Push
from trainmon.model.run import base_name
from trainmon.model.run_status import NO_NOTES, Notes
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.registry import Evicted, Removed, Renamed, client_key
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.view import RunView
from trainmon.storage import writes
from trainmon.storage.history import Write
from trainmon.storage.records import LAUNCHER, PRINTED, encode, pusher_record

REFRESH_SECONDS = 30.0


class Saved(NamedTuple):
    signature: object  # None means that the history's copy cannot be trusted.
    clock: float


class Unsaved:
    def __init__(self, monitor: Monitor, notes: dict[str, Notes], reading: str) -> None:
        """The `notes` of a run that is removed pass to its heir. `reading` is that of `Retention`."""
        self._monitor, self._registry, self._notes, self._reading = monitor, monitor.registry, notes, reading
        self._registry.journal = []
        self._saved: dict[Run, Saved] = {}

    def trust(self, run: Run) -> None:
        """The history has the run as it is now."""
        self._saved[run] = Saved(_signature(run), time.monotonic())

    def distrust(self, run: Run) -> None:
        """The history's copy may be out of date, so the run is to be saved again, with all its ranks."""
        self._saved[run] = Saved(None, 0.0)

    def distrust_all(self) -> None:
        for run in self._saved:
            self.distrust(run)

    def of_all(self, now: float, *, refresh: bool) -> list[Write]:
        changes = self.of_journal(now)
        for run in self._monitor.runs.values():
            # An old run that nobody saw train is only read from its files again, unless it was renamed.
            if run.caught_up and (run.lifecycle.alertable or run in self._saved):
                changes += self.of_run(run, now, refresh=refresh)
        return changes

    def of_push(self, push: Push, points: Mapping[str, Series], now: float) -> list[Write]:
        run = self._registry.clients[client_key(push)]
        changes = [*self.of_journal(now), *self.of_run(run, now)]
        if (pusher := run.pusher_of(push)) and (push.entries or push.about or push.end):
            changes.append(_pusher_write(run, pusher, with_about=bool(push.about)))
        rank = run.ranks.get(push.rank) or run.earlier_ranks.get(push.rank)
        if push.launcher and points:
            changes.append((writes.save_points, run.id, PRINTED, [*points.values()]))
        elif rank and (kept := _points_to_keep(run, rank, points)):
            changes.append((writes.save_points, run.id, push.rank, kept))
        return changes

    def of_journal(self, now: float) -> list[Write]:
        """Follow the registry's changes, in their order."""
        registry, changes = self._registry, list[Write]()
        journal, registry.journal = registry.journal or [], []
        for entry in journal:
            if isinstance(entry, Renamed):
                changes.append((writes.rename_run, *entry))
            elif isinstance(entry, Removed):
                self._saved.pop(entry.run, None)
                changes.append((writes.delete_run, entry.run.id, entry.heir))
                if (notes := self._notes.pop(entry.run.id, None)) and entry.heir:
                    self._notes[entry.heir] = notes.joined(self._notes.get(entry.heir, NO_NOTES))
                    changes.append((writes.save_notes, entry.heir, self._notes[entry.heir]))
            elif isinstance(entry, Evicted):
                run, files = entry
                self.distrust(run)
                # A run that nobody saw train is nothing but its files.
                is_kept = files.modified or run.lifecycle.alertable or run.caught_up or run.id in self._notes
                changes += self.of_run(run, now, files=files) if is_kept else [(writes.delete_run, run.id)]
                del self._saved[run]
            elif registry.runs.get(entry.name) is entry and (
                entry in self._saved
                or base_name(entry.name) != entry.name
                or entry.previous
                or entry.lifecycle.alertable
                or entry.id in self._notes
            ):
                self.distrust(entry)
                changes += self.of_run(entry, now)
        return changes

    def of_run(
        self, run: Run, now: float, *, refresh: bool = False, files: RunFiles | None = None
    ) -> Iterator[Write]:
        """A run that leaves memory comes with its `files`."""
        saved, clock, signature = self._saved.get(run), time.monotonic(), _signature(run)
        live = not run.lifecycle.over
        due = live and saved and (refresh or clock - saved.clock > REFRESH_SECONDS)
        if saved and saved.signature == signature and not due:
            return
        with self._monitor.guarding(run):
            yield from [*self._all_writes(run, now, files, whole=bool(saved and saved.signature is None))]
            self._saved[run] = Saved(signature, clock)

    def _all_writes(self, run: Run, now: float, files: RunFiles | None, *, whole: bool) -> Iterator[Write]:
        live = not run.lifecycle.over
        columns = writes.RunColumns(
            name=run.name,
            updated=now if live or run.lifecycle.alertable else min(now, run.lifecycle.ended or now),
            live=live,
            has_files=bool(files.modified) if files else any(each.run_path != OUTPUT for each in run.logs),
            skipped_under=self._reading if files and files.modified else None,
            files=encode(files or RunFiles(tuple(run.run_paths))),
            brief=encode(RunView(run).row()),
            record=encode(run),
        )
        yield writes.save_run, run.id, columns
        yield writes.keep_pushers, run.id, {*run.ranks, *run.earlier_ranks}
        if run.launcher and run.origin and run.origin.file:  # A file tells them again.
            yield writes.drop_points, run.id, PRINTED
        ranks = run.earlier_ranks | run.ranks if whole else run.earlier_ranks
        for pusher in (*ranks.values(), *filter(None, [run.launcher])):
            yield _pusher_write(run, pusher, with_about=True)


def _signature(run: Run) -> object:
    """A run is saved at once when this changes, and otherwise only now and then while it is live."""
    lifecycle = run.lifecycle
    return (
        lifecycle.status,
        lifecycle.attempt,
        lifecycle.failure,
        lifecycle.findings.changes,
        lifecycle.timeout().known,
        run.launcher and run.launcher.details.client,
        run.undecided,
        run.is_trial,
        run.job
        and (run.job.process, run.job.files, *run.job.outputs.values(), run.job.is_alive, run.job.is_read),
        run.read_until if lifecycle.over else bool(run.shown),
        run.origin and run.origin.source,
        (
            *run.run_paths.values(),
            len(run.logs),
            *((each.firm, each.kept) for each in lifecycle.findings.open.values()),
        ),
        lifecycle.over and hash((*(each.data for each in run.consoles.values()),)),
    )


def _pusher_write(run: Run, pusher: Pusher, *, with_about: bool) -> Write:
    details = pusher.details
    about = encode(details.about) if with_about and details.about else None
    rank = LAUNCHER if details.launcher else details.rank
    return writes.save_pusher, run.id, rank, pusher_record(run, pusher), about


def _points_to_keep(run: Run, rank: Rank, points: Mapping[str, Series]) -> list[Series]:
    """Each tag is kept from the lowest rank that logs it, since the others' differ only by their batches."""
    lower = [each.writer.scalars.by_tag for other, each in run.ranks.items() if other < rank.details.rank]
    own = rank.writer.scalars.by_tag
    return [series for tag, series in points.items() if tag in own and not any(tag in each for each in lower)]
