"""Alerts of one kind, and what is known of them, made into one message."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from trainmon.detect.checkpoints import BEGAN_AGAIN
from trainmon.detect.console.advice import crash_likeness, failure_finding
from trainmon.model.diagnosis import CAUSES, Diagnosis
from trainmon.model.finding import KINDS, Localized, join
from trainmon.model.gpu import xid_kind
from trainmon.model.run import base_name
from trainmon.model.run_status import FindingStatus, RunStatus, Trial
from trainmon.model.runbooks import EVENT_SECONDS, FOR_END, RUNBOOKS, SHARED_ENDS, Runbook
from trainmon.notify import report
from trainmon.notify.alert import Alert
from trainmon.notify.cards import memory_facts
from trainmon.notify.conditions import FULL
from trainmon.notify.details import RunDetails
from trainmon.notify.message import Item, Links, Message, Tone

ALL_CLEAR = Localized("All clear: ", "已恢复：")
# This is for someone's own rule, whose series may only have gone.
NOT_FIRING = Localized("No longer firing: ", "不再触发：")
FINISHED_BADLY = Localized("Training finished, but with a problem", "训练已完成，但存在问题")
FINISHED_WELL = Localized("Finished well. ", "已正常完成。")
OVER = Localized("Training is over", "训练已结束")  # A sweep among them may have had no success.
SWEEP_OVER = Localized("Sweep is over", "参数搜索已结束")
COLON, STOP = Localized(": ", "："), Localized(".", "。")
NO_LOSS = Localized(
    "trainmon saw no loss, so it cannot say whether training went well.",
    "trainmon 未看到损失值，因此无法判断训练是否正常。",
)
STOPPED_BY = {
    "SIGINT": Localized("It was stopped with Ctrl-C.", "任务已被 Ctrl-C 停止。"),
    "SIGTERM": Localized("It was stopped with `kill`.", "任务已被 `kill` 停止。"),
}
NO_LONGER = Localized("This is no longer seen.", "该问题已不再出现。")
CLEARED_SINCE = Localized(" This has cleared since.", "该问题此后已消失。")
STARTED_AGAIN = Localized("It has been started again since.", "此后该任务已再次启动。")
ALSO_BEFORE = Localized("Shortly before that: ", "在此之前不久：")
STOPPED_FOR = Localized("trainmon has stopped the job", "trainmon 已停止任务")
AS_ASKED = Localized("Stopped the job, as `--stop-on {}` asks.", "已按 `--stop-on {}` 停止任务。")
VALUE, RULE = Localized("Value: ", "当前值："), Localized("Rule: ", "规则：")
MAX_OWN_MESSAGES = 10
MAX_LEADING_ERROR = 160
MAX_END_ADVICE = MAX_TITLE_NAMES = 3
LASTING = {kind for kind, info in KINDS.items() if info.lasting}
SHOWN_ELSEWHERE = {"alertname", "severity", "run", "rank", "Hostname", "instance", "job"}


def render(news: Sequence[tuple[Alert, RunDetails | None]], language: str, links: Links) -> Message | None:
    """Return None if there is nothing worth saying. What fires comes before what has cleared."""
    news = [(_under_current_name(*each), each[1]) for each in news]
    firing = [each for each in news if each[0].firing and not _is_left_to_its_sweep(*each)]
    # A later episode of a run's trouble speaks for the earlier ones.
    latest = {_subject(each[0]): each for each in sorted(firing, key=lambda each: each[0].began)}
    cleared = [each for each in news if _deserves_all_clear(*each) and _subject(each[0]) not in latest]
    chosen = [*latest.values(), *cleared]
    if not chosen:
        return None
    chosen.sort(key=lambda each: not _finished_badly(*each))  # Bad news must not be cut off behind good.
    alerts, bad = [alert for alert, _ in chosen], _finished_badly(*chosen[0])
    items = [_ItemBuilder(alert, details, language).item() for alert, details in chosen]
    if bad:  # The title does not speak for those that have finished well.
        well = FINISHED_WELL.in_language(language)
        items = [
            item if _finished_badly(*each) else replace(item, problem=well + item.problem)
            for item, each in zip(items, chosen, strict=True)
        ]
    run = chosen[0][1] and chosen[0][1].run
    tone: Tone = "bad" if bad or (run and run.stopped_for) else _tone(alerts[0])
    if run and run.trial and tone == "good" and alerts[0].firing:
        tone = "neutral"  # Some trials may have failed.
    starts = [details.run.began for _, details in chosen if details and details.run and details.run.began]
    last = max(max(item.time, alert.began) for item, alert in zip(items, alerts, strict=True))
    link = links.to(alerts, (min(starts, default=last), last), run.id if run else "")
    return Message(_title(chosen, language), tone, language, items, link, alerts)


def _trial(details: RunDetails | None) -> Trial | None:
    return details.run.trial if details and details.run else None


def _is_left_to_its_sweep(alert: Alert, details: RunDetails | None) -> bool:
    """The last trial's end speaks for all."""
    trial = _trial(details)
    return bool(trial and not trial.is_last and alert.name in SHARED_ENDS)


