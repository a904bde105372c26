"""Who is asking, and whose runs they may read and change. `/metrics` and the curves are open to all."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from aiohttp import hdrs, web

from trainmon.model.host import ProcessRef
from trainmon.model.run_status import RunStatus
from trainmon.sources.host.namespace import pid_space
from trainmon.sources.host.users import is_trusted, peer_uid, user_name
from trainmon.sources.login import stack_password
from trainmon.sources.poller import in_thread
from trainmon.web.access import CHALLENGE, basic_login, is_token

NOT_YOURS = "This is another user's run. Only its user, the exporter's user and root may read its output or change it.\n"
LOG_IN = (
    "Runs of several users are here, and this exporter cannot tell who you are. Log in as `trainmon` with the "
    "stack's password (docs/running.md), or set TRAINMON_TOKEN.\n"
)


@dataclass(frozen=True)
class Viewer:
    user: str = ""  # It is empty if the kernel has not told.
    sees_all: bool = True

    def may_see(self, user: str | None) -> bool:
        return self.sees_all or bool(self.user and user == self.user)

    def shown(self, run: RunStatus) -> RunStatus:
        return run if self.may_see(run.user) else run.for_others()

    def require(self, user: str | None) -> None:
        if not self.may_see(user):
            raise (
                web.HTTPForbidden(text=NOT_YOURS)
                if self.user
                else web.HTTPUnauthorized(text=LOG_IN, headers=CHALLENGE)
            )


class Viewers:
    def __init__(self, count_users: Callable[[], int], *, has_token: bool) -> None:
        self._count_users, self.has_token = count_users, has_token
        self._peers: WeakKeyDictionary[object, str] = WeakKeyDictionary()  # Keyed by connection.

    async def peer(self, request: web.Request) -> str:
        if (transport := request.transport) is None:
            raise ConnectionError
        if transport not in self._peers:
            uid = await in_thread(peer_uid, *map(transport.get_extra_info, ("peername", "sockname")))
            self._peers[transport] = "" if uid is None else user_name(uid)
        return self._peers[transport]

    async def is_own(self, request: web.Request, process: ProcessRef | None) -> bool:
        """The page would show a job's output and logs, so nobody else may point us at our user's."""
        is_here = process is not None and process.space == pid_space()
        return is_here and await self.peer(request) == user_name(os.geteuid())

    async def of(self, request: web.Request) -> Viewer:
        """A request that has come this far has shown the token, if there is one."""
        if self.has_token:
            return Viewer()
        user = await self.peer(request)
        _, password = basic_login(request.headers.get(hdrs.AUTHORIZATION, ""))
        is_logged_in = bool(password) and is_token(password, stack_password() or "")
        return Viewer(user, is_logged_in or (is_trusted(user) if user else self._count_users() < 2))


VIEWERS = web.AppKey("viewers", Viewers)


async def viewer_of(request: web.Request) -> Viewer:
    return await request.app[VIEWERS].of(request)
