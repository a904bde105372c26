"""64 simulated nodes of 8 GPUs and one run of 512 ranks, under real Prometheus and Alertmanager.

Each node is the exporter's own monitor and web server, in this process, with made-up readings and pushes.
Prometheus also writes to VictoriaMetrics, which is the peer for the dashboards' queries. It takes ten minutes,
at the bundle's own waits, and exits 1 unless the hung rank and the throttled GPU each give one right message.
"""

import asyncio
import contextlib
import logging
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from trainmon.cli.serve import serve
from trainmon.demo.gpus import GIB, SimulatedGpus
from trainmon.model.address import Address
from trainmon.model.gpu import GpuReading
from trainmon.model.push_protocol import Allocator, Entry, Push, RunMetadata
from trainmon.monitor.monitor import GPU, Monitor
from trainmon.monitor.options import Options
from trainmon.settings.options import Settings
from trainmon.sources.poller import SourceHealth
from trainmon.storage.recorder import Retention, recording
from trainmon.web.access import Access
from trainmon.web.api.runs import Api
from trainmon.web.app import create_app
from trainmon.web.server import serving

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import dashboards
from support.bots import Bots
from support.exporter import free_port
from support.stack import Up

NODES, GPUS = 64, 8
HUNG_RANK, THROTTLED_NODE, THROTTLED_GPU = 301, 12, 5
STEP_SECONDS, TRAINING_SECONDS, HUNG_SECONDS = 3, 300, 200
TAGS = ("loss", "lr", "grad_norm", "accuracy", "epoch")
THERMAL = 0x20


class Node:
    def __init__(self, number):
        self.number, self.name, self.started = number, f"node{number:02d}", time.time()
        self.monitor, self.gpus = Monitor(Options(), self.started), SimulatedGpus()
        self.monitor.sources[GPU] = SourceHealth(STEP_SECONDS)
        for card in self.gpus.cards:
            card.gpu, card.memory_bytes = replace(card.gpu, uuid=f"{card.gpu.uuid}-{self.name}"), 60 * GIB

    async def start(self, held, directory):
        with serve.make_context("serve", []) as context:
            options = {
                name: value for name, value in context.params.items() if name in Settings.__dataclass_fields__
            }
        layout, _ = Settings(**options).gpu_layout(self.name)
        self.recorder = await held.enter_async_context(
            recording(self.monitor, directory / self.name, Retention(1, GIB))
        )
        app = create_app(Api(self.monitor, self.name), self.recorder, None, Access(), layout, tuple)
        return await held.enter_async_context(serving(app, Address("127.0.0.1", 0)))

    def advance(self, step, *, hung):
        now = time.time()
        for local, card in enumerate(self.gpus.cards):
            rank = GPUS * self.number + local
            card.activity = "training" if not hung else "idle" if rank == HUNG_RANK else "waiting"
            entries = (
                [] if hung else [Entry(step, now, dict.fromkeys(TAGS, 5 / step**0.3), 8 * step, 8192 * step)]
            )
            push = Push(
                "big", str(rank), self.started, now, rank, step - 1, entries, 100_000, gpus=[card.gpu.uuid]
            )
            memory = Allocator(30 * GIB, 55 * GIB, 58 * GIB, 78 * GIB)
            self.monitor.ingest_push(replace(push, about=RunMetadata({"batch_size": 8}), memory=memory), now)
        (snapshot,) = self.gpus.poll()
        for gpu, reading in snapshot.readings.items():
            hot = (self.number, gpu.index) == (THROTTLED_NODE, THROTTLED_GPU)
            clocks = {"clock_event_reasons": THERMAL * hot, "sm_clock_mhz": 1100 if hot else 1980}
            snapshot.readings[gpu] = GpuReading.of(reading.values | clocks, {})
        self.monitor.sources[GPU].last_read = time.monotonic()
        self.monitor.ingest_gpus(snapshot, time.time())
        self.monitor.tick(STEP_SECONDS, now)
        self.recorder.sweep(now)


