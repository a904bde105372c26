"""Which run a push belongs to. A client stays with its run, whatever the run comes to be called."""

from pathlib import PurePosixPath

from trainmon.model.errors import PushError
from trainmon.model.push_protocol import Push
from trainmon.model.run import base_name, run_name
from trainmon.monitor.ingest.push import report_ends
from trainmon.monitor.registry import Registry, client_key
from trainmon.monitor.run.identity import is_fellow_launcher, joins, relation
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.run import Run

ANNOUNCED_SECONDS = 15.0  # By then a finding has been sent, and must not alert again under another name.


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
        if push.client in run.retired_clients or (push.launcher and is_fellow_launcher(run, push)):
            return run
        return None

    def run_for(self, push: Push, now: float) -> Run:
        """Raises PushError at a limit."""
        registry = self._registry
        run = self.known_run(push)
        if run is None:
            run = self._admit(push, now)
        elif not (push.end or run.lifecycle.over or push.client in run.retired_clients):
            registry.keep_apart(run)  # It is still heard from.
        launcher = run.launcher
        if launcher and launcher.details.client == push.client and launcher.details.job not in ("", push.job):
            run = self._follow_next_job(run, push, now)
        registry.clients[client_key(push)] = run
        return run

    def _follow_next_job(self, run: Run, push: Push, now: float) -> Run:
        """One command has begun another training in another directory. The first goes on by its files alone."""
        if run.ranks or run.lifecycle.over:
            return run
        if run.files is None or not run.files.place.source:
            self._registry.claims.release({run})
            return run
        later = self._registry.succeed(run, push.started, undecided=False)
        later.launcher, run.launcher = run.launcher, None
        later.lifecycle.begin(now)
        if run.files.finished:
            run.finish(now)
        return later

    def _admit(self, push: Push, now: float) -> Run:
        registry = self._registry
        run = registry.clients.get(push.client)
        if push.launcher and run and any(rank.details.parent == push.client for rank in run.ranks.values()):
            run.launcher = run.launcher or Pusher(push)  # The job's own first push has overtaken this one.
            return run
        wrapped = registry.clients.get(push.parent)
        if not (wrapped and wrapped.launcher and wrapped.launcher.details.client == push.parent):
            wrapped = None
        run = self._choose_run(push, wrapped, now)
        if wrapped and wrapped is not run:
            self._move_launcher(wrapped, run, now)
        if push.parent:
            registry.clients[push.parent] = run
        if push.launcher:
            run.launcher = run.launcher or Pusher(push)
        else:
            self._add_rank(run, push)
        return run

    def _choose_run(self, push: Push, wrapped: Run | None, now: float) -> Run:
        """`wrapped` is the run of the launcher that the sender runs under."""
        registry, name = self._registry, self._name_for(push)
        holder = (
            wrapped
            if wrapped and name in (wrapped.name, base_name(wrapped.name))
            else registry.runs.get(name)
        )
        if holder is None:
            return self._create(name, push)
        # Two jobs of one name may start together, so a late rank may belong to the one that was set aside.
        previous = registry.runs.get(holder.previous or "")
        same_job = (
            previous and push.job and any(each.details.job == push.job for each in previous.ranks.values())
        )
        for run in (holder, previous) if same_job else (holder,):
            if (
                run
                and joins(run, push, push.started + now - push.sent)
                and not _has_rival_launcher(run, wrapped)
            ):
                return run
        if holder.pushers and push.started < min(each.details.started for each in holder.pushers):
            return self._create(registry.free_name(name), push)  # A name always means the newest run.
        if relation(holder) != "attempt":
            self._check_room()
            return registry.succeed(holder, push.started, undecided=relation(holder) is None)
        holder.retire_ranks()
        # A launcher outlives the attempt only if it has started the new ranks, as an elastic agent does.
        if not push.parent or wrapped not in (None, holder) or (holder.launcher and holder.launcher.end):
            holder.retire_launcher()
        holder.relaunch(now)
        return holder

    def _name_for(self, push: Push) -> str:
        rivals: list[str] = []
        for name in possible_names(push):
            origin = _origin_of(self._registry.runs[name]) if name in self._registry.runs else None
            if origin and push.origin and origin != push.origin:
                rivals.append(origin)
            elif origin is not None or not any(each.endswith("/" + name) for each in rivals):
                return name
        return push.run

    def _create(self, name: str, push: Push) -> Run:
        self._check_room()
        run = self._registry.get_or_create(name)
        run.files_since = push.started
        return run

    def _check_room(self) -> None:
        runs, limit = self._registry.runs, self._options.max_runs
        if len(runs) >= limit and (count := len(self._registry.live())) >= limit:
            raise PushError(f"{count} runs are live already, which is the limit")

    def _add_rank(self, run: Run, push: Push) -> None:
        if len(run.ranks) >= self._options.max_ranks:
            raise PushError(f"{len(run.ranks)} ranks push to this run already, which is the limit")
        if not run.ranks:
            run.lifecycle.timeout().relaunch()  # What it printed or wrote before says nothing of its steps.
        run.lifecycle.set_silence(0.0)
        rank = run.ranks[push.rank] = Rank(push, self._options)
        if earlier := run.earlier_ranks.pop(push.rank, None):
            rank.writer.continue_from(earlier.writer)

    def _move_launcher(self, wrapped: Run, run: Run, now: float) -> None:
        """The job under a launcher has given its own name, or has begun its next training."""
        registry = self._registry
        run.launcher, wrapped.launcher = run.launcher or wrapped.launcher, None
        if wrapped.ranks:
            report_ends(wrapped, now)
            registry.record(wrapped)  # After a kill, the launcher must not be found in two runs.
            return
        previous = registry.runs.get(wrapped.previous or "")  # It gets its name back.
        if wrapped.lifecycle.attempt > 1:  # An earlier attempt died before it could give the name.
            raised = wrapped.lifecycle.findings.last_raised
            for key in [key for key, time in raised.items() if now - time > ANNOUNCED_SECONDS]:
                del raised[key]
            wrapped.previous, wrapped.undecided = run.previous, run.undecided
            run.continue_from(wrapped, relaunched=True)
        elif wrapped.files and wrapped.files.place.source:
            run.adopt_files(wrapped)
        registry.absorb(wrapped, run)
        if previous:
            registry.keep_apart(previous)
            registry.rename(previous, wrapped.name)


def _has_rival_launcher(run: Run, wrapped: Run | None) -> bool:
    if not (run.launcher and wrapped and wrapped.launcher) or wrapped is run:
        return False
    return not is_fellow_launcher(run, wrapped.launcher.details)


def _origin_of(run: Run) -> str:
    origins = (rank.details.origin for rank in (run.earlier_ranks | run.ranks).values())
    return next(filter(None, origins), "")