def _finished_badly(alert: Alert, details: RunDetails | None) -> bool:
    if not (alert.firing and alert.name == FOR_END["finished"]) or _trial(details):
        return False
    if details and details.run:
        return any(each.severity == "critical" for each in _open_at_end(details.run, alert))
    return alert.get("health") == "critical"


def _open_at_end(run: RunStatus, alert: Alert) -> list[FindingStatus]:
    """Return what was wrong with the model when the run ended, the worst first, even if it was relaunched since."""
    if run.ended is not None and abs(run.ended - alert.event_time) <= 1:
        found = [each for each in run.findings if each.unresolved]
    else:
        earlier = (
            each for each in run.findings if each.time <= alert.event_time + 1 and each.kind in LASTING
        )
        found = [each for each in earlier if (each.cleared or math.inf) >= alert.event_time - 1]
    return sorted(
        (each for each in found if each.kind not in ("stall", "failure")), key=lambda each: each.severity
    )


def _under_current_name(alert: Alert, details: RunDetails | None) -> Alert:
    """A suffix that is gone, or may go in a moment, would name a run that nobody can find."""
    if not (details and (run := details.run) and "run" in alert.labels):
        return alert
    return replace(alert, labels=alert.labels | {"run": base_name(run.name) if run.provisional else run.name})


def _subject(alert: Alert) -> str:
    return repr(sorted(pair for pair in alert.labels.items() if pair[0] != "episode"))


def _deserves_all_clear(alert: Alert, details: RunDetails | None) -> bool:
    runbook = RUNBOOKS.get(alert.name)
    if alert.firing or (runbook and not runbook.clears):
        return False
    if runbook and runbook.kind:
        # A finding also ends with its run, or with its exporter, and neither is good news.
        run = details and details.run
        episodes = [each for each in run.findings if each.kind == runbook.kind] if run else []
        live = bool(run and run.state in ("running", "paused"))
        # The name may also have passed to another run, which never had the trouble.
        return (
            live
            and not any(each.active for each in episodes)
            and bool(episodes or not (run and run.previous))
        )
    return True


def _title(news: Sequence[tuple[Alert, RunDetails | None]], language: str) -> str:
    first, runbook, bad = news[0][0], RUNBOOKS.get(news[0][0].name), _finished_badly(*news[0])
    title = runbook.title.in_language(language) if runbook else first.name
    run = news[0][1].run if news[0][1] else None
    stopped = run and run.stopped_for and first.name == FOR_END["stopped"] and len(news) == 1
    if (trial := _trial(news[0][1])) and len(news) == 1:
        if first.name in SHARED_ENDS:
            return f"{SWEEP_OVER.in_language(language)} · {base_name(first.get('run'))}"
        if first.firing and not stopped:
            return f"{title} · {trial.label.in_language(language)}"
    if first.name in SHARED_ENDS and any(_trial(details) for _, details in news):
        title = (SWEEP_OVER if all(_trial(details) for _, details in news) else OVER).in_language(language)
    if bad or stopped:
        title = (FINISHED_BADLY if bad else STOPPED_FOR).in_language(language)
    if not first.firing:
        title = (ALL_CLEAR if runbook else NOT_FIRING).in_language(language) + title
    alike = sum(each[0].firing == first.firing and _finished_badly(*each) == bad for each in news)
    names = ", ".join(filter(None, (each[0].get("run") for each in news[: min(alike, MAX_TITLE_NAMES)])))
    names = f" · {names}{'…' * (alike > MAX_TITLE_NAMES)}" if names else ""
    if bad and alike < len(news):  # The others have finished well.
        return f"{title} ({alike}/{len(news)}){names}"
    if alike > 1:
        return f"{title} ({alike}){names}"
    if run and (bad or stopped):
        found = (
            _open_at_end(run, first)
            if bad
            else [each for each in run.findings if each.kind == run.stopped_for]
        )
        title += "".join(COLON.in_language(language) + each.in_language(language).title for each in found[:1])
    return f"{title} · {first.labels['run']}" if first.labels.get("run") else title


