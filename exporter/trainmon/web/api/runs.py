"""The JSON that the relay, `trainmon status`, `wait` and `run` read."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from msgspec import to_builtins
from msgspec.json import encode

from trainmon.model.run_status import RECENT_RUNS, Status
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.run.view import RunView
from trainmon.storage import reads
from trainmon.storage.recorder import Recorder
from trainmon.web.api.overview_json import gpus_json
from trainmon.web.api.run_json import run_json


@dataclass(frozen=True)
class Api:
    monitor: Monitor
    hostname: str
    sends_directly: bool = False  # A relay then does not send the same again.
    page: str = ""  # People reach the exporter at this address.

    def runs(self) -> dict[str, Any]:
        """Each run has only its active findings."""
        return self.about() | {"runs": [run_json(run, only_active=True) for run in self.monitor.views()]}

    def about(self) -> dict[str, Any]:
        cards = to_builtins(self.monitor.card_statuses())
        return {"host": self.hostname, "sends_directly": self.sends_directly, "cards": cards}

    def routes(self) -> list[web.RouteDef]:
        async def runs(_: web.Request) -> web.Response:
            return web.json_response(self.runs())

        return [web.get("/api/runs", runs)]


def status_routes(
    api: Api,
    recorder: Recorder,
    alerts_of: Callable[[list[RunView], bool], Awaitable[object]],
    chats_of: Callable[[], Awaitable[Any]],
) -> list[web.RouteDef]:
    monitor = api.monitor

    async def status(request: web.Request) -> web.Response:
        if name := request.query.get("name"):
            names = [name]
        else:
            views = sorted(monitor.views(), key=lambda run: -(run.last_alive or 0))
            stored = await recorder.history.read(reads.latest_ids, RECENT_RUNS) or ()
            names = [run.name for run in views if not run.over]
            names += [run.name for run in views if run.over][:RECENT_RUNS]
            names += [*monitor.registry.names_of(stored).values()]
        runs = [run.status() for name in dict.fromkeys(names) if (run := await recorder.find(name))]
        return web.json_response(body=encode(Status(api.hostname, runs, gpus_json(monitor))))

    async def alerts(request: web.Request) -> web.Response:
        if (run := monitor.view(request.query.get("name", ""))) is None:
            raise web.HTTPNotFound(text="No run of that name is being watched.\n")
        others = [each for each in monitor.runs_of(request.query.get("command", "")) if each.id != run.id]
        return web.json_response(body=encode(await alerts_of([run, *others], "hurry" in request.query)))

    async def chats(_: web.Request) -> web.Response:
        return web.json_response(body=encode(await chats_of()))

    return [web.get("/api/status", status), web.get("/api/chats", chats), web.get("/api/run/alerts", alerts)]
