"""Finds runs for `status` and `wait`: at the exporter, at each `trainmon run` that watches alone, or on disk."""

import os
import sqlite3
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from trainmon.model.errors import SourceError
from trainmon.model.ranking import recent
from trainmon.model.run import OUTCOMES
from trainmon.model.run_status import RECENT_RUNS, RunStatus, Status
from trainmon.model.secrets import mask
from trainmon.monitor.monitor import GPU, Monitor
from trainmon.monitor.options import Options
from trainmon.monitor.run.view import RunView
from trainmon.sources.gpu.source import GpuSource
from trainmon.sources.host.users import are_different, user_name
from trainmon.sources.login import DIRECT
from trainmon.sources.poller import SourceHealth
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
        runs = [*answer.runs] if answer else [*_stored(self._data_dir / FILE_NAME, name)]
        for history in lone_runs.histories(self._data_dir):
            address = lone_runs.address_of(history) if lone_runs.is_in_use(history) else None
            alone = self._ask(address, name) if address else None
            # Its writer may be just starting, or an exporter may be taking it over.
            with suppress(SourceError):
                runs += alone.runs if alone else _stored(history, name)
        if name:  # Another user's run of that name is only for someone who has none.
            runs = [run for run in runs if is_own(run)] or runs
        runs.sort(key=lambda run: (not is_live(run), -(run.ended or run.last_progress or run.began or 0)))
        live = sorted(filter(is_live, runs), key=lambda run: run.name)
        over = runs[len(live) :]
        kept = recent([run.standing for run in over if run.standing])
        return live + [run for place, run in enumerate(over) if place < RECENT_RUNS or run.id in kept], answer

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


def _stored(path: Path, name: str | None) -> Iterator[RunStatus]:
    if not path.exists():
        return
    with _opened(path) as db:
        found = reads.stored_runs(db, reads.ids_of(db, name) if name else reads.recent_ids(db))
        runs = [RunView(build_run(each, Options(), time.time())).status() for each in found]
    yield from (replace(each, watched=False, may_restart=False) for each in runs)


def local_gpus() -> list[dict[str, Any]]:
    monitor = Monitor(Options(), time.time())
    monitor.sources[GPU] = SourceHealth(TIMEOUT, time.monotonic())
    with suppress(SourceError):
        for snapshot in GpuSource().poll():
            monitor.ingest_gpus(snapshot, time.time())
    return gpus_json(monitor)
