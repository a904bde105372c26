"""A run, as the training code holds it."""

import atexit
import os
import sys
import time
import traceback
import uuid
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from trainmon.client.sender import Sender
from trainmon.client.warn import warn_once
from trainmon.sources.host.namespace import pid_space


class Run:
    def __init__(
        self, name: str | None, *, total_steps: int | None, config: Mapping[str, object] | None
    ) -> None:
        self.name = str(name or os.environ.get("TRAINMON_RUN") or Path(sys.argv[0]).stem or "run")
        self._step = -1
        self._counts: dict[str, float] = {}
        header = {
            "run": self.name,
            "client": uuid.uuid4().hex,
            "started": time.time(),
            "rank": int(os.environ.get("RANK", "0")),
            "total_steps": total_steps,
            "process": {"pid": os.getpid(), "space": pid_space()},
        }
        self._sender = None if os.environ.get("TRAINMON_DISABLED") else Sender(header)
        atexit.register(self.finish)

    def log(
        self,
        values: Mapping[str, Any] | None = None,
        step: int | None = None,
        *,
        samples: float | None = None,
        tokens: float | None = None,
    ) -> None:
        """Report a step. `samples` and `tokens` are what this rank has done since the last call."""
        if self._sender is None:
            return
        try:
            self._step = self._step + 1 if step is None else int(step)
            for unit, count in (("samples", samples), ("tokens", tokens)):
                if count is not None:
                    self._counts[unit] = self._counts.get(unit, 0) + float(count)
            numbers = {
                tag: float(value.detach() if hasattr(value, "detach") else value)
                for tag, value in (values or {}).items()
            }
            self._sender.add({"step": self._step, "time": time.time(), "values": numbers, **self._counts})
        except Exception as error:
            warn_once("bad value", f"log() skipped a step: {error}")

    def finish(self, exit_code: int = 0) -> None:
        """Report the end, as a failure if `exit_code` is not 0. Waits two seconds at most."""
        self._end("failed" if exit_code else "finished")

    def _end(self, outcome: str, error: str = "") -> None:
        sender, self._sender = self._sender, None
        if sender:
            sender.close({"outcome": outcome, "error": error})

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.finish()
        else:
            self._end("failed", "".join(traceback.format_exception(error)))
