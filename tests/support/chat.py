"""What a chat would get from an exporter in this process."""

import time

from support.cluster import START
from trainmon.model.gpu import Gpu, GpuReading, GpuSnapshot
from trainmon.model.gpu_layout import Devices
from trainmon.monitor.monitor import GPU
from trainmon.notify.conditions import GpuAlerts
from trainmon.notify.direct import DirectFeed
from trainmon.notify.message import Links
from trainmon.notify.notifier import Notifier
from trainmon.notify.text import whole_text
from trainmon.sources.poller import SourceHealth


class Chat:
    def __init__(self, job, since=START, before=(), language="en"):
        self.job, self.language, self.messages, self.times = job, language, [], []
        notifier = Notifier([], language, Links(None))
        notifier.send = self._take
        self.announced = notifier.announced
        self.announced.note(before)
        self.announced.since = since
        self.feed = DirectFeed(
            job.monitor, notifier, GpuAlerts(job.monitor, Devices.parse("f"), "box", before), "box"
        )

    def _take(self, message, _covered):
        self.messages.append(message)
        self.times.append(self.job.now)

    @property
    def texts(self):
        return [whole_text(message, 8000) for message in self.messages]

    def look(self, last_chance=False):
        self.feed.feed(self.job.now, self.job.now - self.job.jumped, bool if last_chance else None)

    def during(self, seconds, train=False):
        for _ in range(0, seconds, 2):
            self.job.train(1, seconds=2) if train else self.job.wait(2)
            self.look()

    @property
    def titles(self):
        return [text.split("\n")[0].removeprefix("[trainmon] ") for text in self.texts]

    def gpu(self, temperature=50, used=10):
        reading = GpuReading(
            temperature_celsius=temperature, memory_used_bytes=used, memory_free_bytes=100 - used
        )
        self.job.monitor.sources[GPU] = SourceHealth(1000, time.monotonic())
        self.job.monitor.ingest_gpus(GpuSnapshot("", {Gpu(0, "GPU-0", None, None): reading}), self.job.now)
