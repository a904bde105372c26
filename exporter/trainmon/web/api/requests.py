"""Reading a request's query and body, with an answer that names any fault."""

import math
from contextlib import suppress
from typing import TypeVar

import msgspec
from aiohttp import web

from trainmon.monitor.run.view import RunView
from trainmon.storage.recorder import Recorder

Body = TypeVar("Body")

NO_SUCH_RUN = "No run has that name or id. /api/overview lists them.\n"


def required(request: web.Request, name: str) -> str:
    if name not in request.query:
        raise web.HTTPBadRequest(text=f"The query lacks `{name}`.\n")
    return request.query[name]


def number(request: web.Request, name: str, default: float) -> float:
    if name not in request.query:
        return default
    with suppress(ValueError):
        if math.isfinite(given := float(request.query[name])):
            return given
    raise web.HTTPBadRequest(text=f"`{name}` must be a number.\n")


async def body_of(request: web.Request, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise web.HTTPBadRequest(text=f"{error}\n") from None


async def named_run(request: web.Request, recorder: Recorder) -> RunView:
    """The query has the run's `id`, or else its `name`."""
    key = request.query.get("id")
    name = recorder.registry.names_of([key]).get(key) if key else required(request, "name")
    if name is None or (run := await recorder.find(name, whole=True)) is None:
        raise web.HTTPNotFound(text=NO_SUCH_RUN)
    return run


def json_response(content: object) -> web.Response:
    response = web.json_response(content, headers={"Cache-Control": "no-store"})
    response.enable_compression()  # Many people look through a slow tunnel.
    return response
