"""A writer of TensorBoard event files. It has its own thread, since a stuck disk may block it."""

import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tensorboard.summary.writer.record_writer import RecordWriter

from trainmon.client.buffer import Call, Inbox
from trainmon.client.clock import steady_time
from trainmon.client.gpus import gpu_scalars
from trainmon.client.warn import warn_once
from trainmon.sources.logs.event_schema import Event

WRITE_SECONDS = 0.5
GPU_SECONDS = 5.0


class EventFiles:
    def __init__(self, parent: Path, own_gpus: Callable[[], Sequence[str]]) -> None:
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.directory = parent.expanduser().resolve() / stamp
        self._own_gpus = own_gpus
        self._inbox = Inbox()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="trainmon-events", daemon=True)
        self._thread.start()

    def add(self, call: Call, values: dict[str, float]) -> None:
        if values and self._thread.is_alive():
            self._inbox.add(
                call._replace(time=call.time + time.time() - steady_time(), values=values, late_counts=None)
            )

    def close(self, seconds: float) -> None:
        self._closing.set()
        self._thread.join(seconds)

    def _work(self) -> None:
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}.0"
        try:
            self.directory.mkdir(parents=True)
            # The file is unbuffered, so that a forked child has no buffer to flush a second time.
            with (self.directory / name).open("wb", buffering=0) as file:
                self._write(RecordWriter(file))
        except OSError as error:
            warn_once("event files", f"cannot write to {self.directory}: {error.strerror}; training goes on")

    def _write(self, writer: RecordWriter) -> None:
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        closing, next_gpus = False, 0.0
        while not closing:
            closing, step = self._closing.wait(WRITE_SECONDS), None
            for call in self._inbox.drain():
                step = call.step or 0
                writer.write(_event(step, call.time, call.values))
            if step is not None and time.monotonic() >= next_gpus:
                next_gpus = time.monotonic() + GPU_SECONDS
                if readings := gpu_scalars(self._own_gpus()):
                    writer.write(_event(step, time.time(), readings))


def _event(step: int, moment: float, values: dict[str, float]) -> bytes:
    summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
    return bytes(Event(step=step, wall_time=moment, summary=summary).SerializeToString())
