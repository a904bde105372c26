"""A run's logged points as the series that scraping would have given."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from trainmon.model.logs import LogChunk
from trainmon.model.metrics import SCALAR
from trainmon.monitor.options import Options
from trainmon.monitor.run.log import Log
from trainmon.monitor.run.scalars import Scalars
from trainmon.monitor.run.writer import AS_LOGGED, WriterMetrics
from trainmon.sources.prometheus_api import TimeSeries

MAX_SHIFT_MS = 1000


class PastSeries:
    """States and findings are left out, so nothing that is loaded can raise an alert."""

    def __init__(
        self, whole: Log, options: Options, labels: Mapping[str, str], span: tuple[float, float]
    ) -> None:
        """`whole` has read the run to its end, and so knows what each tag turned out to mean."""
        self.counts: Counter[str] = Counter()
        self._log = Log(whole.location, whole.source, WriterMetrics(Scalars(options)))
        self._roles = {whole.writer.scalars.tag_of(role): role for role in AS_LOGGED}
        self._step_tag = whole.step_tag
        self._exported = whole.writer.scalars.exported().keys()
        self._labels = labels
        self._span = span
        self._last_ms: dict[str, int] = {}

    def of(self, chunk: LogChunk) -> Iterator[TimeSeries]:
        if (chunk.location.run_path, chunk.content.source) != (self._log.run_path, self._log.source):
            return
        for tag, series in self._log.add(chunk, owner_gone=True).batch.items():
            if chunk.content.clock == "file":
                self.counts["untimed"] += len(series)
                continue
            stamps = self._stamps(tag, series.times)
            columns: list[tuple[dict[str, str], Sequence[float]]] = []
            if tag in self._exported:
                columns.append(({"__name__": SCALAR.name, "tag": tag}, series.values))
            if tag in self._roles:
                columns.append(({"__name__": f"training_{self._roles[tag]}"}, series.values))
            if tag == self._step_tag:
                columns.append(({"__name__": "training_step"}, series.steps))
            for labels, values in columns if stamps else ():
                yield {**self._labels, **labels}, [(stamp, values[index]) for index, stamp in stamps]

    def _stamps(self, tag: str, times: Sequence[float]) -> list[tuple[int, int]]:
        """Prometheus takes one sample a millisecond, so a crowded point moves to the next free one."""
        oldest, newest = self._span
        last = self._last_ms.get(tag, 0)
        stamps = []
        for index, time in enumerate(times):
            if time < oldest:
                self.counts["too_old"] += 1
            elif time > newest:
                self.counts["later"] += 1
            elif last - time * 1000 > MAX_SHIFT_MS:
                self.counts["untimed"] += 1
            else:
                last = max(last + 1, int(time * 1000))
                stamps.append((index, last))
        self._last_ms[tag] = last
        self.counts["sent"] += len(stamps)
        return stamps
