"""The JSON that the relay and the page read."""

from dataclasses import dataclass
from typing import Any

from aiohttp import web

from trainmon.monitor.monitor import Monitor
from trainmon.web.api.run_json import run_json


@dataclass(frozen=True)
class Api:
    monitor: Monitor
    hostname: str
    sends_directly: bool = False  # A relay then does not send the same again.
    page: str = ""  # People reach the exporter at this address.

    def runs(self) -> dict[str, Any]:
        """Each run has only its active findings."""
        return self.about() | {"runs": [run_json(run, only_active=True) for run in self.monitor.views()]}

    def about(self) -> dict[str, Any]:
        return {"host": self.hostname, "sends_directly": self.sends_directly}

    def routes(self) -> list[web.RouteDef]:
        async def runs(_: web.Request) -> web.Response:
            return web.json_response(self.runs())

        return [web.get("/api/runs", runs)]
