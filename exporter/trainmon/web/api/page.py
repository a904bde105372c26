"""The JSON that the page reads. docs/page.md describes it."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from trainmon.model.errors import PushError
from trainmon.model.push_protocol import RunMetadata
from trainmon.monitor.run.media_index import Location
from trainmon.monitor.run.view import RunView
from trainmon.sources.push import checked_about
from trainmon.sources.threads import in_thread
from trainmon.storage import reads
from trainmon.storage.database import open_for_reading
from trainmon.storage.recorder import Recorder
from trainmon.web.api import overview_json, run_media
from trainmon.web.api.alert_json import alert_json, alerts_of
from trainmon.web.api.run_json import details_json, run_json
from trainmon.web.api.run_points import RunPoints, View, csv_pieces, last_time
from trainmon.web.api.runs import Api

LISTED_RUNS = 2000  # This limits the runs that only the history has.
GPU_SECONDS = 3600.0
CSV_BYTES = 2**18


class Notes(msgspec.Struct, forbid_unknown_fields=True):
    tags: list[str]
    description: str


class PageApi:
    def __init__(self, api: Api, recorder: Recorder) -> None:
        self._curves = RunPoints(recorder.history)
        self._api, self._monitor, self._recorder, self._history = api, api.monitor, recorder, recorder.history

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/overview", self._overview),
            web.get("/api/gpus", self._gpus),
            web.get("/api/run", self._details),
            web.put("/api/run/notes", self._set_notes),
            web.get("/api/run/points", self._points),
            web.get("/api/run/csv", self._csv),
            web.get("/api/run/{kind:histogram|text}", self._samples),
            web.get("/api/run/image", self._image),
        ]

    async def _overview(self, _: web.Request) -> web.Response:
        monitor, stored = self._monitor, await self._history.read(reads.list_items, LISTED_RUNS)
        return _json(
            {
                "host": self._api.hostname,
                "time": time.time(),
                "interval": monitor.options.interval,
                "runs": overview_json.runs_json(monitor, stored or (), self._recorder.notes),
                "gpus": overview_json.gpus_json(monitor),
                **overview_json.notices(monitor),
                "problems": overview_json.problems(monitor, self._history.notice),
            }
        )

    async def _gpus(self, request: web.Request) -> web.Response:
        end = min(_number(request, "to", math.inf), time.time())
        rows = await self._history.read(reads.gpu_readings, _number(request, "from", end - GPU_SECONDS), end)
        by_gpu: dict[str, list[list[Any]]] = {}
        for uuid, *figures in rows or ():
            by_gpu.setdefault(uuid, []).append(figures)
        columns = ("times", "temperature", "utilization", "memory", "power")
        return _json(
            {uuid: dict(zip(columns, zip(*each, strict=True), strict=True)) for uuid, each in by_gpu.items()}
        )

    async def _details(self, request: web.Request) -> web.Response:
        run = await self._run(request)
        alerts = [*map(alert_json, alerts_of(run, self._monitor.current_alerts))]
        details = details_json(run, self._recorder.notes.get(run.name))
        return _json(run_json(run) | details | self._api.about() | {"alerts": alerts})

    async def _set_notes(self, request: web.Request) -> web.Response:
        run = await self._run(request)
        try:
            given = msgspec.json.decode(await request.read(), type=Notes)
            notes = checked_about(RunMetadata(tags=given.tags, description=given.description))
        except (msgspec.DecodeError, UnicodeDecodeError, PushError) as error:
            raise web.HTTPBadRequest(text=f"{error}\n") from None
        if not await self._recorder.set_notes(run.name, notes):
            raise web.HTTPInsufficientStorage(
                text=f"Not saved: {self._history.health.error or 'the disk is slow'}\n"
            )
        return _json({"tags": notes.tags, "description": notes.description})

    async def _points(self, request: web.Request) -> web.Response:
        axis, smoothing = request.query.get("axis", "step"), _number(request, "smooth", 0)
        if axis not in ("step", "time") or not 0 <= smoothing <= 1:
            raise web.HTTPBadRequest(text="`axis` is step or time, and `smooth` is from 0 to 1.\n")
        view = View(axis, _number(request, "from", -math.inf), _number(request, "to", math.inf), smoothing)
        run, tag = await self._run(request), _required(request, "tag")
        return _json(await self._curves.curve(run, tag, request.query.get("beside"), view))

    async def _csv(self, request: web.Request) -> web.StreamResponse:
        run = await self._run(request)
        disposition = (
            f"attachment; filename*=UTF-8''{quote(run.name.replace('/', '_'), safe='', errors='replace')}.csv"
        )
        response = web.StreamResponse(
            headers={"Content-Type": "text/csv; charset=utf-8", "Content-Disposition": disposition}
        )
        with ExitStack() as cleanup:
            stored = await self._history.read(reads.series_of, run.name)
            db = (
                cleanup.enter_context(await in_thread(open_for_reading, self._history.path))
                if stored
                else None
            )
            pieces = csv_pieces(db, run.name, dict(run.log_files), last_time(run))
            await response.prepare(request)
            with suppress(ConnectionError):
                while piece := await in_thread(_some_of, pieces):
                    await response.write(piece)
        return response

    async def _samples(self, request: web.Request) -> web.Response:
        kind = request.match_info["kind"]
        locations = await self._locations(request, kind)
        if kind == "histogram":
            return _json(await in_thread(run_media.histograms, locations))
        return _json(await in_thread(run_media.texts, locations, _required(request, "tag")))

    async def _image(self, request: web.Request) -> web.Response:
        step = _number(request, "step", math.inf)
        location = min(
            reversed(await self._locations(request, "image")), key=lambda each: abs(each.step - step)
        )
        if (found := await in_thread(run_media.image, location)) is None:
            raise web.HTTPNotFound(text="That image is no longer in its file, or is not PNG, JPEG or GIF.\n")
        return web.Response(
            body=found[0], content_type=found[1], headers={"X-Content-Type-Options": "nosniff"}
        )

    async def _locations(self, request: web.Request, kind: Any) -> list[Location]:
        run = await self._run(request)
        if not (index := run.media.get((kind, _required(request, "tag")))):
            raise web.HTTPNotFound(text=f"The run has no {kind} with that tag.\n")
        return index.locations()

    async def _run(self, request: web.Request) -> RunView:
        if (run := await self._recorder.find(_required(request, "name"))) is None:
            raise web.HTTPNotFound(text="No run has that name. /api/overview lists them.\n")
        return run


def _some_of(pieces: Iterator[bytes]) -> bytes:
    some = bytearray()
    for piece in pieces:
        some += piece
        if len(some) > CSV_BYTES:
            break
    return bytes(some)


def _required(request: web.Request, name: str) -> str:
    if name not in request.query:
        raise web.HTTPBadRequest(text=f"The query lacks `{name}`.\n")
    return request.query[name]


def _number(request: web.Request, name: str, default: float) -> float:
    if name not in request.query:
        return default
    with suppress(ValueError):
        if math.isfinite(given := float(request.query[name])):
            return given
    raise web.HTTPBadRequest(text=f"`{name}` must be a number.\n")


def _json(content: object) -> web.Response:
    response = web.json_response(content, headers={"Cache-Control": "no-store"})
    response.enable_compression()  # Many people look through a slow tunnel.
    return response