async def play(stack, store, directory):
    async with contextlib.AsyncExitStack() as held:
        nodes = [Node(number) for number in range(NODES)]
        addresses = [str(await node.start(held, directory)) for node in nodes]
        (stack.data_dir / "targets/nodes.yml").write_text(f"- targets: {addresses}")
        start = time.time()

        async def run():
            for step in range(1, 10_000):
                for node in nodes:
                    node.advance(step, hung=step * STEP_SECONDS > TRAINING_SECONDS)
                    await asyncio.sleep(0)
                await asyncio.sleep(start + step * STEP_SECONDS - time.time())

        running = asyncio.create_task(run())
        await asyncio.sleep(TRAINING_SECONDS + HUNG_SECONDS)
        await asyncio.to_thread(report, stack, store, addresses[0], dashboards.Span(start, time.time()))
        running.cancel()


def report(stack, store, node, span):
    def one(expression):
        return next(iter(stack.query(expression).values()))

    scraped, recorded = one(f'scrape_samples_scraped{{instance="{node}"}}'), one('count({__name__=~".+"})')
    print(f"{scraped:,.0f} series scraped from a node; {recorded:,.0f} in all with the recording rules")
    rounds = []
    for _ in range(5):
        rounds.append(sum(group["evaluationTime"] for group in stack.api("rules")["groups"]))
        time.sleep(5)
    print(f"All rules take {median(rounds):.2f} s an evaluation")
    prometheus = psutil.Process(stack.listener("prometheus").pid)
    share = sum(prometheus.cpu_times()[:2]) / (time.time() - span.start)
    print(f"Prometheus: {prometheus.memory_info().rss / 2**20:.0f} MiB and {share:.0%} of a core")
    sources = [dashboards.Prometheus(url) for url in (stack.url("prometheus"), store)]
    ranks = dashboards.Query("ranks", "query", {"query": 'count(training_step{run="big"})'})
    print(f"VictoriaMetrics has {sources[1].answer(ranks)[0]['value'][1]} ranks")
    timed = [
        (*(seconds_of(source, query) for source in sources), f"{name}: {query.place}")
        for name in dashboards.NAMES
        for query in dashboards.queries(dashboards.load(name), sources[0], span, run="big")
    ]
    print(f"The slowest of {len(timed)} dashboard queries, over {(span.end - span.start) / 60:.0f} minutes:")
    for ours, peer, place in sorted(timed, reverse=True)[:3]:
        print(f"  {ours:.2f} s, {ours / peer:.1f} times VictoriaMetrics's: {place}")


def seconds_of(source, query):
    start = time.perf_counter()
    source.answer(query)
    return time.perf_counter() - start


def main():
    logging.basicConfig()
    with contextlib.ExitStack() as held:
        scratch, store = Path(held.enter_context(tempfile.TemporaryDirectory())), f"127.0.0.1:{free_port()}"
        flags = [f"-httpListenAddr={store}", f"-storageDataPath={scratch / 'store'}", "-loggerLevel=ERROR"]
        held.callback(held.enter_context(subprocess.Popen(["victoria-metrics", *flags])).terminate)
        bots = held.enter_context(Bots())
        stack = held.enter_context(
            Up(scratch, f"--remote-write-url=http://{store}/api/v1/write", env=bots.env("wecom"))
        )
        stack.wait_until_ready()
        asyncio.run(play(stack, f"http://{store}", scratch))
        messages = list(bots.texts["wecom"])
    print(*messages, sep="\n\n")
    expected = [
        (f"node{THROTTLED_NODE}", f"GPU {THROTTLED_GPU}"),
        (f"node{HUNG_RANK // GPUS}", f"rank {HUNG_RANK}"),
    ]
    right = [all(word in text for word in words) for text, words in zip(messages, expected, strict=False)]
    return int(len(messages) != 2 or not all(right))


if __name__ == "__main__":
    sys.exit(main())
