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
    sends_directly: bool = False  # so that a relay does not send the same again

    def runs(self) -> dict[str, Any]:
        """Each with only its active findings."""
        runs = [run_json(run) for run in self.monitor.runs.values() if run.caught_up]
        for run in runs:
            run["findings"] = [finding for finding in run["findings"] if finding["active"]]
        return self.about() | {"runs": runs}

    def run(self, name: str) -> dict[str, Any] | None:
        run = self.monitor.runs.get(name)
        return run_json(run) | self.about() if run and run.caught_up else None

    def about(self) -> dict[str, Any]:
        return {"host": self.hostname, "sends_directly": self.sends_directly}

    def routes(self) -> list[web.RouteDef]:
        async def runs(_: web.Request) -> web.Response:
            return web.json_response(self.runs())

        return [web.get("/api/runs", runs)]
