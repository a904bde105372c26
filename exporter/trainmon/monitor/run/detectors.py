"""A run's detectors, fed from its points and readings. It opens and clears their episodes for them."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from trainmon.detect.curves.curves import FOLLOWED, Curves
from trainmon.detect.detector import Detector
from trainmon.detect.gpu_signs import GpuSigns
from trainmon.detect.gpu_unused import GpuUnused, Use
from trainmon.detect.growth import Growth, Sample, Subject
from trainmon.detect.sharing import SharedLogdir
from trainmon.detect.slowdown import Slowdown, SlowerRun
from trainmon.detect.waiting import Circumstances, DataWait, Load, RankPace, Straggler
from trainmon.model.finding import Finding, Kind
from trainmon.model.gpu import GpuSnapshot
from trainmon.model.point import Media, Series
from trainmon.model.score import Score, may_be_score
from trainmon.monitor.run.findings import Findings
from trainmon.monitor.run.scalars import Scalars

# It turns a writer's time into ours. None marks a replay: the detectors learn, and no episode changes.
Clock = Callable[[float], float] | None


class Detectors:
    def __init__(self, findings: Findings, min_timeout: float) -> None:
        self.findings = findings
        self._min_timeout = min_timeout
        self._curves = Curves()
        self._loss_tag: str | None = None
        self._run_path = ""
        self.restart()

    def restart(self) -> None:
        """Begin a new attempt."""
        self._curves.restart()
        self.gpus = GpuSigns()
        self.slowdown = Slowdown(self._min_timeout, self.gpus)
        self.data_wait, self._straggler = DataWait(), Straggler()
        self.slower_run, self.unused = SlowerRun(), GpuUnused(self._min_timeout)
        self._sharing = SharedLogdir(self._min_timeout)
        self._growth: dict[Subject, Growth] = {}
        self._reported: dict[Kind, tuple[Detector, Finding]] = {}

    def add_points(
        self, scalars: Scalars, batch: Mapping[str, Series], clock: Clock, run_path: str = ""
    ) -> None:
        """`run_path` is that of the points' log. Another log may hold the evaluations of the run's loss."""
        if not batch:
            return
        self._run_path = run_path
        if (loss := scalars.tag_of("loss")) != self._loss_tag and scalars.contenders("loss"):
            if self._loss_tag is not None:
                self._curves.restart()
            self._loss_tag = loss
        self._curves.note_tags(batch)
        tags = {role: scalars.tag_of(role) for role in FOLLOWED}
        by_role = {role: batch[tag] for role, tag in tags.items() if tag and tag in batch}
        # Where the score is the evaluation loss, overfitting may still show only in the accuracy.
        score, accuracy = scalars.score, scalars.tag_of("eval_accuracy")
        judged = [score] if score and may_be_score(score.tag) else []
        if accuracy and score and score.tag == tags["eval_loss"]:
            judged.append(Score(accuracy, "max"))
        self._report_curves(self._curves.add(by_role, {each: batch.get(each.tag) for each in judged}), clock)
        if self._loss_tag is None:
            self.add_other_losses(scalars, batch, None, clock)
        self._report_curves([max(series.times[-1] for series in batch.values())], clock)
        if clock is None:
            self._curves.end_replay()

    def add_other_losses(
        self, scalars: Scalars, batch: Mapping[str, Series], rank: int | None, clock: Clock
    ) -> None:
        """Judge only NaN in another rank's loss, or in losses of which none is the run's."""
        for tag in batch.keys() & scalars.contenders("loss"):
            self._report_curves(self._curves.add_other_loss(batch[tag], rank), clock)

    def add_early_losses(self, losses: Series, clock: Clock, run_path: str) -> None:
        """Judge only NaN in losses that the log which is shown has yet to tell."""
        self._run_path = run_path
        self._report_curves(self._curves.add_other_loss(losses, None), clock)

    def add_histograms(self, items: Iterable[Media], clock: Clock) -> None:
        for item in items:
            if item.spread:
                self._curves.add_histogram(item.tag, item.step, item.spread)
                self._report_curves([item.time], clock)

    def add_steps(self, steps: Sequence[int], times: Sequence[float], clock: Clock) -> None:
        slowdown, stride = self.slowdown, self.slowdown.stride(times)
        for step, time in zip(steps[::stride], times[::stride], strict=True):
            before = slowdown.finding
            slowdown.add(step, time)
            if slowdown.finding is not before or time == times[-1]:
                self._report([slowdown, self.slower_run], time, clock)

    def add_pace(
        self, ranks: Sequence[RankPace], outside: tuple[float, Load] | None, run: Circumstances, now: float
    ) -> None:
        """`outside` is the GPUs' utilisation and the processes' load."""
        if any(each.data_wait is not None for each in ranks):
            self.data_wait.judge(ranks, run)
        elif outside:
            self.data_wait.infer(*outside, run)
        self._straggler.judge(ranks, run)
        for detector in (self.data_wait, self._straggler):
            self._report([detector], now, float)

    def add_use(self, use: Use, gpus: GpuSnapshot, step: int, now: float) -> None:
        self.unused.add(use, gpus, step, now)
        self._report([self.unused], now, float)

    def add_writers(self, overlapping: tuple[str, str] | None, step: int | None, now: float) -> None:
        self._sharing.add(overlapping, step, now)
        self._report([self._sharing], now, float)

    def add_usage(self, subject: Subject, sample: Sample, free: float, run_left: float | None) -> None:
        if subject not in self._growth:
            self._growth[subject] = Growth(subject, self._min_timeout)
        self._growth[subject].add(sample, free, run_left)
        self._report(
            [each for each in self._growth.values() if each.kind == subject.kind], sample.time, float
        )

    def _report_curves(self, times: Iterable[float], clock: Clock) -> None:
        for time in times:
            for detectors in self._curves.by_kind:
                kind = detectors[0].kind
                if (
                    kind in self._reported
                    or kind in self.findings.open
                    or any(each.finding for each in detectors)
                ):
                    self._report(detectors, time, clock, self._run_path)

    def _report(self, detectors: Sequence[Detector], time: float, clock: Clock, run_path: str = "") -> None:
        """Bring the episode of one kind in line with what that kind's detectors say now."""
        kind = detectors[0].kind
        found = [(each, each.finding) for each in detectors if each.finding]
        reporter, reported = self._reported.pop(kind, (None, None))
        if found:
            self._reported[kind] = max(found, key=lambda each: each[1].severity == "critical")
        episode = self.findings.open.get(kind)
        if clock and not (episode and episode.kept):
            # The detector was replaced, as when the loss moves to another tag.
            if reporter and reporter not in detectors:
                self.findings.clear(kind, clock(time))
            if found:
                if (finding := self._reported[kind][1]) is not reported:
                    self.findings.update(finding, clock(time), run_path)
            elif reporter or all(each.ready for each in detectors):
                self.findings.clear(kind, clock(time), reporter.resolved if reporter else None)
        if found and (episode := self.findings.open.get(kind)):
            episode.firm = not all(each.tentative for each, _ in found)
