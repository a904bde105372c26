"""What tells a job at work from a hung one. The GPU figures are made up, in the shape of public reports."""

import random
import threading
import time
from itertools import pairwise

import pytest

from support.cluster import START, Job
from support.exporter import wait_for
from trainmon.client.stack_location import StackWatch
from trainmon.detect.repeats import Repeats
from trainmon.model.gpu import Gpu, GpuReading, GpuSnapshot, Holder
from trainmon.model.host import Activity, TreeUsage
from trainmon.model.push_protocol import Entry, Push


def load(utilization, watts, memory=None):
    return {"utilization_percent": utilization, "power_watts": watts, "memory_utilization_percent": memory}


def silent_for(seconds, usual, now):
    job = Job(ranks=len(now))
    job.gpus = dict.fromkeys(range(len(now)), usual)
    job.train(120)
    job.gpus = dict(enumerate(now))
    job.wait(seconds)
    return job


@pytest.mark.parametrize(
    ("usual", "now"),
    [
        (load(98, 600), [load(55, 200)] * 4),
        (load(98, 650), [load(98, 400)]),
        (load(98, 650, 50), [load(98, 400, 70)] * 4),
        (load(98, 650, 50), [load(96, 600, 45), *[load(100, 130, 0)] * 3]),
    ],
    ids=["generating", "one GPU at less power", "decoding", "one rank evaluates"],
)
def test_gpus_at_work_raise_nothing(usual, now):
    assert silent_for(20 * 60, usual, now).findings == []


@pytest.mark.parametrize(
    ("usual", "now", "words"),
    [
        (load(100, 200), [load(100, 152)] * 4, "collective: the GPUs read 100% but draw 152 W, from 200 W"),
        (load(100, 150, 30), [load(100, 140, 1)] * 4, "collective: the GPUs read 100% but move no memory"),
        (load(98, 650, 50), [load(100, 120, 0)], "A kernel does not return"),
    ],
)
def test_a_hang_alerts_in_two_minutes_in_a_low_power_job_too(usual, now, words):
    assert words in silent_for(130, usual, now).finding("stall")["message"]


def test_a_rank_with_a_busy_gpu_is_not_blamed_for_its_line():
    job = Job(ranks=4)
    job.gpus = dict.fromkeys(range(4), load(98, 600))
    job.train(20)
    job.gpus = dict.fromkeys(range(4), load(100, 130))
    for rank, details in enumerate(job.details):
        details.update(where="train.py:9 in main", waiting=rank != 1)
    job.wait(130)
    assert "No rank stands out" in job.finding("stall")["message"]


def test_early_steps_may_take_as_long_as_the_first():
    job = Job()
    for seconds in (300, 1, 1, 1, 310):
        job.train(1, seconds)
    assert job.findings == []


def test_a_slow_start_does_not_slow_a_later_alert():
    job = Job()
    job.train(1, 600)
    job.train(110)
    job.wait(125)
    assert job.state == "stalled"


