"""Joining the runs that have turned out to be logs of one job.

A console log or a tracker's file lies anywhere, so it begins as a run of its own. It is a *loose* run. It joins
a run of other sources that logs the same losses. Where it lies in that run's directory or just above it, less evidence will do.
"""

import math
from collections import defaultdict
from pathlib import PurePosixPath
from weakref import WeakKeyDictionary, WeakSet

from trainmon.model.finding import KINDS
from trainmon.model.logs import SOURCES
from trainmon.model.point import Series
from trainmon.monitor.ingest.console import explain_end
from trainmon.monitor.registry import Registry
from trainmon.monitor.run.fingerprint import Mark
from trainmon.monitor.run.lifecycle import VERDICT_KINDS, Stopped
from trainmon.monitor.run.neighbours import is_stranger
from trainmon.monitor.run.run import Run

ENOUGH_VALUES = 3
ENOUGH_NEARBY = 2  # One value proves nothing, since many jobs begin with the same loss.
MIN_PRUNED = 10_000
MAX_RIVALS = 64  # A loss that so many runs share tells nothing.


class Twins:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._by_mark: dict[Mark, WeakSet[Run]] = defaultdict(WeakSet)
        self._compared: WeakKeyDictionary[Run, int] = WeakKeyDictionary()  # Each had so many marks then.
        self._prune_at = MIN_PRUNED
        self._loose: WeakSet[Run] = WeakSet()

    def join(self, run: Run) -> Run:
        """Return the run that holds this one's logs from now on."""
        marks = run.fingerprint.marks
        if not run.caught_up or self._compared.get(run) == len(marks):
            return run
        self._compared[run] = len(marks)
        if len(self._by_mark) > self._prune_at:
            self._by_mark = defaultdict(WeakSet, {mark: runs for mark, runs in self._by_mark.items() if runs})
            self._prune_at = 2 * len(self._by_mark) + MIN_PRUNED
        if _is_loose(run):
            self._loose.add(run)
        # One of two twins is always loose, and most exporters have no such run.
        shared = [self._by_mark[mark] for mark in marks] if self._loose else []
        rivals = {each for runs in shared if len(runs) < MAX_RIVALS for each in runs}
        for mark in marks:
            self._by_mark[mark].add(run)
        if twin := self._by_losses(run, rivals) or self._by_place(run):
            keeper, loose = sorted((run, twin), key=lambda each: (_is_loose(each), _only_prints(each)))
            self._merge(keeper, loose)
            return keeper
        return run

    def _may_join(self, run: Run, other: Run) -> bool:
        if (
            other is run
            or self._registry.runs.get(other.name) is not other
            or not (_is_loose(run) or _is_loose(other))
        ):
            return False
        live = [each.lifecycle.alertable and not each.lifecycle.over for each in (run, other)]
        # A job that is run again with the same seed logs the same losses.
        is_rerun = any(live) and any(
            each.lifecycle.over and not _ended_lately(each, run, other) for each in (run, other)
        )
        return _sources(run).isdisjoint(_sources(other)) and not is_rerun

    def _by_losses(self, run: Run, rivals: set[Run]) -> Run | None:
        """The runs of a sweep may begin alike, so one must stand out."""
        found: dict[int, list[Run]] = defaultdict(list)
        alike = (each for each in rivals if run.fingerprint.shared(each.fingerprint) >= ENOUGH_VALUES)
        for other in (each for each in alike if self._may_join(run, each)):
            likeness = run.fingerprint.compare(other.fingerprint)
            if likeness.shares(ENOUGH_VALUES):
                found[likeness.shared].append(other)
        best = found[max(found)] if found else []
        return best[0] if len(best) == 1 else None

    def _by_place(self, run: Run) -> Run | None:
        if _is_loose(run):
            pairs = [(other, run) for other in self._registry.live()] if not run.lifecycle.over else []
        else:
            pairs = [(run, other) for other in self._loose if not other.lifecycle.over]
        near = [pair for pair in pairs if self._may_join(*pair) and _lies_with(*pair)]
        return next(each for each in near[0] if each is not run) if len(near) == 1 else None

    def _merge(self, keeper: Run, loose: Run) -> None:
        assert loose.files
        outlived = _has_outlived(keeper, loose)
        self._registry.claims.add(loose.files.place.home, keeper, 0.0)
        sources = _sources(loose) | (keeper.files.sources if keeper.files else set())
        if not keeper.ranks and _tells_more(loose, keeper):
            loose.files.place = (
                keeper.files.place if keeper.files and keeper.files.place.source else loose.files.place
            )
            keeper.files, since = None, keeper.files_since
            keeper.adopt_files(loose, but=(*VERDICT_KINDS, *keeper.lifecycle.findings.counts))
            keeper.files_since = since
        elif not keeper.ranks:
            _take_console_news(keeper, loose)
        keeper.joined |= sources
        keeper.consoles.adopt(loose.consoles)
        lifecycle = keeper.lifecycle
        lifecycle.alertable |= loose.lifecycle.alertable and not lifecycle.over
        if outlived:
            explain_end(keeper)
        elif not keeper.pushers and (ended := loose.lifecycle.ended or lifecycle.ended):
            if loose.lifecycle.failure:
                keeper.fail(loose.lifecycle.failure, ended)
            elif loose.lifecycle.state == "finished":
                keeper.finish(ended)
            elif loose.lifecycle.stopped_by:
                keeper.lifecycle.apply(Stopped(ended, loose.lifecycle.stopped_by))
            elif lifecycle.status == "ended":
                explain_end(keeper)
        self._loose.discard(loose)
        self._registry.absorb(loose, keeper)


