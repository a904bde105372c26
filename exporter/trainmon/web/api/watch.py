"""What `trainmon watch` asks: to follow a process, and how its run is doing."""

import contextlib
import ipaddress
import os
import sys
from collections.abc import Awaitable, Callable

from aiohttp import web
from msgspec import to_builtins

from trainmon.model.run_status import WatchRequest
from trainmon.monitor.monitor import Monitor
from trainmon.sources.host.namespace import pid_space
from trainmon.sources.poller import in_thread
from trainmon.web.api.requests import body_of, json_response


def watch_routes(
    monitor: Monitor, follow: Callable[[WatchRequest], Awaitable[None]] | None
) -> list[web.RouteDef]:
    async def watch(request: web.Request) -> web.Response:
        asked = await body_of(request, WatchRequest)
        if request.method == "PUT":
            ends = [request.get_extra_info(name) for name in ("peername", "sockname")]
            # The page would show the job's output, so nobody else may point us at one of our user's processes.
            is_ours = (
                follow
                and asked.process.space == pid_space()
                and await in_thread(peer_uid, *ends) == os.geteuid()
            )
            if not (follow and is_ours):
                raise web.HTTPForbidden(
                    text="This exporter follows only its own user's jobs, on its own host.\n"
                )
            await follow(asked)
        return json_response(to_builtins(monitor.watched(asked.process)))

    return [web.put("/api/watch", watch), web.post("/api/watch", watch)]


def peer_uid(peer: tuple[str, int], own: tuple[str, int]) -> int | None:
    """Return the user at the other end of a connection, if that is on this host."""
    wanted = [(_plain(ipaddress.ip_address(host)), port) for host, port, *_ in (peer, own)]
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as lines:
            for fields in (line.split() for line in lines if f":{peer[1]:04X} " in line):
                if [*map(_address, fields[1:3])] == wanted and fields[3] == "01":  # It is established.
                    return int(fields[7])
    return None


def _address(text: str) -> tuple[object, int]:
    """The kernel prints each four bytes as a number, in the host's byte order."""
    host, port = text.split(":")
    packed = b"".join(int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
    return _plain(ipaddress.ip_address(packed)), int(port, 16)


def _plain(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> object:
    return getattr(address, "ipv4_mapped", None) or address
