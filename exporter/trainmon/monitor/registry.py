"""The runs in memory, and which of them a file, a console log or a push belongs to."""

import math
from pathlib import PurePosixPath

from trainmon.model.logs import ConsoleText, RunLocation
from trainmon.model.push_protocol import Push
from trainmon.monitor.ingest.push import hand_over_launcher
from trainmon.monitor.names import RunNames
from trainmon.monitor.options import Options
from trainmon.monitor.run.run import Run

KEPT_ENDED = 200
SCRAPED_SECONDS = 30.0  # by then Prometheus has seen an end


class Registry:
    def __init__(self, options: Options, started: float) -> None:
        self.runs: dict[str, Run] = {}
        self._options, self._started = options, started
        self._names = RunNames()

    def get_or_create(self, name: str) -> Run:
        """A new run, if there is none."""
        if name not in self.runs:
            self.runs[name] = Run(name, self._options, self._started)
        return self.runs[name]

    def adopt(self, run: Run) -> None:
        """A run from the history."""
        self.runs[run.name] = run
        for pusher in run.pushers:
            self.claim(pusher.details.log_dirs, run)

    def live(self) -> list[Run]:
        return [run for run in self.runs.values() if run.caught_up and not run.lifecycle.over]

    def name_at(self, place: RunLocation) -> str:
        if self._names.meet(place):
            self._rename_files()
        return self._names.of(place)

    def claim(self, directories: list[str], run: Run) -> None:
        for directory in directories:
            if self._names.claim(directory, run.name):
                self._rename_files()

    def run_for_log(self, text: ConsoleText) -> Run | None:
        """The run of `x/train.log` is in `x/train/`, or in `x/`, or is the only live one a little below."""
        path = PurePosixPath(text.path)
        for home in (path.with_suffix(""), path.parent):
            if (name := self._names.at(str(home))) in self.runs:
                return self.runs[name]
        homes = ((run, PurePosixPath(run.files.place.home)) for run in self.live() if run.files)
        below = [run for run, home in homes if path.parent in home.parents[:2]]
        if len(below) == 1:
            return below[0]
        return self.get_or_create(text.run) if text.run else None

    def launched(self, push: Push) -> Run | None:
        """The run of the launcher that sent this push, or that its sender runs under."""
        client = push.client if push.launcher else push.parent
        runs = (run for run in self.runs.values() if run.launcher and run.launcher.details.client == client)
        return next(runs, None) if client else None

    def follow_name(self, launched: Run, run: Run, push: Push, now: float) -> None:
        """The job under a launcher has pushed to a run of another name."""
        if push.rank in run.ranks and run.ranks[push.rank].details.client == push.client:
            return  # an earlier run of the same command, which has moved on
        hand_over_launcher(launched, run, now)
        if not launched.ranks:
            run.files = run.files or launched.files
            self._names.transfer(launched.name, run.name)
            del self.runs[launched.name]

    def evict(self, now: float) -> None:
        """Of runs that are over and have no files. The history still has them."""
        gone = [
            run for run in self.runs.values() if not run.files and (run.lifecycle.ended or not run.caught_up)
        ]
        gone.sort(key=lambda run: -(run.lifecycle.ended or math.inf))
        for place, run in enumerate(gone):
            age = now - max(run.lifecycle.ended or 0, self._started)
            if age > self._options.keep_ended or (
                place >= KEPT_ENDED and age > SCRAPED_SECONDS and run.caught_up
            ):
                del self.runs[run.name]
                self._names.release(run.name)

    def _rename_files(self) -> None:
        """Move each run's files to the run that they now belong to."""
        for run in list(self.runs.values()):
            name = self._names.of(run.files.place) if run.files else run.name
            if name == run.name:
                continue
            if not run.pushers:
                del self.runs[run.name]
                if name not in self.runs:
                    run.name, self.runs[name] = name, run
                    continue
            successor = self.get_or_create(name)
            successor.files, run.files = successor.files or run.files, None
