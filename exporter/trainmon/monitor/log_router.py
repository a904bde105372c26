"""Which run a piece of a log belongs to: the last that had begun in its directory when it was written."""

import math
from pathlib import PurePosixPath

from trainmon.model.logs import ConsoleText, LogChunk, RunLocation
from trainmon.model.push_protocol import Push
from trainmon.monitor.claims import Claim, is_home
from trainmon.monitor.registry import Registry
from trainmon.monitor.run.identity import opening_steps, relation
from trainmon.monitor.run.run import Run

MAX_HELD_CHUNKS = 8


class LogRouter:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._places: dict[str, RunLocation] = {}  # Keyed by home.
        self._homes: dict[str, set[str]] = {}  # Keyed by the name that each would like.
        self._first_points: dict[tuple[str, str], str] = {}  # Each has the home in which it was first seen.
        self._copies: set[str] = set()

    def route(self, chunk: LogChunk) -> list[tuple[Run, LogChunk]]:
        """Return the chunks that can be ingested now, each with its run."""
        registry, place = self._registry, chunk.place
        self._meet(place)
        run = self.owner(place.home, chunk.time)
        if run is None:
            if self._name_of(place) in registry.runs:
                return []  # An earlier job wrote it, whose name another run has now.
            run = registry.get_or_create(self._name_of(place))
        if run.lifecycle.has_result:
            if steps := opening_steps(run, chunk):
                if relation(run, steps, final=True) == "separate":
                    return self._start_afresh(run, chunk)
            elif _may_open_a_launch(run, chunk):
                run.held.append(chunk)
                return []
            elif chunk.path not in (each.path for each in run.held):
                return [(run, chunk)]
        held, run.held = run.held, []
        return [(run, each) for each in (*held, chunk)]

    def is_copy(self, chunk: LogChunk) -> bool:
        """Whether the chunk's file begins with the very point that a file in another directory does."""
        series = chunk.content.series
        if chunk.content.anew and series and chunk.content.dated:
            first = (series[0].tag, repr(series[0].head(1).last))
            if self._first_points.setdefault(first, chunk.place.home) != chunk.place.home:
                self._copies.add(chunk.path)
        return chunk.path in self._copies

    def runs_at(self, place: RunLocation) -> list[Run]:
        """Return the runs that have read files there."""
        return [run for _, run in self._claims_on(place.home) if run.files]

    def run_for_console(self, text: ConsoleText) -> Run | None:
        """The run of `x/train.log` is in `x/train/`, or in `x/`, or is the only live one a little below."""
        path = PurePosixPath(text.path)
        for home in (path.with_suffix(""), path.parent):
            if self._claims_on(str(home)):
                return self.owner(str(home), text.written)
        homes = ((run, PurePosixPath(run.files.place.home)) for run in self._registry.live() if run.files)
        below = [
            run
            for run, home in homes
            if path.parent in home.parents[:2] and run.files and run.files.place.source
        ]
        if len(below) == 1:
            return below[0]
        return self._registry.get_or_create(text.run) if text.run else None

    def claim(self, run: Run, push: Push) -> None:
        """A job names its directories. A run that was made of their files so far is this job."""
        registry = self._registry
        for directory in push.log_dirs:
            if not registry.claims.add(directory, run, push.started):
                continue
            for place in [each for home, each in self._places.items() if is_home(directory, home)]:
                other = registry.runs.get(self._name_of(place))
                if other and other is not run and other.files and not (other.pushers or other.earlier_ranks):
                    ended, began = other.lifecycle.stopped, run.lifecycle.began or 0
                    if ended is None or ended > began:
                        registry.claims.add(directory, run, other.files_since)
                        run.adopt_files(other, same_launch=other.files_read_until >= push.started)
                        registry.absorb(other, run)

    def _start_afresh(self, earlier: Run, chunk: LogChunk) -> list[tuple[Run, LogChunk]]:
        chunks, earlier.held = [*earlier.held, chunk], []
        after_earlier = math.nextafter(max(earlier.files_read_until, earlier.files_since), math.inf)
        since = min(after_earlier, *(each.time for each in chunks))
        run = self._registry.succeed(earlier, since, undecided=False)
        self._registry.claims.add(chunk.place.home, run, since)
        return [(run, each) for each in chunks]

    def _claims_on(self, home: str) -> list[Claim]:
        """A directory's own name is a claim too, and the weakest."""
        named = self._registry.runs.get(self._name_of(self._places[home])) if home in self._places else None
        return [*self._registry.claims.on(home), *([Claim(named.files_since, named)] if named else [])]

    def owner(self, home: str, time: float) -> Run | None:
        begun = [claim for claim in self._claims_on(home) if claim.since <= time]
        return max(begun, key=lambda claim: claim.since).run if begun else None

    def _name_of(self, place: RunLocation) -> str:
        return place.long_name if len(self._homes.get(place.run, ())) > 1 else place.run

    def _meet(self, place: RunLocation) -> None:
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


def _may_open_a_launch(run: Run, chunk: LogChunk) -> bool:
    """A launch logs its settings before its first step, which alone shows whether it is a resume."""
    if any(each.path == chunk.path for each in run.held):
        return len(run.held) < MAX_HELD_CHUNKS
    content = chunk.content
    return bool(content.anew and content.plan and not content.series and chunk.time > run.files_read_until)