def _has_outlived(keeper: Run, loose: Run) -> bool:
    """Whether a later attempt has made progress since that log ended. A file's own time may be that of a copy."""
    lifecycle, ended = keeper.lifecycle, loose.lifecycle.ended
    is_dated = lifecycle.alertable or bool(keeper.origin and keeper.origin.source in ("events", "tracker"))
    return is_dated and ended is not None and (lifecycle.last_progress or 0) > ended + keeper.timeout


def _take_console_news(keeper: Run, loose: Run) -> None:
    """The log that is shown from now on may be behind the one that joins it."""
    assert loose.files
    if keeper.files:
        keeper.files.complete |= loose.files.complete
    last, findings = loose.files.writer.scalars.last("loss"), keeper.lifecycle.findings
    if last and not math.isfinite(last.value) and "non_finite" not in findings.open:
        findings.adopt(loose.lifecycle.findings, but=KINDS.keys() - {"non_finite"})
        keeper.detectors.add_early_losses(Series("", [last.step], [last.time], [last.value]), None)


def _sources(run: Run) -> set[str]:
    return {*run.joined, *(run.files.sources if run.files else ())}


def _is_loose(run: Run) -> bool:
    return bool(run.files and not (run.pushers or run.earlier_ranks)) and _sources(run) <= {
        "console",
        "tracker",
    }


def _only_prints(run: Run) -> bool:
    return _sources(run) == {"console"}


def _ended_lately(ended: Run, *pair: Run) -> bool:
    """Whether the other of the two had begun by then."""
    return all((each.lifecycle.began or 0) <= (ended.lifecycle.last_alive or 0) for each in pair)


def _lies_with(run: Run, loose: Run) -> bool:
    """Whether a console log lies in the run's directory and may be its own, or a little above it and is like it."""
    if not (run.files and run.files.place.source and loose.files and _only_prints(loose)):
        return False
    home, log = PurePosixPath(run.files.place.home), PurePosixPath(loose.files.place.home)
    has_begun = len(run.files.writer.opening_steps) > 1  # Until then, too little can be compared.
    likeness = run.fingerprint.compare(loose.fingerprint)
    if home in (log.parent, log.with_suffix("")):
        is_other = str(log) in run.strangers or is_stranger(
            run, log, loose.fingerprint, loose.files_read_until
        )
        return (has_begun or likeness.shared > 0 or run.lifecycle.over) and not is_other
    if log.parent not in home.parents[:3] or run.lifecycle.over:
        return False
    logs_no_loss = has_begun and not run.files.writer.scalars.contenders("loss")
    return logs_no_loss or likeness.shares(ENOUGH_NEARBY)


def _tells_more(loose: Run, keeper: Run) -> bool:
    # What a launcher has reported is in the history, and its copy in a file may be overwritten.
    if _only_prints(loose) and (origin := keeper.origin) and origin.source == "console" and not origin.file:
        return False
    shown, own = keeper.files and keeper.files.loss_log, loose.files and loose.files.loss_log
    if not (shown and own):
        return bool(own)
    if (own[1], shown[1]) == ("console", "checkpoint"):
        return not loose.lifecycle.over or (loose.step or 0) > (keeper.step or 0)
    return SOURCES.index(own[1]) < SOURCES.index(shown[1])
