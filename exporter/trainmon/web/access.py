"""Who may read and who may push."""

import base64
import contextlib
import hmac
import ipaddress
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

OPEN_PATHS = ("/", "/health", "/metrics", "/runbooks")
CHALLENGE = {hdrs.WWW_AUTHENTICATE: 'Basic realm="trainmon", charset="UTF-8"'}
# No outside site can register a name under these.
PRIVATE_SUFFIXES = (".localhost", ".local", ".internal")


@dataclass(frozen=True)
class Access:
    token: str | None = None
    widened: bool = False
    names: tuple[str, ...] = ()  # The server also answers to these host names.

    def middleware(self) -> Middleware:
        @web.middleware
        async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
            self._refuse_other_sites(request)
            if request.path not in OPEN_PATHS and (self.token or self.widened):
                self._require_token(request)
            elif not self.widened:
                self._refuse_foreign_names(request)
            return await handler(request)

        return check

    def _refuse_other_sites(self, request: web.Request) -> None:
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is None or request.method in ("GET", "HEAD"):
            return
        name = _host_name(origin)  # `null` has no name, and any site's sandboxed frame sends it.
        if not name or (origin.partition("://")[2] != request.host and name not in self.names):
            raise web.HTTPForbidden(text="Another site's page may not write to trainmon.\n")

    def _refuse_foreign_names(self, request: web.Request) -> None:
        """Block DNS rebinding: a site can point its name at 127.0.0.1, and then read our answers."""
        if (name := _public_name(request.host)) and name not in self.names:
            raise web.HTTPForbidden(
                text=f"trainmon does not go by the name {name!r}. If that is your proxy, "
                "set TRAINMON_PUBLIC_URL to its address.\n"
            )

    def _require_token(self, request: web.Request) -> None:
        if not self.token:
            fix = (
                "This exporter's --listen or TRAINMON_BIND lets other hosts reach it, "
                "so set TRAINMON_TOKEN for it and for your trainer."
            )
        elif is_token(_offered(request), self.token):
            return
        else:
            fix = (
                "Set TRAINMON_TOKEN to the exporter's token. Other clients send it as "
                "`Authorization: Bearer TOKEN`, or as the password of any user name."
            )
        raise web.HTTPUnauthorized(text=f"The token is missing or wrong. {fix}\n", headers=CHALLENGE)


def is_token(offered: str, token: str) -> bool:
    """Spaces around a token do not count, since Alertmanager drops them when it reads its file."""
    expected = token.strip().encode()
    return bool(expected) and hmac.compare_digest(offered.strip().encode(errors="replace"), expected)


def _offered(request: web.Request) -> str:
    header = request.headers.get(hdrs.AUTHORIZATION, "")
    scheme, _, credentials = header.partition(" ")
    return credentials.strip() if scheme.lower() == "bearer" else basic_login(header)[1]


def basic_login(header: str) -> tuple[str, str]:
    """Return the user and the password of an Authorization header. Both are empty unless it is a Basic one."""
    scheme, _, credentials = header.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(credentials).decode().partition(":")[::2]
    return "", ""


@lru_cache(maxsize=64)
def _public_name(host: str) -> str | None:
    """Return the name in a Host header, if it is one that an outside site could have registered."""
    name = _host_name(f"//{host}")
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return None
    return name if "." in name and not name.endswith(PRIVATE_SUFFIXES) else None


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        raise web.HTTPBadRequest(text="The Host or Origin header is malformed.\n") from None
