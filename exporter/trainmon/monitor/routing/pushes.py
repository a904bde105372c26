"""Which run a push belongs to. A client stays with its run, whatever the run comes to be called."""

from dataclasses import replace
from pathlib import PurePosixPath

from trainmon.detect.outcome import Evidence
from trainmon.model.errors import PushError
from trainmon.model.host import ProcessRef
from trainmon.model.push_protocol import Push
from trainmon.model.run import base_name, run_name
from trainmon.monitor.registry import Registry, client_key, new_id
from trainmon.monitor.routing.launches import is_other_job, relation
from trainmon.monitor.run.findings import ANNOUNCED_SECONDS
from trainmon.monitor.run.pushers import Pusher
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.verdict import judge
from trainmon.sources.host.namespace import lineage, pid_space
from trainmon.sources.host.processes import is_running

MAX_OTHER_CLIENTS = 1000


def possible_names(push: Push) -> list[str]:
    """A default name that another output directory has taken gives way to a longer end of the path."""
    parts = PurePosixPath(push.origin).parts[1:]
    return [push.run, *(run_name("/".join(parts[-count:])) for count in range(2, len(parts) + 1))]


class PushRouter:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._options = registry, registry.options

    def known_run(self, push: Push) -> Run | None:
        clients = self._registry.clients
        run = clients.get(client_key(push))
        if run is None:
            run = clients.get(push.client)
            return run if run and push.client in run.retired_clients and push.run in run.name else None
        if run.pusher_of(push):
            return run
        if push.client in run.retired_clients or (push.launcher and _is_fellow_launcher(run, push)):
            return run
        return None

    def run_for(self, push: Push, now: float) -> Run:
        """Raises PushError at a limit."""
        registry = self._registry
        run = self.known_run(push)
        if run and push.launcher and run.pusher_of(push) and _has_other_trainer(run, push):
            self._release_launcher(run, now)
            run = None
        if run is None:
            run = self._admit(push, now)
        elif not (
            push.end or push.trainer_exited or run.lifecycle.over or push.client in run.retired_clients
        ):
            registry.keep_apart(run)  # Its job is still heard from.
        launcher = run.launcher
        if launcher and launcher.details.client == push.client and launcher.details.job not in ("", push.job):
            run = self._follow_next_job(run, push, now)
        registry.clients[client_key(push)] = run
        return run

    def _follow_next_job(self, run: Run, push: Push, now: float) -> Run:
        """One command has begun another training in another directory. The first goes on by its files alone."""
        if run.ranks or run.lifecycle.over:
            return run
        if run.location is None:
            for run_path in [*run.run_paths]:
                self._registry.detach(run, run_path)
            return run
        later = self._registry.succeed(run, _id_of(push), push.started, undecided=False)
        later.launcher, run.launcher, later.user = run.launcher, None, run.user
        later.lifecycle.begin(now)
        run.resources.restart()
        judge(run, now)
        return later

    def _admit(self, push: Push, now: float) -> Run:
        # The trainer's own first push may have come before its launcher's.
        if push.launcher and (run := self._clients_run(push)):
            if run.launcher and not run.launcher.end and run.launcher.details.command == push.command:
                run.launcher = None  # That one goes on with another trainer.
            run.add_pusher(push)
            return run
        launchers = self._launchers_of(push)
        if launchers:  # Only the command's own processes know its id, whoever they run as.
            push = replace(push, user=launchers[0][1].user)
        if launchers and not push.lineage and push.process and push.process.space == pid_space():
            push = replace(
                push, lineage=lineage(push.process.pid, [*map(str, launchers[0][0].details.lineage)])
            )
        wrapped = next((run for _, run in launchers if _is_launchers_client(run, push)), None)
        for launcher, _ in () if wrapped else launchers:  # Their command will then add a launcher for it.
            launcher.other_clients = [*launcher.other_clients, *(push.lineage or [0])][-MAX_OTHER_CLIENTS:]
        run = self._choose_run(push, wrapped, now)
        if wrapped and wrapped is not run:
            self._move_launcher(wrapped, run, now)
        if not push.launcher and len(run.ranks) >= self._options.max_ranks:
            raise PushError(f"{len(run.ranks)} ranks push to this run already, which is the limit")
        run.add_pusher(push)
        return run

    def _clients_run(self, launcher: Push) -> Run | None:
        """Return the run of the newest client that the launcher's trainer has started."""
        ranks = ((rank.details, run) for run in self._registry.runs.values() for rank in run.ranks.values())
        served = [(client.started, run) for client, run in ranks if _serves(launcher, client)]
        return max(served, key=lambda each: each[0])[1] if served else None

    def _launchers_of(self, client: Push) -> list[tuple[Pusher, Run]]:
        """Return the launchers of the command that the client runs under, the newest first."""
        found = [
            (run.launcher, run)
            for run in (self._registry.runs.values() if client.parent else ())
            if run.launcher and run.launcher.details.command == client.parent
        ]
        return sorted(found, key=lambda each: -each[0].details.started)

    def _choose_run(self, push: Push, wrapped: Run | None, now: float) -> Run:
        """`wrapped` is the run of the launcher that the sender runs under."""
        registry, name = self._registry, self._registry.name_for(self._name_for(push), push.user)
        is_wrapped_name = wrapped and name in (wrapped.name, base_name(wrapped.name))
        holder = wrapped if is_wrapped_name else registry.runs.get(name)
        if holder is None:
            return (
                self._rename(wrapped, name, now)
                if wrapped and not wrapped.ranks
                else self._create(name, push)
            )
        # Two jobs of one name may start together, so a late rank may belong to the one that was set aside.
        previous = registry.runs.get(holder.previous or "")
        same_job = (
            previous and push.job and any(each.details.job == push.job for each in previous.ranks.values())
        )
        for run in (holder, previous) if same_job else (holder,):
            if (
                run
                and _joins(run, push, push.started + now - push.sent)
                and not _has_other_launcher(run, wrapped)
            ):
                return run
        if holder.pushers and push.started < min(each.details.started for each in holder.pushers):
            return self._create(registry.free_name(name), push)  # A name always means the newest run.
        is_other = is_other_job(holder, [push], has_begun=False)
        if (found := relation(holder, is_other=is_other, resumed=push.resumed)) != "attempt":
            self._check_room()
            return registry.succeed(holder, _id_of(push), push.started, undecided=found is None)
        holder.retire_ranks()
        # A launcher outlives the attempt only if it has started the new ranks, as an elastic agent does.
        if not push.parent or wrapped not in (None, holder) or _has_left(holder, push):
            holder.retire_launcher()
        holder.relaunch(now)
        return holder

    def _rename(self, wrapped: Run, name: str, now: float) -> Run:
        """The job under a launcher has given its own name."""
        findings = wrapped.lifecycle.findings
        raised = findings.last_raised.items()
        findings.last_raised = {key: time for key, time in raised if now - time < ANNOUNCED_SECONDS}
        self._registry.give_up_name(wrapped, name)
        return wrapped

    def _name_for(self, push: Push) -> str:
        others: list[str] = []
        for name in possible_names(push):
            origin = _origin_of(self._registry.runs[name]) if name in self._registry.runs else None
            if origin and push.origin and origin != push.origin:
                others.append(origin)
            elif origin is not None or not any(each.endswith("/" + name) for each in others):
                return name
        return push.run

    def _create(self, name: str, push: Push) -> Run:
        self._check_room()
        return self._registry.create(_id_of(push), name, push.started)

    def _check_room(self) -> None:
        runs, limit = self._registry.runs, self._options.max_runs
        if len(runs) >= limit and (count := len(self._registry.live())) >= limit:
            raise PushError(f"{count} runs are live already, which is the limit")

    def _move_launcher(self, wrapped: Run, run: Run, now: float) -> None:
        """The job under a launcher has named a run that exists, or has begun its next training."""
        if launcher := wrapped.launcher:
            run.launcher = run.launcher or launcher
            launcher.has_moved |= bool(wrapped.ranks)
            self._registry.clients[launcher.details.client] = run
        if wrapped.ranks or wrapped.lifecycle.attempt > 1:
            self._release_launcher(wrapped, now)
        else:
            wrapped.launcher = None
            self._registry.move_logs(wrapped, run, now)

    def _release_launcher(self, run: Run, now: float) -> None:
        run.launcher = None
        run.resources.restart()
        judge(run, now, None if run.ranks else Evidence(said="ended"))
        self._registry.record(run)  # After a kill, the launcher must not be found in two runs.


