"""What `trainmon watch` asks: to follow a process, and how its run is doing."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from msgspec import to_builtins

from trainmon.model.run_status import WatchRequest
from trainmon.monitor.monitor import Monitor
from trainmon.web.api.requests import body_of, json_response
from trainmon.web.viewers import VIEWERS, viewer_of


def watch_routes(
    monitor: Monitor, follow: Callable[[WatchRequest], Awaitable[None]] | None
) -> list[web.RouteDef]:
    async def watch(request: web.Request) -> web.Response:
        asked = await body_of(request, WatchRequest)
        if request.method == "PUT":
            if not (follow and await request.app[VIEWERS].is_own(request, asked.process)):
                raise web.HTTPForbidden(
                    text="This exporter follows only its own user's jobs, on its own host.\n"
                )
            await follow(asked)
        (await viewer_of(request)).require(None)
        return json_response(to_builtins(monitor.watched(asked.process)))

    return [web.put("/api/watch", watch), web.post("/api/watch", watch)]
