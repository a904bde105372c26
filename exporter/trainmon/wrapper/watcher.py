"""Follows a job that already runs to its end, through an exporter that can read its files."""

import asyncio
import time
from collections.abc import Callable

import aiohttp
import msgspec

from trainmon.client.buffer import Call
from trainmon.client.clock import steady_time
from trainmon.client.exporter_client import ExporterClient
from trainmon.client.sender import Sender
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.push_protocol import MAX_LOG_DIRS, End, RunMetadata
from trainmon.model.run import OUTCOMES
from trainmon.model.run_status import Watched, WatchRequest
from trainmon.sources.host.processes import is_running

POLL_SECONDS = 1.0
TIMEOUT = aiohttp.ClientTimeout(total=10)
AWAY_SECONDS = 30.0  # An exporter may be restarting.
VERDICT_SECONDS = 30.0  # By then an exporter has judged a process that is gone.


class CannotFollowError(Exception):
    """The exporter is not there, or may not read the job's files."""


class Watcher:
    def __init__(self, exporter: ExporterClient, request: WatchRequest) -> None:
        self.exporter, self.request = exporter, request
        self.seen: Watched | None = None

    async def ask(self, method: str) -> Watched | None:
        """A PUT has the exporter follow the job, and a POST only asks about it."""
        token, body = self.exporter.token, msgspec.json.encode(self.request)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            async with (
                aiohttp.ClientSession(timeout=TIMEOUT, headers=headers) as session,
                session.request(
                    method, f"{self.exporter.url}/api/watch", data=body, allow_redirects=False
                ) as answer,
            ):
                found: Watched | None = msgspec.convert(await answer.json(), Watched | None)
        except (aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError, asyncio.TimeoutError):
            raise CannotFollowError from None
        self.seen = found or self.seen
        return found

    async def until_over(self, on_news: Callable[[Watched], object]) -> None:
        """A job may go on to a further training, so its process must be gone too."""
        heard = alive = time.monotonic()
        found = self.seen
        while time.monotonic() < alive + VERDICT_SECONDS:
            if found:
                on_news(found)
            if is_running(self.request.process):
                alive = time.monotonic()
            elif found and found.run.state in OUTCOMES:
                return
            await asyncio.sleep(POLL_SECONDS)
            try:
                found, heard = await self.ask("POST" if found else "PUT"), time.monotonic()
            except CannotFollowError:
                if time.monotonic() > min(heard, alive - AWAY_SECONDS / 2) + AWAY_SECONDS:
                    raise


class Mirror:
    """Reports a job as `trainmon run` would, to an exporter that cannot read its files, as one in a container."""

    def __init__(self, exporter: ExporterClient, seen: Watched) -> None:
        process = seen.job.process
        self.sender = Sender(
            exporter, seen.run.name, launcher=True, process=process, started=process.alive_at
        )
        self.sender.about = RunMetadata(seen.job.config)
        self._last: tuple[int | None, float | None] | None = None
        self.sender.start()

    def follow(self, seen: Watched) -> None:
        run, job = seen.run, seen.job
        total = run.metrics.get("planned_steps")
        self.sender.details.update(
            working=run.state == "running",
            total_steps=int(total) if isinstance(total, int | float) and total >= 1 else None,
            log_dirs=[*job.directories, *job.output_files][:MAX_LOG_DIRS],
        )
        values = {
            role: float(run.metrics[role]) for role in ("loss", "eval_loss", "reward") if role in run.metrics
        }
        if (run.step, run.last_progress) != self._last:
            is_new = self._last is None or run.step != self._last[0]
            self._last = run.step, run.last_progress
            self.sender.add(Call(run.step, steady_time(), values if is_new else {}, "", (None, None)))

    def leave(self) -> None:
        """We are stopped, and the job goes on. That is no news for a chat."""
        self.sender.details["announced"] = True
        self.close(None, None)

    def close(self, seen: Watched | None, failure: Diagnosis | None) -> None:
        run = seen.run if seen else None
        state = run.state if run and run.state in ("finished", "failed") else "ended"
        self.sender.close(End(state, diagnosis=failure, stopped_by=run.stopped_by if run else None))
        self.sender.wait()