def _id_of(push: Push) -> str:
    return new_id(push.client, push.run, push.job)


def _serves(launcher: Push, client: Push) -> bool:
    """Whether the launcher's trainer has started the client. With no lineage, as behind `srun`, only time tells."""
    if client.parent != launcher.command:
        return False
    if client.lineage and launcher.trainer_pid:
        return launcher.trainer_pid in client.lineage
    return not launcher.first_launcher or client.started >= launcher.started


def _has_other_trainer(run: Run, launcher: Push) -> bool:
    """A launcher speaks for a whole script until it knows its trainer, which may not be the one that reports here."""
    own = [rank.details for rank in run.ranks.values() if rank.details.parent == launcher.command]
    return bool(own and launcher.trainer_pid) and all(
        client.lineage and not _serves(launcher, client) for client in own
    )


def _is_launchers_client(run: Run, client: Push) -> bool:
    """Whether the run's launcher is to follow this client. A trainer's evaluator, or its second worker, goes alone."""
    details, rank = run.launcher.details if run.launcher else None, run.ranks.get(client.rank)
    if not (details and _serves(details, client)):
        return False
    if not client.lineage:
        return not details.trainer_exited
    if rank is None:
        has_own_curve = run.is_printed and not (run.ranks or run.earlier_ranks)
        return not has_own_curve or details.trainer_pid in (0, client.lineage[0])
    process = rank.details.process
    return bool(rank.end) or not (process and process.pid != client.lineage[0] and _is_alive(process, rank))