class Wrapped(Job):
    def launch(self):
        self.printed = 0
        self.launcher()
        self.details[0]["parent"] = "launcher"
        super().launch()

    def launcher(self, prints=False, **fields):
        entries = [Entry(None, self.now)] if prints else []
        push = Push("job", "launcher", START, self.now, 0, self.printed, entries, launcher=True, **fields)
        self.printed += prints
        return self.monitor.ingest_push(push, self.now)[0]

    def stuck_after(self, seconds, **fields):
        for _ in range(seconds // 3):
            self.wait(3)
            answer = self.launcher(**fields)
        return answer.stuck


def test_a_resume_may_skip_batches_for_an_hour_and_then_alerts_as_soon_as_ever():
    job = Wrapped()
    job.details[0]["resumed"], job.step = True, 200_000
    job.push([Entry(job.step, job.now)])
    job.stuck_after(3600, prints=True)
    job.train(110)
    assert job.findings == []
    job.stuck_after(126)
    assert job.state == "stalled"


def test_giving_up_takes_five_times_as_long_as_the_alert():
    job = Wrapped()
    job.train(20)
    assert 0 < job.stuck_after(590) < 1 < job.stuck_after(15)


@pytest.mark.parametrize(
    "sign",
    [{"prints": True}, {"working": True}, {"activity": Activity(0, 1.0)}, {"activity": Activity(8e6, 0)}],
    ids=["prints", "waits for its reader", "computes", "reads"],
)
def test_a_job_that_visibly_works_is_never_given_up(sign):
    job = Wrapped()
    job.train(20)
    assert (job.stuck_after(2 * 3600, **sign), job.state) == (0, "stalled")


def test_cores_that_spin_on_a_collective_are_no_work():
    job = Wrapped(ranks=1)
    job.gpus = {0: load(98, 600, 50)}
    job.train(20)
    job.gpus = {0: load(100, 130, 0)}
    assert job.stuck_after(700, activity=Activity(0, 1.0)) > 1


def test_a_stack_that_moves_or_compiles_is_work():
    def looks(text, file="train.py"):
        gate = threading.Lock()
        gate.acquire()
        arrived = []

        def wait():
            arrived.append(True)
            gate.acquire()

        thread = threading.Thread(target=exec, args=(compile(text, file, "exec"), {"wait": wait}))
        thread.start()
        watch, found = StackWatch(thread.ident), []
        for _ in range(4):
            wait_for(lambda: len(arrived) > len(found))
            time.sleep(0.02)
            found.append(watch.look()["working"])
            gate.release()
        thread.join()
        return found[-1]

    assert looks("wait()\n" * 4)
    assert not looks("for _ in range(4): wait()")
    assert looks("for _ in range(4): wait()", "torch/_inductor/compile_fx.py")


NOTICES = [
    "(autoscaler +{n}s) Error: No available node types can fulfill resource request {{'GPU': 8.0}}.\n",
    "INFO 05-{n:02} 10:{n:02}:11 [shm_broadcast.py:456] No available shared memory block found in 60 seconds.\n",
    "[W1231 10:{n:02}:00.123456 socket.cpp:697] The client socket cannot be initialized to connect\n",
    "2026-12-31 10:00:{n:02},123 Connection refused, retry {n}/1000\n",
    "\r 12%|#  | 12/100 [00:{n:02}<01:00, {n}.0it/s]",
    "waiting for rank 3 ({n} seconds elapsed)\nstill there\n",
]
WORK = [
    "Tokenizing shard {n} of 100\n",
    "\rMap: {n}%|#  | {n}00/10000 [00:01<01:00, 20 examples/s]",
    "step {n} took 0.5s\n",
    "loss 1.{n}\n",
    ".",
]


@pytest.mark.parametrize("line", NOTICES + WORK)
def test_a_repeated_notice_is_no_news_and_a_count_is(line):
    repeats = Repeats()
    news = [repeats.is_news(line.format(n=n).encode()) for n in range(1, 30)]
    assert set(news[3:]) == {line in WORK}


@pytest.mark.parametrize("seed", range(20))
def test_a_notice_is_no_news_however_it_is_cut(seed):
    rng, repeats = random.Random(seed), Repeats()
    text = "".join(NOTICES[0].format(n=n) for n in range(50)).encode()
    cuts = [0, *sorted(rng.sample(range(400, len(text), 10), 40)), len(text)]
    news = [repeats.is_news(text[start:end]) for start, end in pairwise(cuts)]
    assert news[0] and not any(news[1:-1])


@pytest.mark.parametrize(
    ("count", "holders", "uses_gpu", "named", "tied"),
    [
        (1, (Holder(None, None, 9),), None, [], ["GPU-0"]),
        (1, (), True, [], ["GPU-0"]),
        (1, (Holder(None, None, 9),), False, [], []),
        (1, (), None, [], []),
        (1, (Holder(7, "other", 9),), None, [], []),
        (2, (Holder(None, None, 9),), True, [], []),
        (2, (Holder(None, None, 9),), True, ["GPU-1"], ["GPU-1"]),
    ],
)
def test_in_a_container_a_run_is_tied_to_the_only_gpu_that_it_can_use(count, holders, uses_gpu, named, tied):
    job = Wrapped()
    job.details[0]["gpus"] = []
    job.launcher(gpus=named)
    job.wait(1)
    job.host("running", trees={"job": TreeUsage(job.now, frozenset({100}), 1, 1, 1, 1, uses_gpu)})
    gpus = [Gpu(index, f"GPU-{index}", None, None) for index in range(count)]
    job.monitor.fresh = lambda source: True
    job.monitor.ingest_gpus(GpuSnapshot("", dict.fromkeys(gpus, GpuReading()), {"GPU-0": holders}), job.now)
    assert [uuid for _, uuid in job.monitor.gpus_of("job")] == tied
