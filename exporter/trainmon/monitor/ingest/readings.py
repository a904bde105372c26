"""Feeds a run's detectors with the host's and the GPUs' readings, and with its own pace."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping

from trainmon.detect.growth import DISK, GPU_MEMORY, HOST_MEMORY, Sample, Subject
from trainmon.detect.slowdown import Speed
from trainmon.detect.waiting import Circumstances, RankPace
from trainmon.model.finding import Localized
from trainmon.model.gpu import GpuReading
from trainmon.model.host import Space, TreeUsage
from trainmon.model.run import is_passing
from trainmon.monitor.run.resources import GpuUsage
from trainmon.monitor.run.run import Run


def ingest_gpu_readings(
    run: Run, readings: Mapping[str, GpuReading], now: float, failed: Iterable[str] = ()
) -> None:
    """`failed` are its GPUs that have no reading."""
    stepping = (
        run.lifecycle.seconds_since_progress <= run.lifecycle.timeout().usual + 2 * run.options.interval
    )
    training = stepping and not run.phase and run.step is not None
    # A job that has died without a word may have left its GPUs to another.
    if not run.pushers or run.resources.tree or any(each.reporting for each in run.pushers):
        _add_up(run.resources.gpu_usage, run.detectors.gpus.now, readings, training=training)
        launched = max(run.lifecycle.relaunches, default=run.lifecycle.began or now)
        run.resources.gpu_usage.note_use({*readings, *failed}, launched, now)
    run.detectors.gpus.add(readings, training=training)
    # The allocator's own figure is better where there is one, since the driver's includes the cache.
    if not any(rank.details.memory for rank in run.ranks.values()):
        spaces = [(each.memory_free_bytes, each.memory_used_bytes) for each in readings.values()]
        if known := [(free, used) for free, used in spaces if free is not None and used is not None]:
            free, used = min(known)
            _add(run, GPU_MEMORY, used, free, now)


def _add_up(
    usage: GpuUsage, before: Mapping[str, GpuReading], readings: Mapping[str, GpuReading], *, training: bool
) -> None:
    for uuid, reading in readings.items():
        then = before[uuid].energy_millijoules if uuid in before else None
        if then is not None and (reading.energy_millijoules or 0) >= then:
            usage.joules = (usage.joules or 0) + ((reading.energy_millijoules or 0) - then) / 1000
        if training and reading.utilization_percent is not None:
            usage.utilization_sum += reading.utilization_percent
            usage.readings += 1


def ingest_allocators(run: Run, now: float) -> None:
    if allocators := [memory for rank in run.ranks.values() if (memory := rank.details.memory)]:
        fullest = min(allocators, key=lambda memory: memory.capacity - memory.peak)
        usage = run.resources.gpu_usage
        usage.pressure = max(usage.pressure, fullest.pressure or 0.0)
        _add(run, GPU_MEMORY, fullest.peak, max(0, fullest.capacity - fullest.peak), now)


def ingest_tree(run: Run, tree: TreeUsage) -> None:
    if tree.memory_bytes is not None:
        _add(run, HOST_MEMORY, tree.memory_bytes, tree.available_bytes, tree.time)


def ingest_disk(run: Run, disk: Space, now: float) -> None:
    _add(run, DISK, disk.size - disk.free, disk.free, now)


def _add(run: Run, subject: Subject, used: float, free: float, now: float) -> None:
    writer = run.primary
    if (
        run.lifecycle.state != "running"
        or run.lifecycle.last_progress is None
        or (writer and writer.step is None)
    ):
        return  # Memory is meant to grow while a job loads.
    time_left = writer.time_left(run.plan) if writer else None
    run.detectors.add_usage(subject, Sample(now, used, run.step), free, time_left)


INFERENCE_FACTOR = 5  # Without timings, a run must have trained for so many times --stall-after.


def judge_pace(run: Run, now: float) -> None:
    writer, lifecycle = run.primary, run.lifecycle
    if writer is None or lifecycle.over or (run.quiet and lifecycle.alertable):
        return
    ranks, plan, gpus = rank_paces(run), run.plan, run.detectors.gpus
    details = run.pushers[0].details if run.pushers else None
    cores = details.setup.get("cores", "") if details else ""
    sharing = Counter(rank.details.host for rank in run.ranks.values())[details.host] if details else 0
    each = max(1, int(cores) // max(1, sharing)) if cores.isdecimal() else None
    circumstances = Circumstances(run.step, writer.time_left(plan), plan.config, each)
    trained = lifecycle.time_spent.seconds.get("training", 0) > INFERENCE_FACTOR * run.options.stall_after
    usual, load = gpus.usual if trained else None, run.resources.load
    run.detectors.add_pace(ranks, (usual.utilization, load) if usual and load else None, circumstances, now)


def rank_paces(run: Run) -> list[RankPace]:
    gpus, found = run.detectors.gpus, []
    logged = next((share for each in run.writers if (share := each.logged_wait.share) is not None), None)
    for number, rank in run.ranks.items():
        if rank.end is None and (shares := rank.recent.shares):
            details = rank.details
            utilization, clock = gpus.training_load(details.gpus[0]) if details.gpus else (None, None)
            found.append(RankPace(number, details.host, *shares, bool(details.memory), utilization, clock))
    if logged is not None and all(each.data_wait is None for each in found):
        usual = gpus.usual
        # Such a framework waits for its loss at each step, so the GPU hides little.
        whole = RankPace(min(run.ranks, default=0), data_wait=logged, utilization=usual and usual.utilization)
        found = [found[0]._replace(data_wait=logged), *found[1:]] if found else [whole]
    return found


MAX_SCRIPTS = 500
REMEMBERED_SECONDS = 30 * 86_400.0
LAST_TRAINED = Localized(
    "This script last trained with {0} {1}, and you now have {2}: `pip install {0}=={3}`.",
    "此脚本上次成功训练时用的是 {0} {1}，而当前是 {2}：`pip install {0}=={3}`。",
)


class Speeds:
    def __init__(self) -> None:
        self.fastest: dict[str, Speed] = {}
        # Each script had this setup when it last made steps.
        self.last_trained: dict[str, dict[str, str]] = {}

    def note_training(self, run: Run) -> None:
        if (rank := run.first_rank) and rank.details.script and rank.writer.step:
            self.last_trained[rank.details.script] = rank.details.setup
            if len(self.last_trained) > MAX_SCRIPTS:
                del self.last_trained[next(iter(self.last_trained))]

    def changed_versions(self, run: Run) -> tuple[Localized, ...]:
        details, failure = run.first_rank and run.first_rank.details, run.lifecycle.failure
        if not (details and failure):
            return ()
        return tuple(
            LAST_TRAINED.format(name, then, now, then.partition("+")[0])
            for name, then in self.last_trained.get(details.script, {}).items()
            if f"-packages/{name}/" in failure.traceback and (now := details.setup.get(name, then)) != then
        )

    def compare(self, run: Run, gpu_names: Iterable[str]) -> None:
        step_seconds, began = run.detectors.slowdown.step_seconds, run.lifecycle.began
        if not (run.pushers and step_seconds and began and (details := run.pushers[0].details).script):
            return
        settings = sorted(
            (name, str(value)) for name, value in run.plan.config.items() if not is_passing(name)
        )
        key = hashlib.sha256(ascii((details.script, details.world, settings)).encode()).hexdigest()[:16]
        setup = {"host": details.host, "GPU": ", ".join(sorted(set(gpu_names))) or "-", **details.setup}
        own, earlier = Speed(run.name, began, step_seconds, setup), self.fastest.get(key)
        is_comparable = earlier and 0 < began - earlier.began < REMEMBERED_SECONDS
        if earlier and is_comparable:
            run.detectors.slower_run.judge(
                own, earlier._replace(run=run.previous or earlier.run) if earlier.run == run.name else earlier
            )
        if (
            earlier is None
            or step_seconds < earlier.step_seconds
            or (not is_comparable and began >= earlier.began)
        ):
            self.fastest.pop(key, None)
            self.fastest[key] = own
            if len(self.fastest) > MAX_SCRIPTS:
                del self.fastest[next(iter(self.fastest))]
