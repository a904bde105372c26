"""What `trainmon watch` asks: to follow a process, and how its run is doing."""

import os
from collections.abc import Awaitable, Callable

from aiohttp import web
from msgspec import to_builtins

from trainmon.model.run_status import WatchRequest
from trainmon.monitor.monitor import Monitor
from trainmon.sources.host.namespace import pid_space
from trainmon.sources.host.users import user_name
from trainmon.web.api.requests import body_of, json_response
from trainmon.web.viewers import VIEWERS, viewer_of


def watch_routes(
    monitor: Monitor, follow: Callable[[WatchRequest], Awaitable[None]] | None
) -> list[web.RouteDef]:
    async def watch(request: web.Request) -> web.Response:
        asked = await body_of(request, WatchRequest)
        if request.method == "PUT":
            # The page would show the job's output, so nobody else may point us at one of our user's processes.
            peer = await request.app[VIEWERS].peer(request)
            is_ours = asked.process.space == pid_space() and peer == user_name(os.geteuid())
            if not (follow and is_ours):
                raise web.HTTPForbidden(
                    text="This exporter follows only its own user's jobs, on its own host.\n"
                )
            await follow(asked)
        (await viewer_of(request)).require(None)
        return json_response(to_builtins(monitor.watched(asked.process)))

    return [web.put("/api/watch", watch), web.post("/api/watch", watch)]
