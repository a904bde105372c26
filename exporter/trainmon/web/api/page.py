"""The JSON that the page reads. docs/page.md describes it."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from aiohttp import web
from msgspec import to_builtins

from trainmon.model.finding import Localized
from trainmon.model.run import OUTCOMES
from trainmon.model.run_status import NO_NOTES, Notes, RunListItem, RunRow
from trainmon.monitor.run.media_index import Location
from trainmon.monitor.run.resources import Span
from trainmon.monitor.run.view import RunView
from trainmon.sources.host.users import are_different
from trainmon.sources.poller import in_thread
from trainmon.storage import reads
from trainmon.storage.database import open_for_reading
from trainmon.storage.reads import Brief, Briefs
from trainmon.storage.recorder import Recorder
from trainmon.web.api import overview_json, run_media
from trainmon.web.api.requests import body_of, json_response, named_run, number, required
from trainmon.web.api.run_json import alert_json, alerts_of, details_json
from trainmon.web.api.run_points import RunPoints, View, csv_pieces
from trainmon.web.api.run_table import TableQuery, table_json
from trainmon.web.api.runs import Api
from trainmon.web.api.troubles import troubles_json
from trainmon.web.viewers import VIEWERS, Viewer, viewer_of

GPU_SECONDS = 3600.0
DYING_SECONDS = 60.0  # A job that is known only by its files may fill a GPU so long after its last point.
CSV_BYTES = 2**18
OTHERS_RUN = Localized(
    "This is another user's run, so its output, settings and samples are not shown.",
    "这是其他用户的任务，因此不显示其输出、设置和样本。",
)
WITHHELD: dict[str, Any] = {
    "title": "",
    "tags": [],
    "description": "",
    "git_commit": None,
    "logs": [],
    "setup": {},
    "config": {},
    "media": [],
    "loss_note": OTHERS_RUN._asdict(),
}


class PageApi:
    def __init__(self, api: Api, recorder: Recorder) -> None:
        self._curves = RunPoints(recorder.history)
        self._api, self._monitor, self._recorder, self._history = api, api.monitor, recorder, recorder.history
        self._items = Briefs(RunListItem, api.monitor.options)
        self._rows = Briefs(RunRow, api.monitor.options)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/overview", self._overview),
            web.post("/api/table", self._table),
            web.get("/api/gpus", self._gpus),
            web.get("/api/gpus/hours", self._gpu_hours),
            web.get("/api/run", self._details),
            web.get("/api/run/console", self._console),
            web.get("/api/run/points", self._points),
            web.get("/api/run/csv", self._csv),
            web.get("/api/run/{kind:histogram|text}", self._samples),
            web.get("/api/run/image", self._image),
        ]

    async def _all_runs(
        self, viewer: Viewer, stored: Briefs[Brief], brief_of: Callable[[RunView], Brief]
    ) -> list[Brief]:
        """A run that was seen to train stays listed when its files are gone."""
        monitor, current = self._monitor, {}
        kept = {each.id for each in monitor.registry.archived.values()}
        kept |= {
            run.id
            for run in monitor.runs.values()
            if run.lifecycle.alertable or run.id in self._recorder.notes
        }
        for run in monitor.views():
            with monitor.guarding(run):
                current[run.id] = brief_of(run)
        await self._history.commit([])  # A run that has just left the monitor may still wait to be written.
        briefs = await self._history.read(stored.latest) or ()
        found = {each.id: each for each in briefs if each.state in OUTCOMES and each.id in kept} | current
        names = {each.name for each in found.values()}
        return [_as_seen_by(viewer, each, names) for each in found.values()]

    async def _overview(self, request: web.Request) -> web.Response:
        monitor, viewer = self._monitor, await viewer_of(request)
        self._api.looks.append(time.monotonic())
        items = await self._all_runs(viewer, self._items, RunView.list_item)
        notes, notices = self._notes(viewer, items), overview_json.notices(monitor, viewer)
        return json_response(
            {
                "host": self._api.hostname,
                "time": time.time(),
                "interval": monitor.options.interval,
                "runs": overview_json.runs_json(items, notes),
                "gpus": overview_json.gpus_json(monitor),
                "troubles": troubles_json(items, notes, notices["findings"]),
                **notices,
                "has_token": request.app[VIEWERS].has_token,
                "needs_login": not (viewer.user or viewer.sees_all),
                "problems": overview_json.problems(monitor, self._history.notice),
            }
        )

    async def _table(self, request: web.Request) -> web.Response:
        query = await body_of(request, TableQuery)
        rows = await self._all_runs(viewer := await viewer_of(request), self._rows, RunView.row)
        return json_response(await in_thread(table_json, rows, self._notes(viewer, rows), query))

    def _notes(self, viewer: Viewer, runs: Sequence[RunListItem]) -> dict[str, Notes]:
        notes = self._recorder.notes
        return {each.id: notes[each.id] for each in runs if each.id in notes and viewer.may_see(each.user)}

    async def _gpu_hours(self, request: web.Request) -> web.Response:
        hours = await self._recorder.gpu_hours(time.time() - number(request, "seconds", GPU_SECONDS))
        if hours is None:
            raise web.HTTPServiceUnavailable(text="The history cannot be read.\n")
        return json_response(hours)

    async def _gpus(self, request: web.Request) -> web.Response:
        end = min(number(request, "to", math.inf), time.time())
        if request.query.keys() & {"name", "id"}:
            spans = _spans_of(await named_run(request, self._recorder))
            start = number(request, "from", -math.inf)
            spans = [replace(each, start=max(each.start, start), end=min(each.end, end)) for each in spans]
        else:
            spans = [Span("", number(request, "from", end - GPU_SECONDS), end)]
        by_gpu: dict[str, list[list[Any]]] = {}
        for uuid, *figures in await self._history.read(reads.gpu_readings, spans) or ():
            by_gpu.setdefault(uuid, []).append(figures)
        columns = ("index", "name", "times", "temperature", "utilization", "memory", "power")
        labels = self._recorder.gpu_labels
        return json_response(
            {
                uuid: dict(
                    zip(columns, (*labels.get(uuid, (None, None)), *zip(*rows, strict=True)), strict=True)
                )
                for uuid, rows in by_gpu.items()
            }
        )

    async def _details(self, request: web.Request) -> web.Response:
        run = await named_run(request, self._recorder)
        alerts = [*map(alert_json, alerts_of(run, self._monitor.current_alerts))]
        details = details_json(run, self._recorder.notes.get(run.id, NO_NOTES))
        viewer = await viewer_of(request)
        if not viewer.may_see(run.user):
            details |= WITHHELD | {
                "summary": details["summary"] and details["summary"] | {"advice": [], "zh": {"advice": []}}
            }
        return json_response(
            to_builtins(viewer.shown(self._monitor.statuses([run])[0]))
            | details
            | self._api.about()
            | {"alerts": alerts}
        )

    async def _console(self, request: web.Request) -> web.Response:
        run = await named_run(request, self._recorder, is_private=True)
        logs = [{"path": path, "text": text} for path, text in reversed(run.console.items())]
        return json_response({"traceback": run.traceback, "logs": logs})

    async def _points(self, request: web.Request) -> web.Response:
        axis, smoothing = request.query.get("axis", "step"), number(request, "smooth", 0)
        if axis not in ("step", "time") or not 0 <= smoothing <= 1:
            raise web.HTTPBadRequest(text="`axis` is step or time, and `smooth` is from 0 to 1.\n")
        view = View(axis, number(request, "from", -math.inf), number(request, "to", math.inf), smoothing)
        run, tag = await named_run(request, self._recorder), required(request, "tag")
        return json_response(await self._curves.curve(run, tag, request.query.get("beside"), view))

    async def _csv(self, request: web.Request) -> web.StreamResponse:
        run = await named_run(request, self._recorder)
        disposition = (
            f"attachment; filename*=UTF-8''{quote(run.name.replace('/', '_'), safe='', errors='replace')}.csv"
        )
        response = web.StreamResponse(
            headers={"Content-Type": "text/csv; charset=utf-8", "Content-Disposition": disposition}
        )
        with ExitStack() as cleanup:
            stored = await self._history.read(reads.series_of, run.id)
            db = (
                cleanup.enter_context(await in_thread(open_for_reading, self._history.path))
                if stored
                else None
            )
            pieces = csv_pieces(db, run.id, run.log_points)
            await response.prepare(request)
            with suppress(ConnectionError):
                while piece := await in_thread(_some_of, pieces):
                    await response.write(piece)
        return response

    async def _samples(self, request: web.Request) -> web.Response:
        kind = request.match_info["kind"]
        locations = await self._locations(request, kind)
        if kind == "histogram":
            return json_response(await in_thread(run_media.histograms, locations))
        return json_response(await in_thread(run_media.texts, locations, required(request, "tag")))

    async def _image(self, request: web.Request) -> web.Response:
        step, locations = number(request, "step", math.inf), await self._locations(request, "image")
        nearest = min(reversed(locations), key=lambda each: abs(each.step - step)).step
        there = [each for each in locations if each.step == nearest]
        location = there[int(max(0, min(number(request, "index", math.inf), len(there) - 1)))]
        if (found := await in_thread(run_media.image, location)) is None:
            raise web.HTTPNotFound(text="That image is no longer in its file, or is not PNG, JPEG or GIF.\n")
        return web.Response(
            body=found[0], content_type=found[1], headers={"X-Content-Type-Options": "nosniff"}
        )

    async def _locations(self, request: web.Request, kind: Any) -> list[Location]:
        run = await named_run(request, self._recorder, is_private=True)
        if not (index := run.media.get((kind, required(request, "tag")))):
            raise web.HTTPNotFound(text=f"The run has no {kind} with that tag.\n")
        return index.locations()


def _as_seen_by(viewer: Viewer, run: Brief, names: set[str]) -> Brief:
    """A plain name means the viewer's own run, so another user's of that name is listed as `USER/NAME`."""
    if f"{viewer.user}/{run.name}" in names and are_different(run.user, viewer.user):
        run = replace(run, name=f"{run.user}/{run.name}")
    if viewer.may_see(run.user):
        return run
    private: dict[str, Any] = {"settings": {}, "sweeps": []} if isinstance(run, RunRow) else {}
    return replace(run, troubles=[], tags=[], **private)


def _spans_of(run: RunView) -> list[Span]:
    """Return when the run was on which GPU. Where that is not known, all GPUs are given for all its time."""
    usage, now = run.resources.gpu_usage, time.time()
    start = run.began or run.last_progress or now
    end = min(run.last_alive + DYING_SECONDS, run.ended or now) if run.last_alive else now
    # A reading is stored a moment after the run has been given it.
    spans = [replace(each, end=each.end + 1) for each in usage.spans]
    unknown = usage.gpus - {each.uuid for each in spans} if usage.gpus else {""}
    return spans + [Span(uuid, start, end) for uuid in unknown]


def _some_of(pieces: Iterator[bytes]) -> bytes:
    some = bytearray()
    for piece in pieces:
        some += piece
        if len(some) > CSV_BYTES:
            break
    return bytes(some)
