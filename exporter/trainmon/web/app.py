"""The routes."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from trainmon.model.errors import PushError
from trainmon.model.gpu_layout import GpuLayout
from trainmon.model.metrics import Sample
from trainmon.model.push_protocol import Push, PushResponse
from trainmon.sources.host.users import user_name
from trainmon.sources.push import parse_push
from trainmon.storage.recorder import Recorder
from trainmon.web.access import Access
from trainmon.web.api.edits import Edits
from trainmon.web.api.page import PageApi
from trainmon.web.api.runs import Api
from trainmon.web.metrics.exposition import CONTENT_TYPE
from trainmon.web.metrics.scrape import VERSION, Scraper
from trainmon.web.page import page_routes, runbooks_page
from trainmon.web.pushgateway import pushgateway_routes
from trainmon.web.viewers import VIEWERS, Viewers

MAX_BODY_BYTES = 8 * 2**20  # This is measured after decompression.

LANDING_PAGE = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="color-scheme" content="light dark">
<title>trainmon</title>
<h1>trainmon {VERSION}</h1>
<ul>
<li><a href="monitor">/monitor</a>: runs, curves, GPUs and alerts
<li><a href="metrics">/metrics</a>: GPUs and training runs, for Prometheus
<li><a href="health">/health</a>: OK while the exporter is serving
<li><a href="runbooks">/runbooks</a>: what to check for each alert
</ul>
"""


@web.middleware
async def refuse_bad_pushes(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ConnectionError:  # The client left in the middle of its body.
        raise web.HTTPBadRequest from None
    except PushError as error:
        # Released clients know an exporter by these two words.
        raise web.HTTPBadRequest(text=f"Push refused: {error}\n") from None


def create_app(
    api: Api,
    recorder: Recorder,
    ingest_push: Callable[[Push], Awaitable[PushResponse]],
    access: Access,
    gpu_layout: GpuLayout,
    chat_samples: Callable[[], Iterable[Sample]],
) -> web.Application:
    monitor = api.monitor
    scraper = Scraper(monitor, api.hostname, gpu_layout, api.page)

    viewers = Viewers(monitor.count_users, has_token=bool(access.token))

    async def login(request: web.Request) -> web.Response:
        """A browser that has logged in here gives the login with each later request to the API."""
        (await viewers.of(request)).require(None)
        raise web.HTTPSeeOther("../monitor")

    async def landing(_: web.Request) -> web.Response:
        return web.Response(text=LANDING_PAGE, content_type="text/html")

    async def runbooks(_: web.Request) -> web.Response:
        return web.Response(text=runbooks_page(), content_type="text/html")

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="OK")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=scraper.scrape(chat_samples()), headers={hdrs.CONTENT_TYPE: CONTENT_TYPE})

    async def post_push(request: web.Request) -> web.Response:
        user = "" if access.token else await viewers.peer(request)
        push = parse_push(await request.read())
        if push.log_files and not await viewers.is_own(request, push.process):
            push = replace(push, log_files=[])
        # Root's port may forward anyone's pushes, so it is believed.
        is_claimed = not user or (user == user_name(0) and push.user)
        response = await ingest_push(push if is_claimed or user == push.user else replace(push, user=user))
        return web.json_response(vars(response))

    app = web.Application(
        middlewares=[access.middleware(), refuse_bad_pushes],
        client_max_size=MAX_BODY_BYTES,
        # aiohttp would accept a gzip stream that was cut off, and with it a number that was.
        handler_args={"auto_decompress": False},
    )
    app[VIEWERS] = viewers
    app.add_routes(
        [
            web.get("/api/login", login),
            web.get("/", landing),
            web.get("/health", health),
            web.get("/metrics", metrics),
        ]
    )
    app.add_routes([web.post("/api/push", post_push), *pushgateway_routes(monitor.groups)])
    app.add_routes([web.get("/runbooks", runbooks), *api.routes()])
    app.add_routes([*page_routes(), *PageApi(api, recorder).routes(), *Edits(monitor, recorder).routes()])
    return app
