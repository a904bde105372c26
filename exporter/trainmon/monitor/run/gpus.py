"""Joins a run to the host's GPUs: which are its own, who shares them, and whether one of them has failed it."""

from collections.abc import Collection
from dataclasses import replace

from trainmon.detect.console.out_of_memory import is_crowded
from trainmon.detect.gpu_faults import finds_no_device, is_cuda_error, may_be_the_card, with_gpu_facts
from trainmon.detect.gpu_unused import Use, given_by, is_given
from trainmon.model.gpu import CardFault, Gpu, GpuReading, GpuRoom, GpuSnapshot, Holder
from trainmon.monitor.cards import SURVIVED_SECONDS, Cards
from trainmon.monitor.run.run import Run
from trainmon.sources.host.namespace import pid_space

LATE_SECONDS = 120.0  # A driver that blocks delivers its XIDs late: an H100's came after 44 s.
CONTAINED_SECONDS = 10.0  # A contained error ends its one job at once.
NEIGHBOUR_BYTES = 2**28  # A desktop's processes hold less.
SPACE = pid_space()


def own_holders(run: Run, holders: Collection[Holder]) -> list[Holder]:
    resources, told = run.resources, (each.details.process for each in run.pushers)
    roots = {ref.pid for ref in resources.processes} | {ref.pid for ref in told if ref and ref.space == SPACE}
    tree = resources.tree.pids if resources.tree else ()
    return [each for each in holders if each.pid in tree or not roots.isdisjoint((each.pid, *each.ancestors))]


def held_gpus(run: Run, gpus: GpuSnapshot) -> list[str]:
    return [uuid for uuid, holders in gpus.holders.items() if holders and own_holders(run, holders)]


def gpus_of(run: Run, gpus: GpuSnapshot | None) -> list[tuple[int | None, str]]:
    """Return ranks and UUIDs: as the client names them, or else where the run's processes hold memory."""
    if not run.lifecycle.over and run.detectors.unused.finding and not run.gpu_usage.held:
        return []
    if named := {(number, uuid) for number, rank in run.ranks.items() for uuid in rank.details.gpus}:
        return [*sorted(named)]
    if gpus is None:
        return []
    if held := held_gpus(run, gpus):
        return [(None, uuid) for uuid in held]
    # What follows is for a container, where the driver does not say whose the memory is.
    tree, holders = run.resources.tree, gpus.holders
    if any(each.pid for found in holders.values() for each in found) or (tree and tree.uses_gpu is False):
        return []
    if run.launcher and run.launcher.details.gpus:
        return [(None, uuid) for uuid in run.launcher.details.gpus]
    only = [gpu.uuid for gpu in gpus.readings] if tree and len(gpus.readings) == 1 else []
    # A driver that lists no process may only be unable to, as it is in many containers.
    return [(None, uuid) for uuid in only if tree and (tree.uses_gpu or holders.get(uuid, True))]


def own_reading(run: Run, reading: GpuReading, holders: Collection[Holder]) -> GpuReading:
    """A neighbour's work must not pass for the run's."""
    own = own_holders(run, holders)
    loads = [each.utilization for each in own if each.utilization]
    if not loads or len(own) == len(holders):
        return reading
    busy, memory = (min(100, sum(each)) for each in zip(*loads, strict=True))
    return replace(reading, utilization_percent=busy, memory_utilization_percent=memory)


def contested_gpus(run: Run, gpus: GpuSnapshot) -> list[str]:
    """Return the cards on which only each process's own load can tell whether the run hangs."""
    shared = {uuid: found for uuid, found in gpus.holders.items() if len(found) > 1} if run.quiet else {}
    return [uuid for uuid, found in shared.items() if 0 < len(own_holders(run, found)) < len(found)]


def judge_use(run: Run, gpus: GpuSnapshot, cards: Cards, now: float) -> None:
    """A bar without a loss may count anything, such as files, so it is no training yet."""
    resources, detectors = run.resources, run.detectors
    held = run.gpu_usage.held
    held.update(
        held_gpus(run, gpus), *(rank.details.gpus for rank in run.ranks.values() if rank.details.memory)
    )
    if run.step is None or not (run.origin or run.ranks) or run.training_over or not gpus.expected:
        return
    resources.wants_setup = resources.setup is None
    if (setup := resources.setup) is None:
        return
    told = [each.details.setup for each in run.pushers]
    if run.ranks or not setup.command:  # A client has seen what the script itself has set.
        visible = _visible(run)
        setup = setup._replace(visible=setup.visible if visible is None else visible)
    if any(each.get("torch", "").endswith("+cpu") for each in told):
        setup = setup._replace(has_cpu_build=True)
    launched = max(run.lifecycle.relaunches, default=0)
    had_gpus = any(each.end < launched for each in run.gpu_usage.spans)

    def output() -> str:
        return b"\n".join(each.data for each in run.consoles.values()).decode(errors="replace")

    use = Use(held, setup, run.plan.config, output, had_gpus, cards.standing_faults)
    detectors.add_use(use, gpus, run.step, now)


def note_room(run: Run, gpus: GpuSnapshot) -> None:
    """After an out-of-memory error the job's memory is free again, so each reading is kept until the next."""
    held = held_gpus(run, gpus)
    rooms = filter(None, (_room(run, gpu, gpus) for gpu in gpus.readings if gpu.uuid in held))
    run.gpu_usage.room = min(rooms, key=lambda each: each.free or 0, default=run.gpu_usage.room)


