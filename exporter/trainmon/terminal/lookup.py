"""Finds runs for `status` and `wait`: at the exporter, at each `trainmon run` that watches alone, or on disk."""

import os
import sqlite3
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from trainmon.client.outcomes import read_outcomes
from trainmon.model.errors import PushError, SourceError
from trainmon.model.logs import RunFiles
from trainmon.model.ranking import recent
from trainmon.model.run import OUTCOMES, base_name
from trainmon.model.run_status import RECENT_RUNS, RunStatus, Status
from trainmon.model.secrets import mask
from trainmon.monitor.monitor import GPU, Monitor
from trainmon.monitor.options import Options
from trainmon.monitor.registry import Archived
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.view import RunView
from trainmon.sources.gpu.source import GpuSource
from trainmon.sources.host.users import are_different, user_name
from trainmon.sources.login import DIRECT
from trainmon.sources.poller import SourceHealth
from trainmon.sources.push import parse_push
from trainmon.storage import lone_runs, reads
from trainmon.storage.database import FILE_NAME, is_readable, open_for_reading
from trainmon.storage.records import build_run
from trainmon.web.api.overview_json import gpus_json

TIMEOUT = 10.0
Answer = TypeVar("Answer")


class Lookup:
    def __init__(self, url: str, token: str | None, data_dir: Path) -> None:
        self._url, self._data_dir = url, data_dir
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def find(self, name: str | None) -> tuple[list[RunStatus], Status | None]:
        """Return the runs with the live ones first, and the exporter's answer if there was one."""
        answer = self._ask(self._url, name)
        runs = [*(answer.runs if answer else ()), *self._not_served(name, has_exporter=bool(answer))]
        if name:  # Another user's run of that name is only for someone who has none.
            runs = [run for run in runs if is_own(run)] or runs
        runs.sort(key=lambda run: (not is_live(run), -(run.ended or run.last_progress or run.began or 0)))
        live = sorted(filter(is_live, runs), key=lambda run: run.name)
        over = runs[len(live) :]
        kept = recent([run.standing for run in over if run.standing])
        return live + [run for place, run in enumerate(over) if place < RECENT_RUNS or run.id in kept], answer

    def _not_served(self, name: str | None, *, has_exporter: bool) -> list[RunStatus]:
        """Take in what waits on disk as the next exporter will, so that each run has the name that it will get."""
        monitor, main = Monitor(Options(), time.time()), self._data_dir / FILE_NAME
        registry, statuses, live = monitor.registry, dict[Run, RunStatus](), dict[str, RunStatus]()

        def load(names: Iterable[str]) -> None:
            ids = [registry.archived[each].id for each in {*names} if each in registry.archived]
            for run in _stored(main, ids):
                registry.add(run)

        if main.exists() and not has_exporter:
            with _opened(main) as db:
                for each, key in reads.ids_by_name(db).items():
                    registry.archive(each, Archived(key, RunFiles()))
                load([name] if name else registry.names_of(reads.recent_ids(db)).values())
        for history in lone_runs.histories(self._data_dir):
            address = lone_runs.address_of(history) if lone_runs.is_in_use(history) else None
            alone, runs = self._ask(address, None) if address else None, []
            live |= {each.id: each for each in alone.runs} if alone else {}
            # Its writer may be just starting, or an exporter may be taking it over.
            with suppress(SourceError), _opened(history) as db:
                ids = (key for each, key in reads.ids_by_name(db).items() if _may_become(each, name))
                runs = _stored(history, [*ids])
            load(base_name(run.name) for run in runs)
            for run in sorted(runs, key=lambda each: each.lifecycle.began or 0):
                statuses[run] = live.pop(run.id) if run.id in live else _unwatched(run)
                if not has_exporter:
                    registry.take_in(run, announced=True)
        for _, body in () if has_exporter else read_outcomes(urlsplit(self._url).port or 80):
            with suppress(PushError):
                load(monitor.archived_names(push := parse_push(body)))
                response, _ = monitor.ingest_push(push, time.time(), late=True)
                statuses.pop(registry.runs[response.run], None)  # It may be the next attempt of one of them.
        statuses = {run: _unwatched(run) for run in registry.runs.values() if run not in statuses} | statuses
        found = [replace(each, name=run.name, previous=run.previous) for run, each in statuses.items()]
        return [run for run in (*found, *live.values()) if not name or _is_named(run, name)]

    def gpus(self) -> list[dict[str, Any]]:
        answer = self._ask(self._url, None)
        return answer.gpus if answer else local_gpus()

    def gpu_hours(self, seconds: float) -> list[dict[str, Any]]:
        url, path = f"{self._url}/api/gpus/hours?seconds={seconds:.0f}", self._data_dir / FILE_NAME
        if (hours := self._get(url, list[dict[str, Any]])) is not None:
            return hours
        if not path.exists():
            raise SourceError(
                f"no exporter has counted the hours: none answers at {mask(self._url)}, and there is no {path}"
            )
        with _opened(path) as db:
            return reads.gpu_hours(db, time.time() - seconds)

    def _ask(self, url: str, name: str | None) -> Status | None:
        return self._get(f"{url}/api/status?{urlencode({'name': name or '', 'user': own_name()})}", Status)

    def _get(self, url: str, kind: type[Answer]) -> Answer | None:
        try:
            with DIRECT.open(urllib.request.Request(url, None, self._headers), timeout=TIMEOUT) as answer:
                return msgspec.json.decode(answer.read(), type=kind)
        except urllib.error.HTTPError as error:
            # The history would hide that there is an exporter with newer news.
            if error.code == 401:
                raise SourceError(
                    f"{mask(url.partition('/api/')[0])} wants its token in TRAINMON_TOKEN"
                ) from None
        except (OSError, ValueError, HTTPException, msgspec.DecodeError):
            pass
        return None


def own_name() -> str:
    return user_name(os.geteuid())


def is_own(run: RunStatus) -> bool:
    return not are_different(run.user or "", own_name())


def is_live(run: RunStatus) -> bool:
    return run.watched and run.state not in OUTCOMES


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        if not is_readable(path):
            raise SourceError(f"{path} is damaged, or is not a history that this release knows")
        with open_for_reading(path) as db:
            yield db
    except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
        raise SourceError(f"cannot read {path}: {error}") from None


def _stored(path: Path, ids: list[str]) -> list[Run]:
    if not ids:
        return []
    with _opened(path) as db:
        return [build_run(each, Options(), time.time()) for each in reads.stored_runs(db, ids)]


def _unwatched(run: Run) -> RunStatus:
    return replace(RunView(run).status(), watched=False, may_restart=False)


def _may_become(name: str, wanted: str | None) -> bool:
    """A run may get another suffix, and its user's name in front."""
    return not wanted or base_name(wanted).endswith(base_name(name))


def _is_named(run: RunStatus, name: str) -> bool:
    return run.name in (name, f"{own_name()}/{name}") or name == f"{run.user}/{run.name}"


def local_gpus() -> list[dict[str, Any]]:
    monitor = Monitor(Options(), time.time())
    monitor.sources[GPU] = SourceHealth(TIMEOUT, time.monotonic())
    with suppress(SourceError):
        for snapshot in GpuSource().poll():
            monitor.ingest_gpus(snapshot, time.time())
    return gpus_json(monitor)
