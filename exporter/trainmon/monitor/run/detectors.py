"""A run's detectors, fed from its points and readings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from trainmon.detect.curves.curves import FOLLOWED, Curves
from trainmon.detect.gpu_signs import GpuSigns
from trainmon.detect.growth import DISK, GPU_MEMORY, HOST_MEMORY, Growth, Sample, Subject
from trainmon.detect.slowdown import Slowdown
from trainmon.model.finding import Change, Cleared
from trainmon.model.media import Media
from trainmon.model.point import Series
from trainmon.monitor.run.scalars import Scalars

Timed = Iterator[tuple[Change, float]]  # with the writer's time of the point that showed it


class Detectors:
    def __init__(self, min_timeout: float) -> None:
        self.curves = Curves()
        self._min_timeout = min_timeout
        self._loss_tag: str | None = None
        self.restart()

    def restart(self) -> None:
        self.curves.restart()
        self.gpus = GpuSigns()
        self.slowdown = Slowdown(self._min_timeout)
        self._growth = {
            subject: Growth(subject, self._min_timeout) for subject in (HOST_MEMORY, GPU_MEMORY, DISK)
        }

    def points(self, scalars: Scalars, batch: Mapping[str, Series]) -> Timed:
        if scalars.tag_of("loss") != self._loss_tag:
            if self._loss_tag is not None:
                self.curves.restart()
            self._loss_tag = scalars.tag_of("loss")
        self.curves.note_tags(batch)
        tags = {role: scalars.tag_of(role) for role in FOLLOWED}
        yield from self.curves.add({role: batch[tag] for role, tag in tags.items() if tag and tag in batch})
        if self._loss_tag is None:
            yield from self.other_losses(scalars, batch)

    def other_losses(self, scalars: Scalars, batch: Mapping[str, Series], rank: int | None = None) -> Timed:
        """Another rank's loss, or losses of which none is the run's: only NaN is judged in them."""
        for tag in batch.keys() & scalars.contenders("loss"):
            yield from self.curves.add_other_loss(batch[tag], rank)

    def histograms(self, items: Iterable[Media]) -> Timed:
        for item in items:
            if item.spread:
                yield from (
                    (each, item.time) for each in self.curves.add_histogram(item.tag, item.step, item.spread)
                )

    def steps(self, steps: Sequence[int], times: Sequence[float]) -> Timed:
        stride = self.slowdown.stride(times)
        for step, time in zip(steps[::stride], times[::stride], strict=True):
            for change in self.slowdown.add(step, time):
                yield change, time

    def usage(
        self, subject: Subject, sample: Sample, free: float, run_left: float | None
    ) -> Iterator[Change]:
        for change in self._growth[subject].add(sample, free, run_left):
            # Host and GPU memory share a kind, which clears when both have.
            same_kind = (growth for other, growth in self._growth.items() if other.kind == subject.kind)
            if not (isinstance(change, Cleared) and any(growth.open for growth in same_kind)):
                yield change
