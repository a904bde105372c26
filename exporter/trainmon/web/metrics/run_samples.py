"""Runs as series."""

from collections.abc import Iterable, Iterator

from trainmon.detect.hangs import SIGNS
from trainmon.model import metrics
from trainmon.model.finding import KINDS
from trainmon.model.key_settings import key_settings
from trainmon.model.run import STATES
from trainmon.model.series import Sample
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.watchdog import rank_signs


def run_samples(runs: Iterable[Run], max_series: int) -> list[Sample]:
    """State and canonical metrics come before other scalars, should the cap cut any."""
    canonical: list[Sample] = []
    others: list[Sample] = []
    unbuilt = 0
    for run in runs:
        canonical.extend(_state_samples(run))
        canonical.extend(_sign_samples(run))
        for rank, values, scalars in run.measurements():
            labels = {"run": run.name} if rank is None else {"run": run.name, "rank": str(rank)}
            canonical.extend(
                Sample(metrics.DECLARED[f"training_{name}"], labels, value) for name, value in values.items()
            )
            progress = run.ranks[rank].last_progress if rank is not None else run.lifecycle.last_progress
            if progress is not None and (rank is not None or not run.ranks):
                canonical.append(Sample(metrics.LAST_PROGRESS, labels, progress))
            if len(others) >= max_series:
                unbuilt += len(scalars)
                continue
            others.extend(
                Sample(metrics.SCALAR, labels | {"tag": tag}, value) for tag, value in scalars.items()
            )
        for tag, spread in run.files.media.spreads().items() if run.files else ():
            stats = {stat: value for stat, value in spread._asdict().items() if value is not None}
            if len(others) >= max_series:
                unbuilt += len(stats)
                continue
            labels = {"run": run.name, "tag": tag}
            others.extend(
                Sample(metrics.HISTOGRAM, labels | {"stat": s}, value) for s, value in stats.items()
            )
    samples = canonical + others
    dropped = unbuilt + max(0, len(samples) - max_series)
    return [*samples[:max_series], Sample(metrics.SERIES_DROPPED, {}, dropped)]


def _sign_samples(run: Run) -> Iterator[Sample]:
    """A node holds only some of a run's ranks, so only Prometheus can tell which differs from the rest."""
    for rank in rank_signs(run) if run.quiet and not run.lifecycle.over else ():
        for weight, (sign, (shows, *_)) in enumerate(reversed(SIGNS.items()), 1):
            if shows(rank):
                yield Sample(
                    metrics.RANK_SIGN, {"run": run.name, "rank": str(rank.rank), "sign": sign}, weight
                )


def _state_samples(run: Run) -> Iterator[Sample]:
    labels = {"run": run.name}
    for state in STATES:
        yield Sample(metrics.RUN_STATE, labels | {"state": state}, int(run.lifecycle.state == state))
    yield Sample(metrics.RUN_INFO, labels | key_settings(run.plan.config), 1)
    if run.files and run.pushers and run.files.place.run != run.name:
        yield Sample(metrics.CLAIMED, {"run": run.files.place.run, "by": run.name}, 1)
    if run.phase and not run.lifecycle.over:
        yield Sample(metrics.PHASE, labels | {"phase": run.phase}, 1)
    for activity, seconds in run.lifecycle.ledger.seconds.items() if run.lifecycle.alertable else ():
        yield Sample(metrics.TIME_SPENT, labels | {"activity": activity}, round(seconds, 1))
    findings = run.lifecycle.findings
    for kind in KINDS:
        # A live run has its zeros, so that `increase()` sees the first finding.
        if findings.counts[kind] or not run.lifecycle.over:
            yield Sample(metrics.FINDINGS, labels | {"kind": kind}, findings.counts[kind])
            active = run.lifecycle.alertable and kind in findings.active
            yield Sample(metrics.FINDING_ACTIVE, labels | {"kind": kind}, int(active))
    # Rules fire on these, so a run that was over before we looked has none.
    if run.lifecycle.alertable:
        for (kind, severity), time in findings.last_raised.items():
            yield Sample(metrics.LAST_FINDING, labels | {"kind": kind, "severity": severity}, time)
        if run.lifecycle.ended is not None:
            yield Sample(metrics.END_TIME, labels, run.lifecycle.ended)
        if run.lifecycle.earlier_finish is not None:
            yield Sample(metrics.EARLIER_FINISH, labels, run.lifecycle.earlier_finish)
    if run.lifecycle.failure and run.lifecycle.alertable:
        yield Sample(metrics.FAILURE, labels | {"cause": run.lifecycle.failure.cause}, 1)
