"""The JSON that the relay, `trainmon status`, `wait` and `run` read."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from msgspec import to_builtins
from msgspec.json import encode

from trainmon.model.run_status import RECENT_RUNS, RunStatus, Status
from trainmon.model.runbooks import EVENT_SECONDS
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.run.view import RunView
from trainmon.storage import reads
from trainmon.storage.recorder import Recorder
from trainmon.web.api.overview_json import gpus_json
from trainmon.web.api.requests import find_run
from trainmon.web.viewers import viewer_of

MAX_LINGER_SECONDS = 5.0


@dataclass(frozen=True)
class Api:
    monitor: Monitor
    hostname: str
    sends_directly: bool = False  # A relay then does not send the same again.
    page: str = ""  # People reach the exporter at this address.
    looks: deque[float] = field(default_factory=lambda: deque(maxlen=1))  # A page last asked at this time.

    async def show_the_end(self) -> None:
        """An open page gets one more look before a job's own exporter leaves, or it would show `running` for good."""
        if self.looks and (left := self.looks[0] + self.monitor.options.interval + 2 - time.monotonic()) > 0:
            await asyncio.sleep(min(left, MAX_LINGER_SECONDS))

    def about(self) -> dict[str, Any]:
        cards = to_builtins(self.monitor.card_statuses())
        return {"host": self.hostname, "sends_directly": self.sends_directly, "cards": cards}

    def routes(self) -> list[web.RouteDef]:
        async def runs(request: web.Request) -> web.Response:
            """Each run has only its active findings."""
            viewer = await viewer_of(request)
            found = [viewer.shown(run.status(only_active=True)) for run in self.monitor.views()]
            return web.json_response(self.about() | {"runs": to_builtins(found)})

        return [web.get("/api/runs", runs)]


def status_routes(
    api: Api,
    recorder: Recorder,
    alerts_of: Callable[[list[RunView], list[RunStatus], bool], Awaitable[Any]],
    chats_of: Callable[[], Awaitable[Any]],
) -> list[web.RouteDef]:
    monitor = api.monitor

    async def status(request: web.Request) -> web.Response:
        viewer, user = await viewer_of(request), ""
        if name := request.query.get("name"):
            names, user = [name], viewer.user or request.query.get("user", "")
        else:
            views = sorted(monitor.views(), key=lambda run: -(run.last_alive or 0))
            stored = await recorder.history.read(reads.recent_ids) or ()
            names = [run.name for run in views if not run.over]
            names += [run.name for run in views if run.over][:RECENT_RUNS]
            names += [*monitor.registry.names_of(stored).values()]
        runs = [
            viewer.shown(run.status())
            for name in dict.fromkeys(names)
            if (run := await find_run(recorder, name, user))
        ]
        return web.json_response(body=encode(Status(api.hostname, runs, gpus_json(monitor))))

    async def alerts(request: web.Request) -> web.Response:
        """Only a job knows the id of its command, so that is as good as its user's word."""
        own, name = monitor.runs_of(request.query.get("command", "")), request.query.get("name", "")
        run = next((each for each in own if each.name == name), None) or next(
            reversed(own), monitor.view(name)
        )
        if run is None:
            raise web.HTTPNotFound(text="No run of that name is being watched.\n")
        may_see = bool(own) or (await viewer_of(request)).may_see(run.user)
        recent = (each for each in own if time.time() - (each.ended or math.inf) < EVENT_SECONDS)
        views = [run, *(each for each in recent if each is not run)]
        found = await alerts_of(views, monitor.statuses(views), may_see and "hurry" in request.query)
        found.run = found.run if may_see else found.run.for_others()
        return web.json_response(body=encode(found))

    async def chats(_: web.Request) -> web.Response:
        return web.json_response(body=encode(await chats_of()))

    return [web.get("/api/status", status), web.get("/api/chats", chats), web.get("/api/run/alerts", alerts)]
