"""Which run a piece of a log belongs to: the last that had begun in its directory when it was written."""

import math
from collections.abc import Iterator
from pathlib import PurePosixPath

from trainmon.model.logs import OUTPUT, ConsoleText, LogChunk, RunLocation
from trainmon.model.push_protocol import Push
from trainmon.monitor.claims import Claim, is_home
from trainmon.monitor.registry import Registry
from trainmon.monitor.run.identity import (
    has_result,
    is_launch_in_console,
    is_next_job_in_console,
    opening_steps,
    relation,
)
from trainmon.monitor.run.neighbours import Neighbours
from trainmon.monitor.run.replay import Replay
from trainmon.monitor.run.run import Run


class LogRouter:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._places: dict[str, RunLocation] = {}  # Keyed by home.
        self._homes: dict[str, set[str]] = {}  # Keyed by the name that each would like.
        self._first_points: dict[tuple[str, str], str] = {}  # Each has the home in which it was first seen.
        self._copies: set[str] = set()
        self._begun: set[str] = set()  # These have a point. A writer opens its file long before that.
        self._neighbours = Neighbours()

    def launches_in(self, chunk: LogChunk) -> list[LogChunk]:
        """A job may have added to a finished run's log while that was not being read."""
        if chunk.content.dated:
            return [chunk]
        self._note_place(chunk.place)
        run = self.owner(chunk.place.home, chunk.job_time)
        if not (run and run.files and run.lifecycle.state == "finished"):
            return [chunk]
        replay = Replay(run.files_read_until, run.files.last_point) if run.files.stale else run.replay
        return replay.launches_in(chunk) if replay else [chunk]

    def run_for(self, chunk: LogChunk) -> Run:
        registry, place = self._registry, chunk.place
        self._note_place(place)
        run, name = self.owner(place.home, chunk.job_time), self._name_of(place)
        if run is None and name in registry.runs:  # An earlier job wrote it, whose name another run has now.
            run = registry.get_or_create(registry.free_name(name))
            registry.claims.add(place.home, run, 0.0)
        return self._follow_launch(run or registry.get_or_create(name), chunk)

    def _follow_launch(self, run: Run, chunk: LogChunk) -> Run:
        """Return the run's successor, if the chunk shows that another job has begun in its files."""
        registry, place = self._registry, chunk.place
        steps = opening_steps(run, chunk) if has_result(run) else None
        if steps is None or (found := relation(run, steps)) == "attempt":
            return run
        since = min(chunk.time, math.nextafter(max(run.files_read_until, run.files_since), math.inf))
        run = registry.succeed(run, since, undecided=found is None)
        registry.claims.add(place.home, run, since)
        return run

    def is_copy(self, chunk: LogChunk) -> bool:
        """Whether the chunk's file begins with the very point that a file in another directory does."""
        series = chunk.content.series
        if chunk.content.anew:
            self._begun.discard(chunk.path)
        if series and chunk.path not in self._begun:
            self._begun.add(chunk.path)
            first, home = (series[0].tag, repr(series[0].head(1).last)), chunk.place.home
            if chunk.content.dated and self._first_points.setdefault(first, home) != home:
                self._copies.add(chunk.path)
        return chunk.path in self._copies

    def runs_at(self, place: RunLocation) -> list[Run]:
        """Return the runs that have read files there."""
        found = [run for _, run in self._claims_on(place.home) if run.files]
        return found if place.source else [run for run in found if run.has_only(place.home)]

    def run_for_console(self, text: ConsoleText) -> Run | None:
        """With metrics, a log that lies beside no run is a run of its own."""
        registry, path = self._registry, PurePosixPath(text.path)
        for claim in [*registry.claims.on(text.path)]:
            if is_next_job_in_console(claim.run, text):
                registry.claims.remove(text.path, claim.run)
        if claimed := next(filter(self._claims_on, text.homes), None):
            run = self.owner(claimed, text.written)
            if run and claimed != text.path and not self._neighbours.admits(run, text):
                run = self._set_apart(text, run)
        elif text.points or text.run in registry.runs:
            run = registry.get_or_create(text.run)
        elif not ((run := self._only_run_below(path)) and self._neighbours.admits(run, text)):
            run = registry.get_or_create(text.run) if text.named else None
        if run and run.has_only(text.path):
            if text.points:
                run = self._follow_launch(run, text.points)
                registry.claims.add(text.path, run, run.files_since)
            if is_launch_in_console(run, text):
                if (found := relation(run)) == "attempt":
                    run.relaunch(text.written)
                else:
                    run = registry.succeed(run, text.written, undecided=found is None)
                    registry.claims.add(text.path, run, text.written)
        return run

    def _set_apart(self, text: ConsoleText, neighbour: Run) -> Run | None:
        """Another job's log is a run of its own if it holds metrics. Its name may be its neighbour's."""
        registry = self._registry
        neighbour.consoles.forget(text.path)
        if text.points is None:
            return None
        neighbour.strangers.add(text.path)
        holder = registry.runs.get(text.run)
        is_taken = holder and not holder.has_only(text.path)
        return registry.get_or_create(text.run + PurePosixPath(text.path).suffix if is_taken else text.run)

    def _only_run_below(self, log: PurePosixPath) -> Run | None:
        places = (
            (run, run.files.place) for run in self._registry.live() if run.files and run.files.place.source
        )
        below = [run for run, place in places if log.parent in PurePosixPath(place.home).parents[:3]]
        return below[0] if len(below) == 1 else None

    def claim(self, run: Run, push: Push) -> None:
        """A job names its directories. A run that was made of their files so far is this job."""
        registry = self._registry
        for directory in push.log_dirs:
            if not registry.claims.add(directory, run, push.started):
                continue
            run.log_dirs.setdefault(directory, push.started)
            for place in [each for home, each in self._places.items() if is_home(directory, home)]:
                other = registry.runs.get(self._name_of(place))
                if other and other is not run and other.files and not (other.pushers or other.earlier_ranks):
                    same_launch = other.files_read_until >= push.started
                    if same_launch or not other.lifecycle.over:
                        registry.claims.add(directory, run, other.files_since)
                        run.adopt_files(other, same_launch=same_launch)
                        registry.absorb(other, run)

    def periods_of(self, run: Run) -> Iterator[tuple[str, float, float]]:
        """Yield each home of a run, with the times from which and until which what was written there is its own."""
        starts = dict.fromkeys(run.consoles.paths, run.files_since) | self._registry.claims.of(run)
        if run.files and run.files.place.home != OUTPUT:
            starts.setdefault(run.files.place.home, run.files_since)
        for home, since in starts.items():
            later = (
                each.since for each in self._claims_on(home) if each.run is not run and each.since > since
            )
            yield home, since, min(later, default=math.inf)

    def _claims_on(self, home: str) -> list[Claim]:
        """A directory's own name is a claim too, and the weakest."""
        named = self._registry.runs.get(self._name_of(self._places[home])) if home in self._places else None
        return [*self._registry.claims.on(home), *([Claim(named.files_since, named)] if named else [])]

    def owner(self, home: str, time: float) -> Run | None:
        begun = [claim for claim in self._claims_on(home) if claim.since <= time]
        return max(begun, key=lambda claim: claim.since).run if begun else None

    def _name_of(self, place: RunLocation) -> str:
        return place.long_name if len(self._homes.get(place.run, ())) > 1 else place.run

    def _note_place(self, place: RunLocation) -> None:
        """When a second watched directory has a run of the same name, the first takes its long name too."""
        self._places[place.home] = place
        homes = self._homes.setdefault(place.run, set())
        if place.home in homes:
            return
        homes.add(place.home)
        run = self._registry.runs.get(place.run)
        if len(homes) == 2 and run and run.files and not run.pushers:
            if known := self._registry.runs.get(run.files.place.long_name):
                known.adopt_files(run)
                known.caught_up = run.caught_up
                self._registry.absorb(run, known)
            else:
                self._registry.rename(run, run.files.place.long_name)
