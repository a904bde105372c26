"""Reading a request's query and body, with an answer that names any fault."""

import math
from contextlib import suppress
from typing import TypeVar

import msgspec
from aiohttp import web

from trainmon.monitor.run.view import RunView
from trainmon.storage.recorder import Recorder
from trainmon.web.viewers import viewer_of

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


async def named_run(request: web.Request, recorder: Recorder, *, is_private: bool = False) -> RunView:
    """The query has the run's `id`, or else its `name`. What `is_private` is only for the run's own user."""
    key, viewer = request.query.get("id"), await viewer_of(request)
    name = recorder.registry.names_of([key]).get(key) if key else required(request, "name")
    if (
        name is None
        or (run := await find_run(recorder, name, "" if key else viewer.user, whole=True)) is None
    ):
        raise web.HTTPNotFound(text=NO_SUCH_RUN)
    if is_private:
        viewer.require(run.user)
    return run


async def find_run(recorder: Recorder, name: str, user: str, *, whole: bool = False) -> RunView | None:
    """A name means the asking user's own run, if there is one. `USER/NAME` means that user's."""
    owner, _, rest = name.partition("/")
    for each, wanted in ((f"{user}/{name}", user), (name, None), (rest, owner)):
        if (
            wanted != ""
            and each
            and (run := await recorder.find(each, whole=whole))
            and wanted in (None, run.user)
        ):
            return run
    return None


def json_response(content: object) -> web.Response:
    response = web.json_response(content, headers={"Cache-Control": "no-store"})
    response.enable_compression()  # Many people look through a slow tunnel.
    return response
