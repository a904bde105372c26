"""What a chat would get from an exporter in this process."""

import time

from support.cluster import START
from trainmon.model.gpu import Gpu, GpuReading, GpuSnapshot
from trainmon.model.gpu_layout import Devices
from trainmon.monitor.monitor import GPU
from trainmon.notify.alert import Deduplicator
from trainmon.notify.conditions import GpuAlerts
from trainmon.notify.direct import Announcer, DirectNotifier
from trainmon.notify.message import Links
from trainmon.notify.text import whole_text
from trainmon.sources.poller import SourceHealth


class Chat:
    def __init__(self, job, since=START, before=(), language="en"):
        self.job, self.texts, self.times = job, [], []
        gpus = GpuAlerts(job.monitor, Devices.parse("f"), "box", before)
        self.announced = Deduplicator(before, since)
        self.notifier = DirectNotifier(job.monitor, gpus, "box", Announcer(self.announced, language))

    def look(self, **options):
        for message in self.notifier.due(
            Links(None), self.job.now, self.job.now - self.job.jumped, **options
        ):
            self.texts.append(whole_text(message, 8000))
            self.times.append(self.job.now)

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
