"""Runs as series."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache

from trainmon.detect.hangs import SIGNS
from trainmon.model import metrics
from trainmon.model.finding import KINDS
from trainmon.model.metrics import Sample
from trainmon.model.run import HEALTH_LEVELS, STATES, key_settings
from trainmon.monitor.run.step_timing import LOST
from trainmon.monitor.run.view import RunView
from trainmon.web.metrics.exposition import Labels


def run_samples(
    runs: Iterable[RunView],
    max_series: int,
    page: str = "",
    guarding: Callable[[RunView], AbstractContextManager[object]] = nullcontext,
) -> tuple[list[Sample], int]:
    """Also return how many the cap has cut. State and canonical metrics come before other scalars."""
    canonical: list[Sample] = []
    others: list[Sample] = []
    unbuilt = 0
    for run in runs:
        with guarding(run):
            canonical.extend(_state_samples(run))
            if page:
                canonical.append(Sample(metrics.RUN_PAGE, {"run": run.name, "url": page}, 1))
            canonical.extend(_sign_samples(run))
            canonical.extend(_pace_samples(run))
            for rank, values, scalars in run.measurements():
                labels = {"run": run.name} if rank is None else {"run": run.name, "rank": str(rank)}
                if (value := values.pop("score", None)) is not None and (score := run.score):
                    canonical.append(Sample(metrics.SCORE, labels | {"tag": score.tag}, value))
                canonical.extend(
                    Sample(metrics.DECLARED[f"training_{name}"], labels, value)
                    for name, value in values.items()
                )
                progress = run.last_progress if rank is None else run.rank_progress[rank]
                if progress is not None and (rank is not None or not run.rank_progress):
                    canonical.append(Sample(metrics.LAST_PROGRESS, labels, progress))
                if len(others) >= max_series:
                    unbuilt += len(scalars)
                    continue
                others.extend(
                    Sample(metrics.SCALAR, labels | {"tag": tag}, value) for tag, value in scalars.items()
                )
            for (_, tag), index in run.media.items():
                spread = index.spread._asdict() if index.spread else {}
                stats = {stat: value for stat, value in spread.items() if value is not None}
                if len(others) >= max_series:
                    unbuilt += len(stats)
                    continue
                labels = {"run": run.name, "tag": tag}
                others.extend(
                    Sample(metrics.HISTOGRAM, labels | {"stat": s}, value) for s, value in stats.items()
                )
    samples = canonical + others
    dropped = unbuilt + max(0, len(samples) - max_series)
    return samples[:max_series], dropped


def _pace_samples(run: RunView) -> Iterator[Sample]:
    labels = {"run": run.name}
    for each in run.paces:
        own = labels | {"rank": str(each.rank)} if run.rank_progress else labels
        for metric, share in ((metrics.DATA_WAIT, each.data_wait), (metrics.PEER_WAIT, each.peer_wait)):
            if share is not None:
                yield Sample(metric, own, round(share, 4))
    if (goodput := run.goodput) is not None:
        yield Sample(metrics.GOODPUT, labels, round(goodput, 4))
    account = run.time_spent.account() if run.time_spent else {}
    for reason in account.keys() & {*LOST, "between_attempts"}:
        yield Sample(metrics.LOST_TIME, labels | {"reason": reason}, round(account[reason], 1))


def _sign_samples(run: RunView) -> Iterator[Sample]:
    """A node holds only some of a run's ranks, so only Prometheus can tell which differs from the rest."""
    for rank in run.rank_signs:
        for weight, (sign, (shows, *_)) in enumerate(reversed(SIGNS.items()), 1):
            if shows(rank):
                yield Sample(
                    metrics.RANK_SIGN, {"run": run.name, "rank": str(rank.rank), "sign": sign}, weight
                )


# Half of a live run's series hardly ever change, so they are not made again for each scrape.
@lru_cache(maxsize=256)
def _states(run: str, current: str) -> list[Sample]:
    return [
        Sample(metrics.RUN_STATE, Labels(run=run, state=state), int(state == current)) for state in STATES
    ]


@lru_cache(maxsize=256)
def _zeros(run: str, found: frozenset[str]) -> list[Sample]:
    """A live run has a 0 for each other kind, so that `increase()` sees the first finding."""
    labels = [Labels(run=run, kind=kind) for kind in KINDS if kind not in found]
    return [
        Sample(metric, each, 0) for each in labels for metric in (metrics.FINDINGS, metrics.FINDING_ACTIVE)
    ]


def _state_samples(run: RunView) -> Iterator[Sample]:
    labels, alerting, unresolved = {"run": run.name}, run.alerting, run.unresolved
    yield from _states(run.name, run.state)
    yield Sample(metrics.RUN_HEALTH, labels, HEALTH_LEVELS.index(run.health))
    yield Sample(
        metrics.RUN_INFO, labels | key_settings(run.config) | ({"user": run.user} if run.user else {}), 1
    )
    if run.claimed_name:
        yield Sample(metrics.CLAIMED, {"run": run.claimed_name, "by": run.name}, 1)
    if run.phase and not run.over:
        yield Sample(metrics.PHASE, labels | {"phase": run.phase}, 1)
    for activity, seconds in run.time_spent.seconds.items() if run.time_spent else ():
        yield Sample(metrics.TIME_SPENT, labels | {"activity": activity}, round(seconds, 1))
    if not run.over:
        yield from _zeros(run.name, frozenset(kind for kind, count in run.finding_counts.items() if count))
    for kind in {**run.finding_counts, **run.earlier_finding_counts}:
        count, earlier = run.finding_counts.get(kind, 0), run.earlier_finding_counts.get(kind, 0)
        if count:
            yield Sample(metrics.FINDINGS, labels | {"kind": kind}, count)
            yield Sample(metrics.FINDING_ACTIVE, labels | {"kind": kind}, int(kind in alerting.active))
        if count or earlier:  # A 0 says that the trouble is over, even when it was an earlier run's.
            level = HEALTH_LEVELS.index(unresolved.get(kind, "ok"))
            yield Sample(metrics.FINDING_HEALTH, labels | {"kind": kind}, level)
        if count and earlier:
            yield Sample(metrics.FINDING_EPISODE, labels | {"kind": kind}, earlier + count)
    for (kind, severity), time in alerting.last_raised.items():
        yield Sample(metrics.LAST_FINDING, labels | {"kind": kind, "severity": severity}, time)
    if alerting.ended is not None:
        yield Sample(metrics.END_TIME, labels, alerting.ended)
    if alerting.earlier_finish is not None:
        yield Sample(metrics.EARLIER_FINISH, labels, alerting.earlier_finish)
    if alerting.cause:
        yield Sample(metrics.FAILURE, labels | {"cause": alerting.cause}, 1)
    if run.stopped_by:
        yield Sample(metrics.STOP, labels | {"signal": run.stopped_by}, 1)
