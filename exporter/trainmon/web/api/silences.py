"""Sets and ends Alertmanager's silences for the page, so that the browser never holds Alertmanager's login."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from aiohttp import hdrs, web

from trainmon.model.errors import SourceError
from trainmon.monitor.monitor import Monitor
from trainmon.sources.alertmanager import Alertmanager
from trainmon.sources.threads import in_thread
from trainmon.web.access import basic_login
from trainmon.web.api.requests import body_of

MAX_SECONDS = 30 * 86400
Text = Annotated[str, msgspec.Meta(max_length=2000)]


class NewSilence(msgspec.Struct, forbid_unknown_fields=True):
    labels: Annotated[dict[Text, Text], msgspec.Meta(min_length=1, max_length=64)]
    seconds: Annotated[float, msgspec.Meta(ge=1, le=MAX_SECONDS)]
    comment: Text = ""


def silence_routes(alertmanager: Alertmanager | None, monitor: Monitor) -> list[web.RouteDef]:
    async def change(action: Callable[[Alertmanager], None]) -> web.Response:
        if alertmanager is None:
            raise web.HTTPConflict(text="Silences need Alertmanager. See --alertmanager-url.\n")
        try:
            await in_thread(action, alertmanager)
            monitor.ingest_alerts(await in_thread(alertmanager.read))
        except SourceError as error:
            raise web.HTTPBadGateway(text=f"{error}\n") from None
        return web.json_response({"silences": msgspec.to_builtins(monitor.silences)})

    async def create(request: web.Request) -> web.Response:
        new = await body_of(request, NewSilence)
        user, _ = basic_login(request.headers.get(hdrs.AUTHORIZATION, ""))
        author = f"{user or 'trainmon'} ({request.remote})"
        return await change(lambda server: server.silence(new.labels, new.seconds, author, new.comment))

    async def end(request: web.Request) -> web.Response:
        return await change(lambda server: server.end_silence(request.match_info["id"]))

    return [web.post("/api/silences", create), web.delete("/api/silences/{id:[0-9a-f-]+}", end)]
