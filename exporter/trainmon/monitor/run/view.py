"""The one view of a run that the web and the notifiers read. It changes nothing."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from trainmon.detect.console.advice import crash_likeness, headline
from trainmon.detect.hangs import RESTART, RankSigns
from trainmon.detect.settled_advice import advice_that_fits
from trainmon.detect.waiting import RankPace
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import KINDS, Finding, Kind, Localized, Severity, join
from trainmon.model.logs import JobOutput
from trainmon.model.origin import FILE_IS_GONE, NO_LOSS, TOO_SHORT
from trainmon.model.point import MediaKind, Point, json_number
from trainmon.model.push_protocol import Push
from trainmon.model.ranking import standing_of
from trainmon.model.run import GIT_COMMIT, LOGGED_RATE, TRIAL_TAGS, Setting, base_name, key_settings
from trainmon.model.run_status import (
    FindingStatus,
    Report,
    RunListItem,
    RunRow,
    RunStatus,
    Trial,
    Trouble,
    Wording,
)
from trainmon.model.score import Score
from trainmon.model.tags import ROLES
from trainmon.monitor.ingest.readings import rank_paces
from trainmon.monitor.run.findings import Episode
from trainmon.monitor.run.log import LogFile
from trainmon.monitor.run.media_index import TagIndex
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.scalars import Scalar
from trainmon.monitor.run.step_timing import LOST
from trainmon.monitor.run.summary import Summary, advised, goodput_of, summarize
from trainmon.monitor.run.watchdog import rank_signs
from trainmon.monitor.run.writer import RUNTIME

FORGOTTEN_SECONDS = 24 * 3600.0
SUMMED_OVER_RANKS = ("samples_total", "samples_per_second", "tokens_total", "tokens_per_second")


class Alerting(NamedTuple):
    """What rules fire on. A run that was over before trainmon looked has none of it."""

    active: dict[Kind, Severity]
    last_raised: Mapping[tuple[Kind, Severity], float]
    ended: float | None
    earlier_finish: float | None
    cause: str | None


class LogPoints(NamedTuple):
    """Which points in a log's files are its run's. Other runs may have come before and after it there."""

    files: Mapping[str, LogFile]
    tags: Collection[str]
    first_part: int = 0
    since: float = 0.0
    last_part: float = math.inf
    until: float = math.inf
    only: JobOutput | None = None  # Only this part of a shared file is the job's.
    last: tuple[str, Point] | None = None  # If the files no longer hold this, they have been written over.


class RunView:
    """It is cheap to make. What costs time is a property or a method."""

    def __init__(self, run: Run) -> None:
        self._run = run
        lifecycle = run.lifecycle
        self.id, self.name = run.id, run.name
        self.state, self.stopped_by = lifecycle.state, lifecycle.stopped_by
        self.over, self.health, self.attempt = lifecycle.over, lifecycle.health, lifecycle.attempt
        self.began, self.ended, self.relaunches = lifecycle.began, lifecycle.ended, lifecycle.relaunches
        self.last_progress, self.last_alive = lifecycle.last_progress, lifecycle.last_alive
        self.finding_counts: Mapping[Kind, int] = lifecycle.findings.counts
        self.earlier_finding_counts: Mapping[Kind, int] = run.earlier_counts
        self.time_spent = lifecycle.time_spent if lifecycle.alertable else None
        self.tells_phases = run.tells_phases
        self.phase, self.metadata, self.user, self.sweeps = run.phase, run.about, run.user, run.sweeps
        self.resources, self.measurements = run.resources, run.measurements
        self.rank_progress = {number: rank.last_progress for number, rank in run.ranks.items()}
        location = run.location
        # Nodes that only read a shared directory know a pushed run's files by this name.
        self.claimed_name = location.run if location and run.pushers and location.run != run.name else None

    @property
    def media(self) -> Mapping[tuple[MediaKind, str], TagIndex]:
        return {key: index for log in self._run.logs for key, index in log.media.by_tag.items()}

    @property
    def raw_scalars(self) -> Mapping[tuple[str, str], Scalar]:
        return {key: each for log in reversed(self._run.shown_logs) for key, each in log.raw.items()}

    @property
    def attached(self) -> list[dict[str, str]]:
        return [{"path": run_path, "reason": each.reason} for run_path, each in self._run.run_paths.items()]

    @property
    def log_points(self) -> list[LogPoints]:
        """The log that is trusted most comes first."""
        run, found = self._run, []
        for log in filter(lambda each: each.paths, run.adding_logs):
            since = run.since if run.previous and not run.pushers else 0.0
            own = LogPoints(dict(log.paths), {*log.writer.scalars.by_tag}, log.first_part, since)
            if only := run.job and run.job.outputs.get(log.run_path):
                own = own._replace(
                    files={path: each._replace(file=only.path) for path, each in own.files.items()}, only=only
                )
            if run.lifecycle.over and (
                only or base_name(run.name) != run.name or log.run_path not in run.run_paths
            ):
                last = (log.step_tag, log.last_point) if log.step_tag and log.last_point else None
                own = own._replace(last_part=log.part, until=run.read_until + 1, last=last)
            found.append(own)
        return found

    @property
    def config(self) -> dict[str, Setting]:
        plan = self._run.plan
        settings = plan.saved | plan.config
        if "learning_rate" in key_settings(settings):
            settings.pop(LOGGED_RATE, None)  # It only stands in for that.
        return settings

    @property
    def setup(self) -> dict[str, str]:
        """Return its versions, cores and git commit. The job knows them better than its launcher."""
        pushers = reversed(self._run.pushers)
        return {name: value for pusher in pushers for name, value in pusher.details.setup.items()}

    @property
    def console(self) -> dict[str, str]:
        """Return the masked end of each of its console logs, after those of the attempts that crashed."""
        earlier = ((attempt, crash) for attempt, crash in self._run.crashes.items() if attempt < self.attempt)
        ends = {
            f"{path} #{attempt}": lines
            for attempt, crash in earlier
            for path, lines in crash.consoles.items()
        }
        return {path: text for path, lines in (ends | self._run.consoles).items() if (text := lines.masked())}

    @property
    def own_failure(self) -> Diagnosis | None:
        """Return its failure without the GPU facts that an exporter adds, which a push may not hold."""
        failure = self._run.lifecycle.failure
        return failure and replace(failure, fault=None, room=None)

    @property
    def traceback(self) -> str:
        """Return that of its last crash, even if it was started again since."""
        if failure := self._run.lifecycle.failure:
            return failure.traceback
        return next((crash.traceback for crash in reversed(self._run.crashes.values())), "")

    @property
    def alerting(self) -> Alerting:
        run, lifecycle = self._run, self._run.lifecycle
        if not lifecycle.alertable:
            return Alerting({}, {}, None, None, None)
        findings = lifecycle.findings
        active = {
            kind: each.finding.severity for kind, each in findings.open.items() if lifecycle.is_active(each)
        }
        cause = lifecycle.failure.cause if lifecycle.failure else None
        told = math.inf if any(each.details.announced for each in run.pushers) else run.told_until
        raised = {
            key: time
            for key, time in findings.last_raised.items()
            # Until the driver has answered, a failure's message would blame the code.
            if time > told and not (key[0] == "failure" and run.resources.awaits_driver)
        }
        ended, finish = (
            time if time and time > told else None for time in (lifecycle.ended, lifecycle.earlier_finish)
        )
        return Alerting(active, raised, ended, finish, cause)

    @property
    def covered(self) -> frozenset[str]:
        """The keys of the chats that get this run's messages from another exporter, and so not from us."""
        return frozenset.intersection(
            *[frozenset(each.details.covered) for each in self._run.pushers] or [frozenset()]
        )

    @property
    def unresolved(self) -> dict[Kind, Severity]:
        """These findings make up its health."""
        lifecycle = self._run.lifecycle
        episodes = lifecycle.findings.open.items()
        return {kind: each.finding.severity for kind, each in episodes if lifecycle.is_unresolved(each)}

    @property
    def loss_note(self) -> Localized | None:
        """Say where the loss comes from, or that a run which is past its start has none."""
        run = self._run
        if origin := run.origin:
            is_gone = origin.file and run.shown and run.shown.stale
            return FILE_IS_GONE.format(origin.file) if is_gone else origin.describe()
        if any(RUNTIME in each.scalars.by_tag for each in run.writers):
            return TOO_SHORT
        # A job may log its size at step 0, and then load for long.
        started = self.state != "failed" and (self.over or bool(run.step))
        return (
            NO_LOSS
            if started
            and not any(each.scalars.contenders(role) for each in run.writers for role in ("loss", "reward"))
            else None
        )

    @property
    def score(self) -> Score | None:
        return next(filter(None, (each.scalars.score for each in self._run.writers)), None)

    @property
    def paces(self) -> list[RankPace]:
        return [] if self.over else rank_paces(self._run)

    @property
    def account(self) -> dict[str, float]:
        if summary := self.summary:
            return summary.account
        return self.time_spent.account() if self.time_spent else {}

    @property
    def goodput(self) -> float | None:
        return goodput_of(self._run)

    @property
    def live_ranks(self) -> dict[int, Push]:
        """Each rank that has not ended has the details of its last push."""
        return {number: rank.details for number, rank in self._run.ranks.items() if rank.end is None}

    @property
    def rank_signs(self) -> list[RankSigns]:
        return rank_signs(self._run) if self._run.quiet and not self.over else []

    @property
    def summary(self) -> Summary | None:
        return summarize(self._run) if self.over else None

    def scalars(self) -> Iterator[tuple[str, Scalar]]:
        return (each for writer in self._run.writers for each in writer.scalars.by_tag.items())

    def findings(self, *, only_active: bool = False) -> list[FindingStatus]:
        lifecycle = self._run.lifecycle
        if only_active:
            return [*map(self._finding, filter(lifecycle.is_active, lifecycle.findings.open.values()))]
        return [*map(self._finding, lifecycle.findings.episodes)]

    def status(self, trial: Trial | None = None, *, only_active: bool = False) -> RunStatus:
        run, lifecycle = self._run, self._run.lifecycle
        metrics: dict[str, float] = {}
        for _, values, _ in run.measurements():
            for name, value in values.items():
                if name in SUMMED_OVER_RANKS:
                    metrics[name] = metrics.get(name, 0) + value
                else:
                    metrics.setdefault(name, value)
        contenders = {role: run.primary.scalars.contenders(role) for role in ROLES} if run.primary else {}
        # Pushes outrank files, as in /metrics.
        tags = ((role, writer.scalars.tag_of(role)) for writer in reversed(run.writers) for role in ROLES)
        end = run.launcher.end if run.launcher else None
        return RunStatus(
            id=self.id,
            name=self.name,
            user=run.user or None,
            state=self.state,
            health=self.health,
            stopped_by=self.stopped_by,
            attempt=self.attempt,
            step=run.step,
            last_progress=self.last_progress,
            began=self.began,
            ended=lifecycle.ended,
            metrics={name: json_number(value) for name, value in metrics.items()},
            roles={role: tag for role, tag in tags if tag},
            ambiguous={role: tags for role, tags in contenders.items() if len(tags) > 1},
            cause=lifecycle.failure.cause if lifecycle.failure else None,
            previous=run.previous,
            provisional=run.provisional,
            loss_source=run.origin,
            score_mode=score.mode if (score := self.score) else None,
            findings=self.findings(only_active=only_active),
            stopped_for=end.stopped_for if end else None,
            may_restart=self.over
            and (end.restarts if end else bool(run.launcher and run.launcher.reporting)),
            trial=trial,
            standing=None if only_active else standing_of(self.row()),
            began_again=run.began_again,
            report=None if only_active else self._report(),
        )

    def _report(self) -> Report | None:
        if (summary := self.summary) is None:
            return None
        outlines = {
            role: each
            for writer in reversed(self._run.writers)
            for role, each in writer.outlines.items()
            if role != "score" or each.tag == writer.scalars.tag_of(role)  # The score may be chosen last.
        }
        return Report(
            duration=summary.duration,
            outlines={
                role: [mean if math.isfinite(mean) else None for mean in each.means()]
                for role, each in outlines.items()
            },
            lost={name: summary.account[name] for name in LOST if name in summary.account},
            lost_gpu_hours=summary.lost_gpu_hours,
            advice=summary.advice,
        )

    def list_item(self) -> RunListItem:
        run = self._run
        loss = next((point.value for writer in run.writers if (point := writer.scalars.last("loss"))), None)
        updated = self.last_progress or run.lifecycle.ended
        findings = run.lifecycle.findings
        unresolved = filter(run.lifecycle.is_unresolved, findings.open.values())
        worst = max(
            unresolved, key=lambda each: (each.finding.severity == "critical", each.time), default=None
        )
        return RunListItem(
            self.name,
            self.state,
            run.step,
            run.total_steps,
            loss,
            updated,
            self.metadata.tags,
            self.health,
            problem=self._trouble(worst).headline if worst else None,
            troubles=self._troubles() if run.lifecycle.alertable else [],
            id=self.id,
            user=run.user,
        )

    def row(self) -> RunRow:
        writers, commit = self._run.writers, self.setup.get(GIT_COMMIT)
        best = next(filter(None, (each.best("score") for each in writers)), None)
        return RunRow(
            **vars(self.list_item()),
            score=self.score,
            best_score=best.value if best else None,
            scalars={
                tag: scalar.last.value
                for each in (*(log.writer for log in self._run.logs), *reversed(writers))
                for tag, scalar in each.scalars.by_tag.items()
                if each in writers or tag in TRIAL_TAGS  # Optuna prints these, whichever log has the curve.
            },
            ranges={
                tag: (min(values), max(values))
                for each in reversed(writers)
                for tag, best in each.bests.items()
                if (values := [point.value for point in best.extremes])
            },
            settings=self.config | ({GIT_COMMIT: commit} if commit else {}),
            stopped_by=self.stopped_by,
            sweeps=self.sweeps,
        )

    def _troubles(self) -> list[Trouble]:
        """A critical finding is news even after it has cleared, and a warning only while it counts."""
        lifecycle = self._run.lifecycle
        latest = {
            (each.finding.kind, each.finding.severity): each
            for each in (*lifecycle.findings.episodes, *lifecycle.findings.open.values())
            if lifecycle.is_unresolved(each) or _was_urgent(each)
        }
        return [*map(self._trouble, latest.values())]

    def _trouble(self, episode: Episode) -> Trouble:
        lifecycle, finding = self._run.lifecycle, self._finding(episode)
        cause = (
            lifecycle.failure.cause if lifecycle.failure else next(reversed(lifecycle.earlier_failures), None)
        )
        likeness = {"failure": crash_likeness(finding, cause), "custom": finding.message}.get(
            finding.kind, ""
        )
        raised = lifecycle.findings.last_raised.get((episode.finding.kind, finding.severity), episode.time)
        return Trouble(finding, raised, headline(finding, cause), f"{finding.kind} {likeness}")

    def _finding(self, episode: Episode) -> FindingStatus:
        finding, lifecycle = advised(self._run, episode.finding), self._run.lifecycle
        has_passed = finding.kind == "stall" and episode.cleared and not lifecycle.failure
        advice = (each for each in finding.advice if not (has_passed and each == RESTART))
        finding = replace(finding, advice=advice_that_fits(advice, self.config))
        return FindingStatus(
            **vars(_wording(finding, "en")),
            kind=finding.kind,
            step=finding.step,
            severity=finding.severity,
            time=episode.time,
            active=lifecycle.is_active(episode),
            cleared=episode.cleared,
            unresolved=lifecycle.is_unresolved(episode),
            evidence=finding.evidence,
            saved_work=finding.saved_work,
            zh=_wording(finding, "zh"),
        )


def _was_urgent(episode: Episode) -> bool:
    """Whoever starts a run again days after its crash has seen that crash."""
    lasted = (episode.cleared or episode.time) - episode.time
    return episode.finding.severity == "critical" and not (
        episode.finding.kind == "failure" and lasted > FORGOTTEN_SECONDS
    )


def _wording(finding: Finding, language: str) -> Wording:
    return Wording(
        title=KINDS[finding.kind].title.in_language(language),
        message=join(finding.message, finding.local_note).in_language(language),
        local_note=join(finding.local_note).in_language(language),
        advice=[each.in_language(language) for each in finding.advice],
        action=finding.action.in_language(language) if finding.action else None,
    )
