"""Alerts of one kind, and what is known of them, made into one message."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from trainmon.detect.console.advice import failure_finding
from trainmon.detect.hangs import NO_SUSPECT
from trainmon.model.diagnosis import CAUSES, Diagnosis
from trainmon.model.finding import Localized, join
from trainmon.model.runbooks import FOR_END, RUNBOOKS, Runbook
from trainmon.model.xids import xid_kind
from trainmon.notify.alert import Alert
from trainmon.notify.details import RunDetails
from trainmon.notify.links import Links
from trainmon.notify.message import Item, Message, Tone

ALL_CLEAR = Localized("All clear: ", "已恢复：")
STOPPED = Localized(
    "No longer firing: ", "不再触发："
)  # of someone's own rule, whose series may only have gone
NO_LONGER = Localized("This is no longer seen.", "该问题已不再出现。")
CLEARED_SINCE = Localized(" This has cleared since.", "该问题此后已消失。")
STARTED_AGAIN = Localized("It has been started again since.", "此后该任务已再次启动。")
SHOWN_ELSEWHERE = {"alertname", "severity", "run", "rank", "Hostname", "instance", "job"}
RESULTS = {
    "loss": Localized("Loss", "损失"),
    "eval_loss": Localized("Evaluation loss", "评估损失"),
    "eval_accuracy": Localized("Evaluation accuracy", "评估准确率"),
}


def render(news: Sequence[tuple[Alert, RunDetails | None]], language: str, links: Links) -> Message | None:
    """None if there is nothing worth saying. What fires comes before what has cleared."""
    firing = [each for each in news if each[0].firing]
    # A later episode of a run's trouble speaks for the earlier ones.
    latest = {_subject(each[0]): each for each in sorted(firing, key=lambda each: each[0].began)}
    cleared = [each for each in news if _deserves_all_clear(*each) and _subject(each[0]) not in latest]
    told = [*latest.values(), *cleared]
    if not told:
        return None
    alerts = [alert for alert, _ in told]
    items = [_ItemBuilder(alert, facts, language).item() for alert, facts in told]
    return Message(_title(alerts, language), _tone(alerts[0]), language, items, links.to(alerts), alerts)


def _subject(alert: Alert) -> str:
    return repr(sorted(pair for pair in alert.labels.items() if pair[0] != "episode"))


def _deserves_all_clear(alert: Alert, facts: RunDetails | None) -> bool:
    runbook = RUNBOOKS.get(alert.name)
    if alert.firing or (runbook and not runbook.clears):
        return False
    if runbook and runbook.kind:
        # A finding also ends with its run, or with its exporter, and neither is good news.
        troubled = facts and any(each.active and each.kind == runbook.kind for each in facts.findings)
        return bool(facts and facts.state in ("running", "paused") and not troubled)
    return True


def _title(alerts: Sequence[Alert], language: str) -> str:
    first, runbook = alerts[0], RUNBOOKS.get(alerts[0].name)
    title: str = getattr(runbook.title, language) if runbook else first.name
    if not first.firing:
        title = getattr(ALL_CLEAR if runbook else STOPPED, language) + title
    if (alike := sum(alert.firing == first.firing for alert in alerts)) > 1:
        return f"{title} ({alike})"
    return f"{title} · {first.labels['run']}" if first.labels.get("run") else title


def _tone(alert: Alert) -> Tone:
    if not alert.firing or alert.name == FOR_END["finished"]:
        return "good"
    return "neutral" if alert.name == FOR_END["ended"] else "bad"


class _ItemBuilder:
    def __init__(self, alert: Alert, facts: RunDetails | None, language: str) -> None:
        self._alert, self._facts, self._language = alert, facts, language

    def item(self) -> Item:
        alert, facts, runbook = self._alert, self._facts, RUNBOOKS.get(self._alert.name)
        host = facts.host if facts else alert.get("host") or alert.get("Hostname") or alert.get("instance")
        item = Item(alert.began, "", alert.get("run"), host, alert.get("rank"))
        if not alert.firing:
            which = "" if runbook else self._labels()
            return replace(item, time=alert.ended, problem=self._all_clear(), evidence=which)
        if runbook is None:
            return replace(item, problem=self._annotations(), evidence=self._labels())
        if facts and (finding := facts.behind(alert)):
            words = finding.zh if self._language == "zh" else finding
            passed = runbook.clears and not finding.active and not words.action and facts.state == "running"
            # Prometheus sees every node's ranks, and an exporter only its own.
            said = words.message.removesuffix(self._say(NO_SUSPECT)) if item.rank else words.message
            return replace(
                item,
                time=finding.time,
                problem=said + self._say(CLEARED_SINCE) * passed,
                evidence=finding.evidence,
                advice=tuple(words.advice),
                action=words.action or "",
            )
        for cause in CAUSES if runbook.kind == "failure" else ():
            if cause == alert.get("cause"):  # no exporter could be asked, but the rule has named it
                known = failure_finding(Diagnosis(cause), None, {}, 0)
                advice = tuple(map(self._say, known.advice))
                return replace(
                    item, problem=f"{self._say(known.message)}\n{self._annotations()}", advice=advice
                )
        xid = alert.number("xid")
        return replace(
            item,
            problem=self._problem(runbook),
            evidence=xid_kind(xid).meaning if xid else "",
            advice=() if alert.name == FOR_END["finished"] else tuple(map(self._say, runbook.checks)),
        )

    def _say(self, text: Localized) -> str:
        return str(getattr(text, self._language))

    def _problem(self, runbook: Runbook) -> str:
        if self._facts and self._facts.state and self._alert.name in FOR_END.values():
            if FOR_END.get(self._facts.state) != self._alert.name:  # its numbers are the next attempt's
                return self._say(STARTED_AGAIN)
            return self._say(join(*_results(self._facts))) or self._say(runbook.title)
        if runbook.problem:
            with suppress(KeyError):  # someone's own rule may have taken one of our names
                return self._say(runbook.problem).format_map(self._alert.annotations | self._alert.labels)
        return self._annotations()

    def _all_clear(self) -> str:
        if self._facts and self._facts.step is not None:
            return self._say(join(NO_LONGER, *_results(self._facts)))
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


def _results(facts: RunDetails) -> list[Localized]:
    results = [] if facts.step is None else [Localized(f"Step {facts.step}.", f"第 {facts.step} 步。")]
    for metric, name in RESULTS.items():
        if (value := facts.metrics.get(metric)) is not None:
            shown = value if isinstance(value, str) else f"{value:.4g}"
            results.append(Localized(f"{name.en} {shown}.", f"{name.zh} {shown}。"))
    return results
