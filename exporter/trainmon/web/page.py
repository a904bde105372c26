"""The pages that people open: the monitor and the runbooks."""

import gzip
import html
import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from aiohttp import web

from trainmon.model.runbooks import RUNBOOKS
from trainmon.sources.poller import in_thread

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


def runbooks_page() -> str:
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">',
        "<title>trainmon runbooks</title>",
        "<style>body{font:16px/1.5 system-ui;max-width:48em;margin:auto;padding:1em}"
        ":target{color:#d9480f}</style>\n<h1>Runbooks</h1>",
    ]
    for name, runbook in RUNBOOKS.items():
        parts.append(f'<h2 id="{name.lower()}">{name}</h2>')
        for language in ("en", "zh"):
            title = _markup(runbook.title.in_language(language))
            checks = "".join(f"<li>{_markup(check.in_language(language))}" for check in runbook.checks)
            parts.append(f'<div lang="{language}"><p>{title}</p><ol>{checks}</ol></div>')
    return "\n".join(parts)


def _markup(text: str) -> str:
    return re.sub(r"`(.+?)`", r"<code>\1</code>", html.escape(text))