def _tone(alert: Alert) -> Tone:
    if not alert.firing or alert.name == FOR_END["finished"]:
        return "good"
    return "neutral" if alert.name in FOR_END.values() else "bad"


class _ItemBuilder:
    def __init__(self, alert: Alert, details: RunDetails | None, language: str) -> None:
        self._alert, self._details, self._language = alert, details, language
        self._run = details.run if details else None
        self._told_until = details.told_until if details else 0.0

    def item(self) -> Item:
        alert, details, runbook = self._alert, self._details, RUNBOOKS.get(self._alert.name)
        host = (
            details.host if details else alert.get("host") or alert.get("Hostname") or alert.get("instance")
        )
        item, trial = Item(alert.began, "", alert.get("run"), host, alert.get("rank")), _trial(details)
        if trial and alert.name in SHARED_ENDS:
            problem, name = self._say(join(*trial.summary[:2])), base_name(item.run)
            return replace(
                item,
                time=alert.event_time,
                run=name,
                problem=problem,
                report=tuple(map(self._say, trial.summary[2:])),
            )
        if trial:
            item = replace(item, run=self._say(trial.label))
        if not alert.firing:
            which = "" if runbook else self._labels()
            return replace(item, time=alert.ended, problem=self._all_clear(), evidence=which)
        if runbook is None:
            facts = ((VALUE, alert.annotations.get("value")), (RULE, alert.annotations.get("expression")))
            lines = [self._say(label) + text for label, text in facts if text]
            problem = self._annotations() if self._annotations() != alert.name or not lines else lines.pop(0)
            return replace(item, problem=problem, report=tuple(lines), evidence=self._labels())
        if details and (finding := details.behind(alert)):
            words = finding.in_language(self._language)
            running = self._run and self._run.state == "running"
            passed = runbook.clears and not finding.active and not words.action and running
            # Prometheus sees every node's ranks, and an exporter only its own.
            said = words.message.removesuffix(words.local_note).rstrip() if item.rank else words.message
            if runbook.kind == "failure" and not words.action:
                said = "\n".join([said, *self._around(finding)])
            if runbook.kind == "custom":
                said, item = self._own_messages(finding), replace(item, own_words=True)
            evidence, advice = finding.evidence, tuple(words.advice)
            if runbook.kind == "failure" and self._run:
                item = self._with_crash(item, self._run, finding)
                is_bug = self._run.cause == "python_exception"
                if is_bug and 0 < len(evidence) < MAX_LEADING_ERROR:  # The error itself is what has happened.
                    said, evidence = f"{evidence.rstrip('.。')}{self._say(STOP)}\n{said}", ""
            return replace(
                item,
                time=finding.time,
                problem=said + self._say(CLEARED_SINCE) if passed else said,
                evidence=evidence,
                advice=advice,
                action=words.action or "",
            )
        cause = next((each for each in CAUSES if each == alert.get("cause")), None)
        # No exporter could be asked, but the rule has named the cause.
        if cause and runbook.kind == "failure":
            known = failure_finding(Diagnosis(cause), None, {}, 0)
            advice = tuple(map(self._say, known.advice))
            return replace(
                item, problem=f"{self._say(known.message)}\n{self._annotations()}", advice=advice, cause=cause
            )
        if self._run and alert.name in FOR_END.values():
            return self._end(item, self._run, runbook)
        xid, card = alert.number("xid"), details.card_of(alert) if details and alert.name == FULL else None
        return replace(
            item,
            problem=self._problem(runbook),
            report=tuple(map(self._say, memory_facts(card))) if card else (),
            evidence=xid_kind(xid).meaning if xid else "",
            advice=()
            if alert.name in (FOR_END["finished"], FOR_END["stopped"])
            else tuple(
                self._say(each).replace("-i GPU", f"-i {alert.number('gpu') or 0}") for each in runbook.checks
            ),
        )

    def _with_crash(self, item: Item, run: RunStatus, failure: FindingStatus) -> Item:
        facts = [report.time_taken(run), report.best(run)] if failure.active else []
        if run.trial:  # If no trial follows, this is the sweep's last message.
            facts = [*run.trial.summary] if run.trial.is_last else []
        lines = filter(None, (failure.saved_work, BEGAN_AGAIN if run.began_again else None, *facts))
        return replace(item, cause=crash_likeness(failure, run.cause), report=tuple(map(self._say, lines)))

    def _own_messages(self, latest: FindingStatus) -> str:
        """A trainer may have raised several alerts of its own since the last message, and each is shown."""
        said = [each for each in self._run.findings if each.kind == "custom"] if self._run else []
        recent = [each for each in said if each.severity == "critical" and each.time > self._told_until]
        return "\n".join([*dict.fromkeys(each.message for each in recent or [latest])][-MAX_OWN_MESSAGES:])

    def _around(self, failure: FindingStatus) -> Iterator[str]:
        """One message covers all crashes since the last one, and may come after the next launch."""
        for each in self._details.findings if self._details else ():
            recent = 0 < failure.time - each.time < EVENT_SECONDS / 2
            if each.kind == "failure" and recent and each.evidence != failure.evidence:
                yield self._say(ALSO_BEFORE) + each.in_language(self._language).message
        if not failure.active:
            yield self._say(STARTED_AGAIN)

    def _say(self, text: Localized) -> str:
        return text.in_language(self._language)

    def _end(self, item: Item, run: RunStatus, runbook: Runbook) -> Item:
        item = replace(item, time=self._alert.event_time)
        told = [each for each in _open_at_end(run, self._alert) if each.severity == "critical"]
        if run.stopped_for and not any(each.kind == run.stopped_for for each in told):
            told += [each for each in run.findings if each.kind == run.stopped_for][-1:]
        # It is no fault of the model, but the message must not pass for plain good news.
        told += [
            each
            for each in run.findings
            if each.kind == "gpu_unused" and not each.cleared and each not in told
        ]
        problems = [each.in_language(self._language) for each in told]
        if FOR_END.get("stopped" if run.stopped_by else run.state) != self._alert.name:
            # Its numbers are the next attempt's.
            return replace(
                item, problem="\n".join([*(each.message for each in problems), self._say(STARTED_AGAIN)])
            )
        no_loss = (
            run.state == "finished"
            and run.metrics.keys().isdisjoint(("loss", "reward"))
            and "loss" not in run.ambiguous
        )
        by_hand = None if run.stopped_for else STOPPED_BY.get(run.stopped_by or "")
        results = join(by_hand, report.best(run), report.last_numbers(run, after_best=True))
        lines = [*(each.message for each in problems), self._say(results), self._say(NO_LOSS) * no_loss]
        checks = runbook.checks if self._alert.name == FOR_END["ended"] else ()
        tips = map(self._say, (*checks, *(run.report.advice if run.report else ())))
        lead, *more = [*filter(None, lines)] or [self._say(runbook.title)]
        return replace(
            item,
            problem=lead,
            report=(
                *more,
                *map(self._say, run.trial.summary if run.trial else report.report_lines(run, told)),
            ),
            action=self._say(AS_ASKED).format(run.stopped_for) if run.stopped_for else "",
            advice=tuple(dict.fromkeys((*(problems[0].advice if problems else ()), *tips)))[:MAX_END_ADVICE],
        )

    def _problem(self, runbook: Runbook) -> str:
        if runbook.problem:
            with suppress(KeyError):  # Someone's own rule may have taken one of our names.
                return self._say(runbook.problem).format_map(self._alert.annotations | self._alert.labels)
        return self._annotations()

    def _all_clear(self) -> str:
        if self._run and self._run.step is not None:
            return self._say(join(NO_LONGER, report.last_numbers(self._run)))
        which = [
            f"{name} {self._alert.labels[name]}"
            for name in ("gpu", "source", "chat")
            if name in self._alert.labels
        ]
        return self._say(NO_LONGER) + (f" ({', '.join(which)})" if which else "")

    def _annotations(self) -> str:
        said = (self._alert.annotations.get(name) for name in ("summary", "description", "message"))
        runbook = RUNBOOKS.get(self._alert.name)
        news = [each for each in said if each and not (runbook and each == runbook.title.en)]
        return "\n".join(news) or (self._say(runbook.title) if runbook else self._alert.name)

    def _labels(self) -> str:
        labels = sorted(self._alert.labels.items())
        return ", ".join(f"{name}={value}" for name, value in labels if name not in SHOWN_ELSEWHERE)