def _room(run: Run, gpu: Gpu, gpus: GpuSnapshot) -> GpuRoom | None:
    reading, holders = gpus.readings[gpu], gpus.holders.get(gpu.uuid, ())
    if reading.memory_free_bytes is None or reading.memory_used_bytes is None:
        return None
    own = own_holders(run, holders)
    # With no PID, or with none of the run's known, a holder may be the job itself.
    others = (
        each
        for each in holders
        if each.pid and each not in own and (own or run.resources.processes or run.pushers)
    )
    neighbours = tuple(
        replace(each, ancestors=()) for each in others if (each.memory_bytes or 0) >= NEIGHBOUR_BYTES
    )
    total = reading.memory_free_bytes + reading.memory_used_bytes
    return GpuRoom(gpu.index, total, reading.memory_free_bytes if own else None, neighbours)


def tie_to_cards(run: Run, gpus: GpuSnapshot, cards: Cards, now: float) -> None:
    """Note the GPU fault that has hit the run, and add it or a lack of free memory to the run's failure."""
    usage, failure = run.gpu_usage, run.lifecycle.failure
    fault = _fault_of(run, gpus, cards, now)
    usage.fault = fault or (usage.fault if failure else None)
    if failure is None:
        return
    if failure.cause == "cuda_oom" and _is_here(run) and not run.resources.has_room_at_end:
        run.resources.has_room_at_end = True
        if usage.room is None or (is_crowded(failure.evidence) and not usage.room.neighbours):
            usage.room = _room_at_end(run, gpus, failure.evidence) or usage.room
    if (explained := with_gpu_facts(failure, usage.fault, usage.room)) != failure:
        run.fail(explained, now)


def is_hit_by(run: Run, fault: CardFault) -> bool:
    """A run that has finished meanwhile, or has failed of a cause of its own, is not hit."""
    failure = run.lifecycle.failure
    own = failure.fault if failure else None if run.lifecycle.over else run.gpu_usage.fault
    return own is not None and (own.uuid, own.since) == (fault.uuid, fault.since)


def _room_at_end(run: Run, gpus: GpuSnapshot, evidence: str) -> GpuRoom | None:
    """A job may die before any poll has seen it. PyTorch's error then names the PIDs of its neighbours."""
    own = _given_gpus(run) or _used_gpus(run, 0)
    cards = [gpu for gpu in gpus.readings if gpu.uuid in own or len(gpus.readings) == 1]
    named = (
        gpu
        for gpu in gpus.readings
        for each in gpus.holders.get(gpu.uuid, ())
        if f"Process {each.pid} " in evidence
    )
    gpu = next(named, cards[0] if len(cards) == 1 else None)
    return _room(run, gpu, gpus) if gpu else None


def awaits_driver(run: Run, answered: float, now: float) -> bool:
    """Whether a card may have caused its crash, while the driver has not answered since."""
    failure, ended = run.lifecycle.failure, run.lifecycle.ended or now
    is_doubtful = failure and not failure.fault and may_be_the_card(failure) and _used_gpus(run, 0)
    return bool(is_doubtful) and answered < ended and now < ended + LATE_SECONDS


def _fault_of(run: Run, gpus: GpuSnapshot, cards: Cards, now: float) -> CardFault | None:
    lifecycle, failure = run.lifecycle, run.lifecycle.failure
    worked = max(lifecycle.last_progress or lifecycle.began or now, *lifecycle.relaunches[-1:], 0)
    standing, ended = cards.standing_faults, lifecycle.ended or now
    for fault in sorted(cards.faults.values(), key=lambda each: -each.last):
        has_trained = (lifecycle.last_progress or 0) > fault.last + SURVIVED_SECONDS
        stands = fault.state == "down" or (fault in standing and not has_trained)
        coincides = fault.last >= worked - SURVIVED_SECONDS
        if fault.needs == "nothing":
            coincides = (
                bool(failure) and worked - CONTAINED_SECONDS <= fault.last <= ended + CONTAINED_SECONDS
            )
        if fault.since > ended + LATE_SECONDS or not (stands or coincides):
            continue
        if used := _used_gpus(run, min(fault.since, ended) - LATE_SECONDS):
            if fault.uuid in used:
                return fault
        # It never got onto a card, or not for long enough to be seen there.
        elif failure and _is_here(run) and is_cuda_error(failure):
            visible, is_only = _visible(run), len(cards.faults) >= len(gpus.readings) + len(gpus.lost)
            if visible is None and (is_only or (stands and finds_no_device(failure))):
                return fault
            given = _given_gpus(run) or given_by(visible or "")
            if given and (is_only or is_given(fault.gpu, fault.uuid, given)):
                return fault
    return None


def _visible(run: Run) -> str | None:
    told = (each.details.setup.get("CUDA_VISIBLE_DEVICES") for each in run.pushers)
    return next((each for each in told if each is not None), None)


def _used_gpus(run: Run, since: float) -> set[str]:
    since = max(since, *run.lifecycle.relaunches[-1:], 0)
    return {each.uuid for each in run.gpu_usage.spans if each.end >= since}


def _given_gpus(run: Run) -> set[str]:
    return {uuid for each in run.pushers for uuid in each.details.gpus}


def _is_here(run: Run) -> bool:
    """A container has a PID namespace of its own, and the host's boot. A shared directory may hold any host's logs."""
    boots = {each.details.process.space.partition("/")[0] for each in run.pushers if each.details.process}
    return SPACE.partition("/")[0] in boots or bool(run.resources.processes)
