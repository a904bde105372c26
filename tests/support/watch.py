"""The log source and the monitor in this process, polled by hand."""

import time

from trainmon.model.logs import LogChunk
from trainmon.model.run_status import NO_NOTES
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.options import Options
from trainmon.sources.logs.directory import watch_directories
from trainmon.web.api.run_json import details_json, run_json
from trainmon.web.metrics.run_samples import run_samples


class Watch:
    def __init__(self, *roots, host_path=None, **options):
        self.monitor = Monitor(Options(**options), time.time() - 1)
        self.sources = watch_directories(roots, host_path)
        self.poll()

    def poll(self):
        """Returns the chunks that were read."""
        chunks = []
        for source in self.sources:
            for update in source.poll():
                self.monitor.ingest_logs(update, time.time())
                chunks += [update] if isinstance(update, LogChunk) else []
        return chunks

    def wait(self, seconds):
        self.monitor.tick(seconds, time.time())

    @property
    def runs(self):
        return {run.name: run_json(run) for run in self.monitor.views()}

    @property
    def run(self):
        (run,) = self.runs.values()
        return run

    @property
    def details(self):
        """What the page shows of the one run."""
        (view,) = self.monitor.views()
        return details_json(view, NO_NOTES)

    def samples(self, now=None):
        """Also returns how many the cap has cut."""
        runs = (
            run for old in (False, True) for run in self.monitor.exported_runs(now or time.time(), old=old)
        )
        return run_samples(runs, self.monitor.options.max_series)

    def series(self, name, now=None):
        return {
            tuple(each.labels.values()): each.value
            for each in self.samples(now)[0]
            if each.metric.name == name
        }