def _is_alive(process: ProcessRef, rank: Pusher) -> bool:
    return process.space == pid_space() and is_running(replace(process, alive_at=rank.details.started))


def _has_left(run: Run, client: Push) -> bool:
    """Whether the run's launcher has ended, or is that of another trainer of the client's script."""
    if (launcher := run.launcher) is None or launcher.end:
        return True
    is_same_command = client.parent == launcher.details.command
    return is_same_command and (launcher.details.trainer_exited or not _is_launchers_client(run, client))


def _joins(run: Run, push: Push, started: float) -> bool:
    """Whether a new client is one more process of the run's current attempt. `started` is on our clock."""
    if push.launcher:
        return _is_fellow_launcher(run, push)
    ended = run.lifecycle.ended
    late = (ended is not None and started > ended) or (run.launcher and _has_left(run, push))
    jobs = {each.details.job for each in run.ranks.values() if each.details.host == push.host} - {""}
    # A launcher's own job would name it as its parent, unless it runs in a container.
    unrelated = run.launcher and push.host and push.host == run.launcher.details.host and not push.parent
    return push.rank not in run.ranks and not (late or unrelated or (push.job and jobs - {push.job}))


def _is_fellow_launcher(run: Run, push: Push) -> bool:
    """Each node or task of one job may have a `trainmon run` of its own. The first speaks for all."""
    first = run.launcher
    if first is None or (first.details.host, first.details.rank) == (push.host, push.rank):
        return False
    return push.started <= first.details.sent or (first.end is None and first.reporting)


def _has_other_launcher(run: Run, wrapped: Run | None) -> bool:
    if not (run.launcher and wrapped and wrapped.launcher) or wrapped is run:
        return False
    return not _is_fellow_launcher(run, wrapped.launcher.details)


def _origin_of(run: Run) -> str:
    origins = (rank.details.origin for rank in (run.earlier_ranks | run.ranks).values())
    return next(filter(None, origins), "")
