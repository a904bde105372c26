"""What people change from the page: notes, which troubles they have seen, which runs are kept, and silences."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated

import msgspec
from aiohttp import hdrs, web

from trainmon.model.errors import PushError, SourceError
from trainmon.model.finding import Kind
from trainmon.model.push_protocol import RunMetadata
from trainmon.model.run_status import NO_NOTES, Notes
from trainmon.monitor.monitor import Monitor, StillRunningError
from trainmon.sources.alertmanager import Alertmanager
from trainmon.sources.poller import in_thread
from trainmon.sources.push import checked_about
from trainmon.storage.recorder import Recorder
from trainmon.web.access import basic_login
from trainmon.web.api.requests import body_of, find_run, json_response, named_run
from trainmon.web.api.run_json import notes_json
from trainmon.web.viewers import viewer_of

MAX_TITLE_LENGTH = 200


class NotesEdit(msgspec.Struct, forbid_unknown_fields=True):
    """What is left out stays as it is, so that two people can edit two fields."""

    tags: list[str] | None = None
    description: str | None = None
    title: Annotated[str, msgspec.Meta(max_length=MAX_TITLE_LENGTH)] | None = None


class Seen(msgspec.Struct, forbid_unknown_fields=True):
    run: str
    kind: Kind
    raised: float
    id: str = ""  # The name may have passed to another run since.


class Edits:
    def __init__(self, monitor: Monitor, recorder: Recorder) -> None:
        self._monitor, self._recorder = monitor, recorder

    def routes(self) -> list[web.RouteDef]:
        return [
            web.put("/api/run/notes", self._set_notes),
            web.post("/api/dismiss", self._dismiss),
            web.delete("/api/run", self._delete_one),
            web.delete("/api/runs", self._delete_several),
        ]

    async def _set_notes(self, request: web.Request) -> web.Response:
        edit = await body_of(request, NotesEdit)
        run = await named_run(request, self._recorder, is_private=True)
        try:
            checked = checked_about(RunMetadata(tags=edit.tags or [], description=edit.description or ""))
        except PushError as error:
            raise web.HTTPBadRequest(text=f"{error}\n") from None
        known = self._recorder.notes.get(run.id, NO_NOTES)
        notes = replace(
            known,
            tags=known.tags if edit.tags is None else checked.tags,
            description=known.description if edit.description is None else edit.description,
            title=known.title if edit.title is None else edit.title.strip(),
        )
        self._require_saved(saved=await self._recorder.set_notes({run.id: notes}))
        return json_response(notes_json(run, notes))

    async def _dismiss(self, request: web.Request) -> web.Response:
        changed: dict[str, Notes] = {}
        troubles = await body_of(request, list[Seen])
        runs = await self._own_runs(request, [each.id or each.run for each in troubles])
        names = dict(runs.values())
        for seen in troubles:
            if run_id := runs.get(seen.id or seen.run, ("",))[0]:
                notes = changed.get(run_id) or self._recorder.notes.get(run_id, NO_NOTES)
                until = max(seen.raised, notes.dismissed.get(seen.kind, 0))
                changed[run_id] = replace(notes, dismissed=notes.dismissed | {seen.kind: until})
        self._require_saved(saved=await self._recorder.set_notes(changed))
        return json_response({"runs": [names[each] for each in changed]})

    async def _delete_one(self, request: web.Request) -> web.Response:
        return await self._delete(request, [(await named_run(request, self._recorder)).id])

    async def _delete_several(self, request: web.Request) -> web.Response:
        return await self._delete(request, await body_of(request, list[str]))

    async def _own_runs(self, request: web.Request, keys: Sequence[str]) -> dict[str, tuple[str, str]]:
        """Each key is an id or a name. Return the id and the name of each that exists, unless one is another user's."""
        viewer, found = await viewer_of(request), {}
        names = self._monitor.registry.names_of(keys)
        for key in dict.fromkeys(keys):
            if key in names and viewer.sees_all:  # A thousand old runs need not be read only to be deleted.
                found[key] = key, names[key]
            elif run := await find_run(
                self._recorder, names.get(key, key), "" if key in names else viewer.user
            ):
                viewer.require(run.user)
                found[key] = run.id, run.name
        return found

    async def _delete(self, request: web.Request, keys: Sequence[str]) -> web.Response:
        names = dict((await self._own_runs(request, keys)).values())
        try:
            self._require_saved(saved=await self._recorder.delete([*names]))
        except StillRunningError as error:
            raise web.HTTPConflict(
                text=f"Nothing was deleted: {error} is still running. Stop its job first.\n"
            ) from None
        return json_response({"deleted": [*names.values()]})

    def _require_saved(self, *, saved: bool) -> None:
        if not saved:
            reason = self._recorder.history.health.error or "the disk is slow"
            raise web.HTTPInsufficientStorage(text=f"Not saved: {reason}\n")


MAX_SECONDS = 30 * 86400
Text = Annotated[str, msgspec.Meta(max_length=2000)]


class NewSilence(msgspec.Struct, forbid_unknown_fields=True):
    labels: Annotated[dict[Text, Text], msgspec.Meta(min_length=1, max_length=64)]
    seconds: Annotated[float, msgspec.Meta(ge=1, le=MAX_SECONDS)]
    comment: Text = ""


def silence_routes(alertmanager: Alertmanager | None, monitor: Monitor) -> list[web.RouteDef]:
    async def change(request: web.Request, name: str, action: Callable[[Alertmanager], None]) -> web.Response:
        """A silence that names no run would mute everyone's."""
        (await viewer_of(request)).require(run.user if (run := monitor.view(name)) else None)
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
        return await change(
            request,
            new.labels.get("run", ""),
            lambda server: server.silence(new.labels, new.seconds, author, new.comment),
        )

    async def end(request: web.Request) -> web.Response:
        key = request.match_info["id"]
        matchers = (matcher for each in monitor.silences if each.id == key for matcher in each.matchers)
        name = next((each.value for each in matchers if each[:2] == ("run", "=")), "")
        return await change(request, name, lambda server: server.end_silence(key))

    return [web.post("/api/silences", create), web.delete("/api/silences/{id:[0-9a-f-]+}", end)]
