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
from trainmon.web.api.requests import find_run
from trainmon.web.viewers import viewer_of


@dataclass(frozen=True)
class Api:
    monitor: Monitor
    hostname: str
    sends_directly: bool = False  # A relay then does not send the same again.
    page: str = ""  # People reach the exporter at this address.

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
    alerts_of: Callable[[list[RunView], bool], Awaitable[Any]],
    chats_of: Callable[[], Awaitable[Any]],
) -> list[web.RouteDef]:
    monitor = api.monitor

    async def status(request: web.Request) -> web.Response:
        viewer, user = await viewer_of(request), ""
        if name := request.query.get("name"):
            names, user = [name], viewer.user or request.query.get("user", "")
        else:
            views = sorted(monitor.views(), key=lambda run: -(run.last_alive or 0))
            stored = await recorder.history.read(reads.latest_ids, RECENT_RUNS) or ()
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
        found = await alerts_of(
            [run, *(each for each in own if each is not run)], may_see and "hurry" in request.query
        )
        found.run = found.run if may_see else found.run.for_others()
        return web.json_response(body=encode(found))

    async def chats(_: web.Request) -> web.Response:
        return web.json_response(body=encode(await chats_of()))

    return [web.get("/api/status", status), web.get("/api/chats", chats), web.get("/api/run/alerts", alerts)]
