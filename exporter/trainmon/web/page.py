"""The /monitor page's files."""

import gzip
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from aiohttp import web

from trainmon.sources.threads import in_thread

FILES = Path(__file__).with_name("static")
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Nothing is loaded from outside, and no text can become a script. Plotly sets its styles inline.
POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; frame-ancestors 'self'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@cache
def _plotly() -> bytes:
    script = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    return gzip.compress(Path(str(script)).read_bytes(), compresslevel=1)


def page_routes() -> list[web.RouteDef]:
    files = {path.name: path for path in FILES.iterdir() if path.suffix in TYPES}

    async def file(request: web.Request) -> web.Response:
        if (path := files.get(request.match_info.get("name", "index.html"))) is None:
            raise web.HTTPNotFound
        return web.Response(
            body=path.read_bytes(), content_type=TYPES[path.suffix], charset="utf-8", headers=HEADERS
        )

    async def plotly(_: web.Request) -> web.Response:
        headers = {"Content-Encoding": "gzip", "Cache-Control": "max-age=86400"}
        return web.Response(
            body=await in_thread(_plotly), content_type="text/javascript", charset="utf-8", headers=headers
        )

    async def without_slash(_: web.Request) -> web.Response:
        raise web.HTTPFound("../monitor")

    return [
        web.get("/monitor", file),
        web.get("/monitor/", without_slash),
        web.get("/monitor/plotly.js", plotly),
        web.get("/monitor/{name}", file),
    ]
